"""The caller's own model, as a `model_fn`."""

import functools
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist import accelerators
from raydist.checkpoint.state import Arrays, State
from raydist.config import Config
from raydist.data.schema import Shard
from raydist.engine import devices
from raydist.engine.callbacks import protocol
from raydist.engine.comm import copies
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat, pickling
from raydist.engine.describer import KerasDescriber
from raydist.engine.inputs import epochs
from raydist.engine.inputs.staging import Stager
from raydist.engine.layers import ShardedEmbedding
from raydist.engine.model import build, first_step, reachable, settings, variables
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.types import KerasModel, Nest
from raydist.errors import ConfigError, ModelError
from raydist.messages import InputFn
from raydist.recipe.phases import Settings
from raydist.serialization.environment import holds_secret

# The globals of an imported module that are sent along. A worker's own import has the rest.
_SENT = (
    *(bool, int, float, str, np.ndarray, np.generic, tf.Tensor, tf.Variable, keras.Variable),
    *(keras.random.SeedGenerator, keras_compat.Saveable),
)


def check(model: object) -> None:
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
    """Returns whether an epoch, counted from 0, ends in a validation."""
    keras_compat.should_validate(model, 0, validation_freq)
    return lambda epoch: keras_compat.should_validate(model, epoch, validation_freq)


def has_own_evaluate(model: KerasModel) -> bool:
    return keras_compat.overrides(model, "evaluate")


def most_epochs(wanted: int) -> int:
    """Keras has a switch that cuts all training short, for debugging."""
    return min(wanted, keras.config.max_epochs() or wanted)


def first_batch(model: KerasModel, rows: Shard | InputFn) -> Nest:
    """Of an `Input`."""
    if isinstance(rows, InputFn):
        return next(iter(epochs.first_epoch(rows)))
    return Stager(model, Replicas(), custom=False).example(rows).element


def holds_gpus() -> bool:
    """Whether TensorFlow takes all memory of the GPUs in this process."""
    gpus = tf.config.get_visible_devices("GPU")
    grow = all(map(tf.config.experimental.get_memory_growth, gpus))
    return not (grow or accelerators.are_gpus_shared())


def may_have_auto_xla(model: KerasModel) -> bool:
    """Where Keras sees an accelerator it turns `jit_compile` on, and keeps no note of who did."""
    return bool(model.jit_compile and any(devices.accelerators().values()))


class LiveModel:
    """A `model_fn` that returns the model itself, once that is built."""

    def __init__(self, model: KerasModel) -> None:
        self._model = model
        self._pickled: Callable[[], Any] | None = None

    def build(self, element: Nest, *, validates: bool) -> None:
        """Makes the variables that Keras would make in its first step, which has this batch."""
        model = self._model
        draws = first_step.build(model, model.train_step, element)
        if validates and keras_compat.has_unbuilt_scoring(model):
            first_step.build(model, model.test_step, element)
        # The data may be drawing from the global one, so a step that doesn't gets another.
        generator = keras_compat.existing_seed_generator()
        self._generator = generator if draws else keras.random.SeedGenerator(0, "unused")

    def __call__(self) -> KerasModel:
        return _enter(self._model, self._generator)

    def __reduce__(self) -> tuple[object, ...]:
        assert self._pickled
        return functools.partial, (self._pickled,)

    def freeze(self, serialize: Callable[..., Callable[[], Any]]) -> Arrays:
        """In other processes it is from now on a copy of the model as it is now.

        Returns what the copy lacks, by key: sharded tables and their slots, which no worker gets whole.
        `serialize` takes a value and a reducer, and gives a function that unpickles the value.
        """
        hollow = self._sharded()
        reached, reducer = reachable.find({"model": self._model}), pickling.Reducer(hollow.values())
        sent = {key: value for key, value in reached.globals.items() if _is_sent(key[1], value)}
        attributes = {
            key: value
            for key, value in reached.attributes().items()
            if not (isinstance(value, str) and holds_secret(key.rpartition("/")[2], value))
        }
        met = ["the model"]

        def reduce(obj: object) -> Any:
            if id(obj) in reached.paths:
                met[0] = f"{reached.paths[id(obj)][0]}, a {type(obj).__name__},"
            return reducer(obj)

        try:
            unpickle = serialize(
                reducer.whole((self._model, self._generator, sent, attributes)), reduce
            )
        except ConfigError as error:
            raise ModelError(
                f"{met[0]} can't be sent to workers: {error.__cause__}. Keep it out of the model and "
                "of what its code names. A callback may hold it: those stay in this process."
            ) from None
        self._pickled = functools.partial(_thaw, unpickle)
        return {key: variable.numpy() for key, variable in hollow.items()}

    def _sharded(self) -> variables.Named:
        resolved = self._resolved()
        tables = [
            x.weights[0] for x in resolved.layers if isinstance(x, ShardedEmbedding) and x.built
        ]
        ids, shapes = set(map(id, tables)), [table.shape for table in tables]
        found = variables.Variables(resolved).by_key.items() if tables else ()
        return {
            key: each
            for key, each in found
            if id(each) in ids or (key.startswith("optimizer:") and each.shape in shapes)
        }

    def settings(self, config: Config, callbacks: Iterable[Any]) -> Settings:
        """Describes the model, and the callbacks that decide its rate and when training ends."""
        steering = KerasDescriber().describe(protocol.steering(callbacks))
        return settings.of_model(self._resolved(), config) | steering

    def assign(self, values: Settings) -> None:
        """Gives these values to the settings that are variables, such as the learning rate."""
        for name, variable in settings.variables_behind(
            variables.Variables(self._resolved())
        ).items():
            if name in values:
                variable.assign(float(values[name]))

    def _resolved(self) -> ResolvedSpec:
        with keras_compat.fresh_globals():
            return ResolvedSpec(self._model, is_live=True)

    def attributes(self) -> reachable.Attributes:
        return reachable.find({"model": self._model}).attributes()

    def changed_since(self, before: reachable.Attributes) -> reachable.Attributes:
        return reachable.changed(before, self.attributes())

    def set_attributes(self, attributes: reachable.Attributes) -> None:
        reachable.find({"model": self._model}).set_attributes(attributes)

    def load(self, state: State) -> None:
        with keras_compat.fresh_globals():
            resolved = ResolvedSpec(self(), is_live=True)
        found = variables.Variables(resolved)
        variables.check_same_vocabularies(resolved.vocabularies(), state.about)
        found.load_state_dict(
            found.matched(state, "model") | found.matched_slots(state) | found.matched_extras(state)
        )
        resolved.reached.set_attributes(state.about.get("attributes", {}))
        build.refresh_constants(resolved)


def _is_sent(name: str, value: object, depth: int = 3) -> bool:
    is_bag = isinstance(value, types.SimpleNamespace) or type(value).__name__ == "Namespace"
    if depth and (is_bag or isinstance(value, dict | list | tuple)):
        members: Any = vars(value) if is_bag else value
        inside = members.items() if isinstance(members, dict) else [(name, x) for x in members]
        return all(each is None or _is_sent(str(key), each, depth - 1) for key, each in inside)
    return isinstance(value, _SENT) and not (isinstance(value, str) and holds_secret(name, value))


def _enter(model: KerasModel, generator: keras.random.SeedGenerator) -> KerasModel:
    keras_compat.set_seed_generator(generator)
    return model


def _thaw(unpickle: Callable[[], Any]) -> KerasModel:
    model, generator, sent, attributes = unpickle()
    for (module, name), value in sent.items():
        if module != "__main__" and module in sys.modules:
            vars(sys.modules[module]).update({name: value})
    # What an imported module holds is as the import left it, and not as the script has set it.
    reachable.find({"model": model}).set_attributes(attributes)
    return _enter(model, generator)
