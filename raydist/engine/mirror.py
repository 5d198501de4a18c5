"""Keeps a copy of the job's model in the driver, for callbacks and hooks to read and change."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

from raydist.checkpoint.state import Arrays
from raydist.engine.compat import keras_compat
from raydist.engine.inputs.batches import unpacked
from raydist.engine.model import build, retracing, variables
from raydist.engine.model.attributes import Attributes, AttributeValues, with_weights
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.types import Variable
from raydist.engine.watched import WatchedVariables
from raydist.errors import ModelError
from raydist.messages import ModelFactory, ModelInfo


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


class Mirror(WatchedVariables):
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
        super().__init__(paired, fetch)
        self.forget()
        self._seeds = {f"extra:{path}" for path in resolved.reached.seeds}
        # `Normalization` computes from copies of its weights.
        self._constants = [
            key
            for layer in resolved.layers
            if isinstance(layer, keras.layers.Normalization) and not resolved.is_live
            for key, variable in self._by_key.items()
            if any(variable is weight.value for weight in layer.weights)
        ]
        self._is_recording = False
        self._used_by_data: set[str] = set()
        if self._constants:
            self.fetch(self._constants)
            build.refresh_constants(resolved)
        self.watch()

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
        self.fetch(self._used_by_data.copy())
        self._thread = threading.get_ident()
        self._used.clear()
        self._is_recording = True
        try:
            yield changes
        finally:
            with self._lock:
                self._is_recording = False
        if self.model.optimizer is not self._optimizer or self._loss_tracker() is not self._tracker:
            raise ModelError("A callback has compiled the model anew. Call fit again for that.")
        changes.values.update(self.take_changes())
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

    def _loss_tracker(self) -> object:
        """Returns Keras's loss tracker, which reveals a recompile: each makes a new one."""
        return keras_compat.loss_tracker(self.model) if self.model.compiled else None

    def _on_use(self, key: str) -> None:
        """Fetches a variable if need be, unless it is the data that uses it.

        Outside `recording_changes` only the data uses variables. Those are noted, and are fetched
        whenever a block begins.
        """
        is_callback = self._is_recording and threading.get_ident() == self._thread
        # If the data draws from one of the model's seed generators, a fetch would reset it.
        if key in self._seeds and not is_callback:
            return
        if self._is_recording:
            super()._on_use(key)
        else:
            self._used_by_data.add(key)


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
