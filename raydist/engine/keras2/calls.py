"""Turns the arguments of a Keras 2 call into those of Keras 3's, and its result back."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from raydist.config import Config
from raydist.engine import live
from raydist.engine.compat import keras2_compat, keras2_data_compat, keras_compat
from raydist.engine.compat.keras2_data_compat import Keras2Reader
from raydist.engine.keras2.bridge import Bridge
from raydist.engine.keras2.callbacks import Relay
from raydist.engine.model import unmirrored
from raydist.errors import ConfigError
from raydist.util.log import logger

Arguments = dict[str, Any]
_OF_READING = ("max_queue_size", "workers", "use_multiprocessing")


class Keras2Call:
    """Makes one call of `fit`, `evaluate`, `predict` or `explain` on a Keras 2 model's bridge.

    Args:
        call: raydist's function, which takes the bridge and Keras 3's arguments.
        is_input: Returns whether some data is an `Input`, which Keras doesn't read.
    """

    def __init__(
        self, call: Callable[..., Any], bridge: Bridge, is_input: Callable[[object], bool]
    ) -> None:
        self._call = functools.partial(call, bridge)
        self._bridge = bridge
        self._model = bridge.original
        self._is_input = is_input
        self._readers: dict[str, Keras2Reader] = {}
        self._reading: Arguments = {}

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        given = self._bound("fit", args, kwargs)
        is_split = given["validation_split"] and given["validation_data"] is None
        if is_split and not self._is_input(given["x"]):
            arrays = given["x"], given["y"], given["sample_weight"]
            split = keras2_data_compat.split_validation(arrays, given.pop("validation_split"))
            (given["x"], given["y"], given["sample_weight"]), given["validation_data"] = split
        validation = self._validation(given)
        epochs = max(given["epochs"] - given["initial_epoch"], 0)
        with keras2_compat.trainable_as_compiled(model):
            names = "x", "y", "sample_weight", "batch_size", "steps_per_epoch", "class_weight"
            self._read("train", given, {name: name for name in (*names, "shuffle")}, epochs)
            self._read_validation(given, validation)
            relay = self._relay(given)
            keras2_compat.train_counter(model).assign(0)
            if "test" in self._readers and keras2_compat.overrides(model, "evaluate"):
                self._validate_by_override(given, relay)
            self._call(**given)
        is_stopped = self._bridge.stop_training
        reader = self._readers.get("train")
        model.stop_training = is_stopped and not (reader and reader.ran_out)
        if reader and not is_stopped:
            reader.tell_end()
        return model.history

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        given = self._bound("evaluate", args, kwargs)
        names = "x", "y", "sample_weight", "batch_size"
        self._read("test", given, {"steps_per_epoch": "steps"} | {name: name for name in names})
        relay = self._relay(given)
        scores = relay.ordered(self._call(**given | {"return_dict": True}), "test")
        return scores if given["return_dict"] else keras2_compat.in_order(scores, self._model)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        given = self._bound("predict", args, kwargs)
        if self._is_input(given["x"]):
            return self._call(**given)
        if live.is_eager(self._bridge, given.get("config", Config())):
            return self._predict_eagerly(given)
        names = {"x": "x", "batch_size": "batch_size", "steps_per_epoch": "steps"}
        self._read("predict", given, names)
        self._relay(given)
        return self._call(**given)

    def explain(self, x: Any = None, y: Any = None, **options: Any) -> Any:
        given = {"x": x, "y": y, "batch_size": None} | options
        with keras2_compat.trainable_as_compiled(self._model):
            self._read("train", given, {name: name for name in ("x", "y", "batch_size")}, 1)
            return self._call(**given)

    def _predict_eagerly(self, given: Arguments) -> Any:
        """Calls Keras 2's own `predict`, op by op, and neither an override nor a patch of it."""
        if given.get("keep"):
            raise ConfigError(
                "keep names columns, so it needs an Input: predict(model, Input(...))."
            )
        if given.get("scaling") is not None:
            logger.warning("an eager model has no graph to send to workers, so it predicts here")
        predict = inspect.unwrap(keras2_compat.library().Model.predict)
        arguments = {x: given[x] for x in ("x", "batch_size", "verbose", "steps", "callbacks")}
        with live.running_eagerly():
            return predict(self._model, **arguments, **self._reading)

    def _bound(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Returns all arguments by name: Keras 2's with their defaults, and the others as given."""
        signature = inspect.signature(getattr(keras2_compat.library().Model, method))
        of_keras = {name: each for name, each in kwargs.items() if name in signature.parameters}
        bound = signature.bind(self._model, *args, **of_keras)
        bound.apply_defaults()
        found = {name: x for name, x in bound.arguments.items() if name not in ("self", "kwargs")}
        self._reading = {name: found.pop(name) for name in _OF_READING}
        changed = [x for x in _OF_READING if self._reading[x] != signature.parameters[x].default]
        if changed and self._is_input(found["x"]):
            raise ConfigError(
                f"{changed[0]} can't be used with an Input, which the cluster reads. Leave it out."
            )
        return found | {name: each for name, each in kwargs.items() if name not in of_keras}

    def _read(
        self, step: str, given: Arguments, names: Mapping[str, str], epochs: int | None = None
    ) -> None:
        """Replaces the arguments that describe the data with one reader, which becomes `x`.

        `names` maps each argument of Keras 2's handler to the call's name for it.
        """
        if not self._is_input(given["x"]):
            arguments = {own: given.pop(name) for own, name in names.items()}
            given["x"] = self._reader(step, arguments, epochs)

    def _reader(self, step: str, arguments: Arguments, epochs: int | None = None) -> Keras2Reader:
        arguments = arguments | {"x": unmirrored.plain_data(arguments["x"])}
        # Keras 2 builds a model on a generator's first batch.
        with self._bridge.wrappers.creating():
            reader = Keras2Reader(self._model, arguments | self._reading, epochs)
        self._readers[step] = reader
        self._bridge.traces.note_data(step, reader.element_spec)
        return reader

    def _validation(self, given: Arguments) -> Arguments | None:
        """Returns the handler's arguments for the validation data, unless it needs no handler."""
        data = given["validation_data"]
        if data is None or self._is_input(data):
            return None
        x, y, sample_weight = keras2_compat.library().utils.unpack_x_y_sample_weight(data)
        return {
            "x": x,
            "y": y,
            "sample_weight": sample_weight,
            "batch_size": given.pop("validation_batch_size") or given["batch_size"],
            "steps_per_epoch": given["validation_steps"],
        }

    def _read_validation(self, given: Arguments, validation: Arguments | None) -> None:
        if validation:
            given["validation_data"] = self._reader("test", validation)
        elif given["validation_data"] and keras2_compat.overrides(self._model, "evaluate"):
            raise ConfigError(
                f"{type(self._model).__name__} overrides evaluate, which can't read an Input. Give "
                "validation_data as arrays or as a tf.data.Dataset."
            )

    def _relay(self, given: Arguments) -> Relay:
        """Replaces the callbacks with their stand-ins, which include Keras 2's progress bar."""
        verbose = keras2_compat.verbosity(given["verbose"])
        relay = Relay(self._bridge, self._readers, given["callbacks"], verbose)
        given.update(callbacks=relay.stand_ins(), verbose=0)
        return relay

    def _validate_by_override(self, given: Arguments, relay: Relay) -> None:
        """Gives the bridge an `evaluate` that calls the model's own, as Keras 2's `fit` does."""
        model = self._model
        reader = self._readers["test"]
        arguments = dict(reader.arguments)
        arguments["steps"] = arguments.pop("steps_per_epoch")
        del arguments["shuffle"]

        def evaluate(**_: Any) -> Any:
            model.stop_training = self._bridge.stop_training
            with keras2_data_compat.cached_for_validation(model, reader):
                scores = model.evaluate(
                    **arguments,
                    callbacks=relay.callback_list,
                    return_dict=True,
                    _use_cached_eval_dataset=True,
                )
            self._bridge.stop_training = model.stop_training
            self._bridge.result_names["test"] = list(scores)
            return scores

        keras_compat.set_untracked(self._bridge, "evaluate", evaluate)
        # The override reads the real data, and the bridge is given a row that Keras 3 can read.
        given["validation_data"] = np.zeros(1)
