"""The job's model in the driver, for Keras callbacks to read and to change."""

import contextlib
import contextvars
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from raydist.checkpoint.state import Arrays
from raydist.engine.comm import copies
from raydist.engine.compat import keras_compat, tf_compat
from raydist.engine.inputs.batches import unpacked
from raydist.engine.model import build, remaking, variables
from raydist.engine.model.attributes import Attributes, AttributeValues, with_weights
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.types import Variable
from raydist.errors import ModelError
from raydist.messages import ModelFactory, ModelInfo

_is_unwatched = contextvars.ContextVar("is_unwatched", default=False)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """No variable is fetched for this thread in here. Tracing a step uses them all, and needs no value."""
    token = _is_unwatched.set(True)
    try:
        yield
    finally:
        _is_unwatched.reset(token)


@dataclasses.dataclass(frozen=True)
class ModelChanges:
    """Lists what a hook or a callback has done to the driver's model.

    Attributes:
        values: The variables that it changed, by key.
        attributes: The plain attributes that it changed, by path.
        remade: The steps, "train" and "test", that it told Keras to trace anew.
    """

    values: Arrays = dataclasses.field(default_factory=dict)
    attributes: AttributeValues = dataclasses.field(default_factory=dict)
    remade: list[str] = dataclasses.field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.values or self.attributes or self.remade)


class Mirror:
    """A model whose variables are fetched from the workers when they are used, and not before.

    Args:
        fetch: Returns the job's values of variables, by their keys on the workers.
    """

    def __init__(
        self, factory: ModelFactory, info: ModelInfo, fetch: Callable[[Sequence[str]], Arrays]
    ) -> None:
        self._resolved = resolved = _resolve(factory, info)
        self.model = resolved.model
        self._optimizer = resolved.model.optimizer
        self._fetch = fetch
        self.is_eager = resolved.follows_keras and (factory.config.eager or self.model.run_eagerly)
        self._tracker = self._loss_tracker()
        self._variables = variables.Variables(resolved)
        self._first_trainable = variables.trainable(self._variables)
        weights = list(self._variables.weights.values())
        reached = with_weights(resolved.reached, weights)
        self._attributes = Attributes(lambda: reached)
        self._known = AttributeValues()
        # The step of `fit` is traced in this process, so workers need none of its attributes.
        if not resolved.is_live:
            self._take_remade_steps()
            self._attributes.mark_built()
            self.set_attributes({})
        self._by_key = {k: copies.backing(v) for k, v in _paired(self._variables, info).items()}
        self._keys = list(self._by_key)
        self._seeds = {f"extra:{path}" for path in resolved.reached.seeds}
        # `Normalization` computes from copies of its weights.
        self._constants = [
            key
            for layer in resolved.layers
            if isinstance(layer, keras.layers.Normalization) and not resolved.is_live
            for key, variable in self._by_key.items()
            if any(variable is weight.value for weight in layer.weights)
        ]
        # What was fetched and is still the job's; what is being used; what the data reads.
        self._fetched: Arrays = {}
        self._used: set[str] | None = None
        self._wanted: set[str] = set()
        self._misses = 0
        self._is_busy = False
        self._lock = threading.RLock()
        if self._constants:
            self._load(self._constants)
            build.refresh_constants(resolved)
        self._watching = contextlib.ExitStack()
        self._watching.enter_context(tf_compat.watching(list(self._by_key.values()), self._on_use))

    def forget(self) -> None:
        """The workers' state has moved on."""
        self._fetched = {}
        self._misses = 0

    def set_attributes(self, changes: AttributeValues) -> None:
        """Takes those that differ on the workers from the model as it was built."""
        if not self._resolved.is_live:
            self._attributes.restore(changes)
            self._known = self._attributes.get()

    @contextlib.contextmanager
    def recording_changes(self, step: int) -> Iterator[ModelChanges]:
        """Lets the caller use the model, and yields a record that is filled in as the block ends."""
        changes = ModelChanges()
        trainable = variables.trainable(self._variables)
        self._load([key for key in self._wanted.copy() if key not in self._fetched])
        self._thread = threading.get_ident()
        self._used = used = set[str]()
        try:
            yield changes
        finally:
            with self._lock:
                self._used = None
        if self.model.optimizer is not self._optimizer or self._loss_tracker() is not self._tracker:
            raise ModelError("A callback has compiled the model anew. Call fit again for that.")
        with self._busy():
            for key in sorted(used):
                value = np.asarray(self._by_key[key].numpy())
                if value.tobytes() != self._fetched[key].tobytes():
                    changes.values[key] = self._fetched[key] = value
        if not self._resolved.is_live:
            changes.remade.extend(self._take_remade_steps())
            changes.attributes.update(self._attributes.changed_since(self._known))
            self._known |= changes.attributes
            self._check_trainable(trainable, is_traced_anew=not step or "train" in changes.remade)

    def _take_remade_steps(self) -> list[str]:
        is_remakable = isinstance(self.model, keras.Model) and not self.is_eager
        return remaking.take_remade_steps(self.model) if is_remakable else []

    def _check_trainable(self, before: list[bool], *, is_traced_anew: bool) -> None:
        """An optimizer has no state for a weight that was frozen when the model was built."""
        now = variables.trainable(self._variables)
        allowed = [new and first for new, first in zip(now, self._first_trainable, strict=True)]
        variables.check_same_trainable(self._variables, allowed, now)
        if now != before and not (is_traced_anew or self.is_eager):
            raise ModelError(
                "A callback has changed `trainable`, which a step that is traced already would not "
                "see. Have it call model.make_train_function(force=True) too, or start a new phase: "
                "a new model_dir with warm_start= set to this one."
            )

    def fetch_all(self) -> None:
        self._load([key for key in self._keys if key not in self._fetched])

    def close(self) -> None:
        """From here on it is a model like any other."""
        self._watching.close()

    def _loss_tracker(self) -> object:
        """Each `compile` makes a new one."""
        return keras_compat.loss_tracker(self.model) if self.model.compiled else None

    def _on_use(self, index: int) -> None:
        key = self._keys[index]
        with self._lock:
            if self._is_busy or _is_unwatched.get():
                return
            # Data that draws from one of the model's generators must not have it set back.
            if key in self._seeds and (self._used is None or threading.get_ident() != self._thread):
                return
            if self._used is None:
                self._wanted.add(key)
                return
            if key not in self._fetched:
                self._load([key, *self._likely_after(index)])
            self._used.add(key)

    def _likely_after(self, index: int) -> list[str]:
        """Code that uses several variables tends to go on, so each fetch takes twice as many."""
        self._misses += 1
        group = self._keys[index].partition(":")[0]
        stale = [
            k for k in self._keys[index + 1 :] if k.startswith(group) and k not in self._fetched
        ]
        return stale[: 2**self._misses // 8]

    def _load(self, keys: Sequence[str]) -> None:
        if keys:
            with self._busy(), tf.init_scope():
                for key, value in self._fetch(keys).items():
                    self._by_key[key].assign(value)
                    self._fetched[key] = value

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        with self._lock:
            self._is_busy = True
            try:
                yield
            finally:
                self._is_busy = False


def _resolve(factory: ModelFactory, info: ModelInfo) -> ResolvedSpec:
    """The caller's own model, or one from `model_fn`. That stays off any GPU, which a worker may need."""
    with tf.device("CPU:0"), build.building(factory):
        resolved = build.resolve(factory)
        model = resolved.model
        element = build.zeros(info.batch)
        if model is None:
            raise ModelError("Keras callbacks need a model, and the ModelSpec has none.")
        if resolved.is_live:
            pass
        elif resolved.has_own_step(training=True):
            build.build_own_steps(resolved, element)
        elif resolved.uses_compiled_loss(training=True):
            keras_compat.build(model, *unpacked(element))
        elif not build.is_built(model):
            model(build.symbolic(info.inputs))
        resolved.search()
    if getattr(model, "optimizer", None) is None:
        model.optimizer = resolved.optimizer
    return resolved


def _paired(found: variables.Variables, info: ModelInfo) -> dict[str, Variable]:
    """By the workers' keys. Names may come from a counter, so a whole group pairs by position."""
    paired: dict[str, Variable] = {}
    for group in found.groups:
        ours = found.keys(group)
        theirs = [key for key in info.keys if key.startswith(f"{group}:")]
        if len(ours) != len(theirs) or group == "extra":
            ours = theirs = [key for key in ours if key in theirs]
        paired |= {key: found.by_key[own] for key, own in zip(theirs, ours, strict=True)}
    return paired
