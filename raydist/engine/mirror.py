"""Keeps a copy of the job's model in the driver, for callbacks and hooks to read and change."""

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
from raydist.engine.model import build, retracing, variables
from raydist.engine.model.attributes import Attributes, AttributeValues, with_weights
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.types import Variable
from raydist.errors import ModelError
from raydist.messages import ModelFactory, ModelInfo

_is_unwatched = contextvars.ContextVar("is_unwatched", default=False)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Turns off the fetching of variables for this thread, during the block.

    Tracing a step uses every variable, but needs none of their values.
    """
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
        attributes: The plain attributes that it changed, by path. For `fit` this is empty, since
            the driver traces the step, and `FitCall` tracks the attributes.
        remade: The steps, "train" and "test", that it told Keras to trace anew. For `fit` this is
            empty too.
    """

    values: Arrays = dataclasses.field(default_factory=dict)
    attributes: AttributeValues = dataclasses.field(default_factory=dict)
    remade: list[str] = dataclasses.field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.values or self.attributes or self.remade)


class Mirror:
    """Holds a model in the driver whose variables are fetched from the workers on first use.

    Args:
        fetch: Returns the job's values of variables, by their keys on the workers.
    """

    def __init__(
        self, factory: ModelFactory, info: ModelInfo, fetch: Callable[[Sequence[str]], Arrays]
    ) -> None:
        resolved = _resolve(factory, info)
        self._resolved = resolved
        self.model = resolved.model
        self._optimizer = resolved.model.optimizer
        self._fetch = fetch
        self.is_eager = resolved.follows_keras and (factory.config.eager or self.model.run_eagerly)
        self._tracker = self._loss_tracker()
        self._variables = variables.Variables(resolved)
        self._trainable_as_built = variables.trainable(self._variables)
        weights = list(self._variables.weights.values())
        reached = with_weights(resolved.reached, weights)
        self._attributes = Attributes(lambda: reached)
        self._workers_attributes = AttributeValues()
        # The step of `fit` is traced in this process, so workers need none of its attributes.
        if not resolved.is_live:
            self._take_remade_steps()
            self._attributes.mark_built()
            self.set_attributes({})
        paired = _by_worker_key(self._variables, info)
        self._by_key = {key: copies.backing(variable) for key, variable in paired.items()}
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
        # The values that were fetched, and that the workers still have.
        self._fetched: Arrays = {}
        # The keys used in the current `recording_changes` block, or `None` outside of one.
        self._used: set[str] | None = None
        self._used_by_data: set[str] = set()
        self._misses = 0
        self._is_busy = False
        self._lock = threading.RLock()
        if self._constants:
            self._load(self._constants)
            build.refresh_constants(resolved)
        self._watching = contextlib.ExitStack()
        self._watching.enter_context(tf_compat.watching(list(self._by_key.values()), self._on_use))

    def forget(self) -> None:
        """Drops the fetched values, since the workers' state has changed."""
        self._fetched = {}
        self._misses = 0

    def set_attributes(self, changes: AttributeValues) -> None:
        """Sets the model's plain attributes from the workers' changes since the build."""
        if not self._resolved.is_live:
            self._attributes.restore(changes)
            self._workers_attributes = self._attributes.get()

    @contextlib.contextmanager
    def recording_changes(self, step: int) -> Iterator[ModelChanges]:
        """Lets the caller use the model, and yields a record that is filled in afterwards."""
        changes = ModelChanges()
        trainable = variables.trainable(self._variables)
        self._load([key for key in self._used_by_data.copy() if key not in self._fetched])
        self._thread = threading.get_ident()
        used = set[str]()
        self._used = used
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
                    changes.values[key] = value
                    self._fetched[key] = value
        if not self._resolved.is_live:
            changes.remade.extend(self._take_remade_steps())
            changes.attributes.update(self._attributes.changed_since(self._workers_attributes))
            self._workers_attributes |= changes.attributes
            self._check_trainable(trainable, is_traced_anew=not step or "train" in changes.remade)

    def _take_remade_steps(self) -> list[str]:
        is_remakable = isinstance(self.model, keras.Model) and not self.is_eager
        return retracing.take_remade_steps(self.model) if is_remakable else []

    def _check_trainable(self, before: list[bool], *, is_traced_anew: bool) -> None:
        """Refuses a change of `trainable` that the job can't follow.

        A traced step doesn't see such a change, and an optimizer has no state for a weight that was
        frozen when the model was built.
        """
        now = variables.trainable(self._variables)
        allowed = [new and first for new, first in zip(now, self._trainable_as_built, strict=True)]
        variables.check_same_trainable(self._variables, allowed, now)
        if now != before and not (is_traced_anew or self.is_eager):
            raise ModelError(
                "A callback has changed `trainable`, which a step that is traced already would not "
                "see. Have it call model.make_train_function(force=True) too, or start a new phase: "
                "a new model_dir with warm_start= set to this one."
            )

    def fetch_all(self) -> None:
        """Fetches every variable that is out of date."""
        self._load([key for key in self._keys if key not in self._fetched])

    def close(self) -> None:
        """Stops watching the variables, which leaves an ordinary model."""
        self._watching.close()

    def _loss_tracker(self) -> object:
        """Returns Keras's loss tracker, which reveals a recompile: each makes a new one."""
        return keras_compat.loss_tracker(self.model) if self.model.compiled else None

    def _on_use(self, index: int) -> None:
        """Fetches the variable at `index` if need be, just before it is read or written.

        Outside `recording_changes` only the data uses variables. Those are noted, and are fetched
        whenever a block begins.
        """
        key = self._keys[index]
        with self._lock:
            if self._is_busy or _is_unwatched.get():
                return
            # If the data draws from one of the model's seed generators, a fetch would reset it.
            if key in self._seeds and (self._used is None or threading.get_ident() != self._thread):
                return
            if self._used is None:
                self._used_by_data.add(key)
                return
            if key not in self._fetched:
                self._load([key, *self._keys_to_prefetch(index)])
            self._used.add(key)

    def _keys_to_prefetch(self, index: int) -> list[str]:
        """Returns the keys of the next variables in the same group, to prefetch them.

        Code that uses several variables tends to use the rest too, so the number doubles with each
        miss.
        """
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
        """Keeps the mirror's own reads and writes from counting as uses."""
        with self._lock:
            self._is_busy = True
            try:
                yield
            finally:
                self._is_busy = False


def _resolve(factory: ModelFactory, info: ModelInfo) -> ResolvedSpec:
    """Returns the caller's own model, or builds one from `model_fn`.

    A new model is built on the CPU, since a worker may need the GPU.
    """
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


def _by_worker_key(found: variables.Variables, info: ModelInfo) -> dict[str, Variable]:
    """Returns the driver's variables by the workers' keys.

    Names may come from a counter and differ between processes, so a group of the same size is
    matched by position. Other groups, and the extras, are matched by name.
    """
    paired: dict[str, Variable] = {}
    for group in found.groups:
        ours = found.keys(group)
        theirs = [key for key in info.keys if key.startswith(f"{group}:")]
        if len(ours) != len(theirs) or group == "extra":
            ours = [key for key in ours if key in theirs]
            theirs = ours
        paired |= {key: found.by_key[own] for key, own in zip(theirs, ours, strict=True)}
    return paired
