"""Lets `fit` train the caller's own model, the live model, where a `Trainer` has a `model_fn`."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import keras
import tensorflow as tf

from raydist.checkpoint.state import State
from raydist.config import Config
from raydist.data.schema import Shard
from raydist.engine import devices
from raydist.engine.callbacks import protocol
from raydist.engine.comm import copies
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat
from raydist.engine.describer import KerasDescriber
from raydist.engine.inputs import epochs
from raydist.engine.inputs.staging import Stager
from raydist.engine.model import build, reachable, retracing, settings, variables
from raydist.engine.model.attributes import Attributes
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.shipping import resources
from raydist.engine.shipping.packing import Serialize
from raydist.engine.shipping.sender import GraphSender, StepVersion
from raydist.engine.types import KerasModel, Nest
from raydist.errors import ModelError
from raydist.messages import InputFn
from raydist.recipe.phases import Settings
from raydist.runtime import accelerators


def check(model: object) -> None:
    """Raises `ModelError` unless `fit` can train this model."""
    build.check_backend()
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise ModelError(f"model must be a compiled Keras 3 model; got a {kind}.")
    if not model.compiled:
        raise ModelError(f"The model {model.name!r} is not compiled. Call its compile(...) first.")
    if tf.distribute.has_strategy() or any(map(copies.is_distributed, model.variables)):
        raise ModelError(
            f"The model {model.name!r} belongs to a tf.distribute strategy. Leave out the strategy's "
            "scope: `scaling` says which devices train it."
        )
    with keras_compat.fresh_globals():
        resolved = ResolvedSpec(model, is_live=True)
    resolved.check_step(training=True)


def check_validation_freq(model: KerasModel, validation_freq: object) -> Callable[[int], bool]:
    """Checks `validation_freq`. Returns a test of whether an epoch, from 0, has a validation."""
    keras_compat.should_validate(model, 0, validation_freq)
    return lambda epoch: keras_compat.should_validate(model, epoch, validation_freq)


def has_own_evaluate(model: KerasModel) -> bool:
    return keras_compat.overrides(model, "evaluate")


def capped_epochs(wanted: int) -> int:
    """Returns the epochs to train, under the limit that Keras's `max_epochs` sets for debugging."""
    return min(wanted, keras.config.max_epochs() or wanted)


def first_batch(model: KerasModel, rows: Shard | InputFn) -> Nest:
    """Returns the first batch of an `Input`, in the form that the model's step takes."""
    if isinstance(rows, InputFn):
        return next(iter(epochs.first_epoch(rows)))
    return Stager(model, Replicas(), custom=False).example(rows).for_step_of(model)


def is_eager(model: KerasModel, config: Config) -> bool:
    return bool(config.eager or model.run_eagerly or tf.config.functions_run_eagerly())


def takes_all_gpu_memory() -> bool:
    """Returns whether TensorFlow takes all memory of the GPUs in this process."""
    gpus = tf.config.get_visible_devices("GPU")
    grow = all(map(tf.config.experimental.get_memory_growth, gpus))
    return not (grow or accelerators.are_gpus_shared())


def may_have_auto_xla(model: KerasModel) -> bool:
    """Returns whether Keras, and not the user, may have turned `jit_compile` on.

    Keras does so where it sees an accelerator, and doesn't record who made the choice.
    """
    return bool(model.jit_compile and any(devices.accelerators().values()))


class LiveModel:
    """Serves as a `model_fn` that returns the caller's own model, once that is built.

    It is pickled as its `GraphSender`'s `model_fn`, so workers get a proxy of the model.
    """

    def __init__(self, model: KerasModel) -> None:
        self._model = model
        self.attributes = Attributes(lambda: reachable.find({"model": model}), with_constants=True)

    def build(self, element: Nest, *, validates: bool) -> None:
        """Makes the variables that Keras would make in its first step, on the batch `element`."""
        model = self._model
        draws, handles = build.build_by_step(model, model.train_step, element)
        if validates and keras_compat.has_unbuilt_scoring(model):
            build.build_by_step(model, model.test_step, element)
        # The data may draw from the global generator, so a step that doesn't use it gets a dummy.
        generator = keras_compat.existing_seed_generator()
        self._generator = generator if draws else keras.random.SeedGenerator(0, "unused")
        resources.attach(model, handles)
        self.attributes.mark_built()
        self.restart_draws(self.take_remade_steps())

    def close(self) -> None:
        resources.detach(self._model)

    def __call__(self) -> KerasModel:
        keras_compat.set_seed_generator(self._generator)
        return self._model

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial, (self._source.model_fn,)

    def source(
        self,
        version_of: Callable[[bool], StepVersion],
        accelerator: str | None,
        serialize: Serialize,
    ) -> GraphSender:
        """Returns the sender that traces the model's steps for the workers.

        The workers start from the variables' current values.
        """
        with keras_compat.fresh_globals():
            resolved = ResolvedSpec(self(), is_live=True)
        self._source = GraphSender(
            resolved, self._generator, self.attributes, version_of, accelerator, serialize
        )
        return self._source

    def settings(self, config: Config, callbacks: Iterable[Any]) -> Settings:
        """Describes the model, and the callbacks that set its learning rate or end training."""
        of_callbacks = KerasDescriber().describe(protocol.controlling_training(callbacks))
        return settings.of_model(self._resolved(), config) | of_callbacks

    def assign(self, values: Settings) -> None:
        """Gives these values to the settings that are variables, such as the learning rate."""
        by_setting = settings.variables_behind(variables.Variables(self._resolved()))
        for name, variable in by_setting.items():
            if name in values:
                variable.assign(float(values[name]))

    def _resolved(self) -> ResolvedSpec:
        with keras_compat.fresh_globals():
            return ResolvedSpec(self._model, is_live=True)

    def take_remade_steps(self) -> list[str]:
        """Returns the steps ("train", "test") marked for retracing since the last call."""
        return retracing.take_remade_steps(self._model)

    def restart_draws(self, steps: Collection[str]) -> None:
        """Resets the counters of `tf.random`'s ops in these steps, as a new trace does in Keras."""
        if steps:
            counters = self._resolved().draws
            counters.assign(retracing.restarted_draws(counters.numpy(), steps))

    def load(self, state: State) -> None:
        """Loads a checkpoint's variables and plain attributes into the built model."""
        with keras_compat.fresh_globals():
            resolved = ResolvedSpec(self(), is_live=True)
        found = variables.Variables(resolved)
        variables.check_same_vocabularies(resolved.vocabularies(), state.about)
        found.load_state_dict(
            found.matched(state, "model") | found.matched_slots(state) | found.matched_extras(state)
        )
        Attributes(lambda: resolved.reached).set(state.about.get("attributes", {}))
        build.refresh_constants(resolved)
        self.attributes.mark_built()
