"""Describes Keras's and TensorFlow's objects as settings, along with the user's code in them."""

import contextlib
import functools
import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.compat import keras_compat, optimizer_compat, preprocessing_compat, tf_compat
from raydist.engine.types import Layer
from raydist.recipe import code, rows

# Arguments that leave the result as it is, that differ from run to run, or that are described apart.
_NO_SETTINGS = {
    *("self", "name", "seed", "verbose", "dtype", "inputs", "outputs", "layers", "weights"),
    *("learning_rate", "vocabulary", "idf_weights", "input_tensor", "dynamic"),
}


class KerasDescriber(code.Describer):
    """Describes a Keras object by its constructor's arguments, and a layer by its contents too."""

    def add(self, path: str, value: Any, *, is_argument: bool = False) -> None:
        if isinstance(value, tf.Tensor):
            is_data = not (tf.is_symbolic_tensor(value) or value.dtype in (tf.variant, tf.resource))
            value = np.asarray(tf_compat.view(value))[()] if is_data else None
        elif isinstance(value, tf_compat.TfFunctionType):
            value = value.python_function
        super().add(path, value, is_argument=is_argument)

    def add_attributes(self, path: str, value: Any) -> None:
        if isinstance(value, keras.Metric):
            return  # It changes no weight.
        super().add_attributes(path, value)
        if hasattr(type(value), "get_config") or isinstance(value, keras.callbacks.Callback):
            self._add_arguments(path, value)
        if isinstance(value, keras.Layer):
            self._add_layer(path, value)
        elif isinstance(value, keras.Optimizer):
            rate = optimizer_compat.learning_rate_source(value)
            if callable(rate):
                self.add(f"{path}.learning_rate", rate, is_argument=True)
            if spared := optimizer_compat.decay_exclusions(value):
                self.add(f"{path}.exclude_from_weight_decay", spared, is_argument=True)
        elif isinstance(value, tf.lookup.StaticHashTable):
            self.add_digest(path, value, lambda: _table_checksum(value))
        elif isinstance(value, keras.Loss) and (function := keras_compat.wrapped_function(value)):
            self.add(f"{path}.fn", function)

    def _add_arguments(self, path: str, value: Any) -> None:
        kind: type = type(value)
        found = keras_compat.constructor_arguments(value, _parameters(kind))
        if isinstance(value, keras.layers.Normalization):  # Checkpoints hold what it has learnt.
            found |= {"mean": value.input_mean, "variance": value.input_variance}
        if "num_bins" in found:
            found.pop("bin_boundaries", None)  # What it learns depends on the order of the rows.
        if isinstance(value, keras.initializers.Constant) and np.ndim(found.get("value", 0)):
            del found["value"]  # These are first weights, which may be random.
        if "min_delta" in found:
            found["min_delta"] = abs(found["min_delta"])  # Keras gives it a sign as it goes.
        for name, argument in found.items():
            self.add(f"{path}.{name}", argument, is_argument=True)

    def _add_layer(self, path: str, layer: Layer) -> None:
        # On one replica, a layer of raydist's is Keras's own.
        kinds = (kind for kind in type(layer).__mro__ if not kind.__module__.startswith("raydist."))
        self.settings[path] = next(kinds).__name__
        if layer.dtype_policy.name != "float32":
            self.settings[f"{path}.dtype"] = layer.dtype_policy.name
        if hasattr(layer, "get_vocabulary"):
            with contextlib.suppress(Exception):  # It may have none yet.
                name = f"the vocabulary of {path}"
                self.add_digest(name, layer, lambda: preprocessing_compat.vocabulary(layer))
        is_model = isinstance(layer, keras.Model)
        for at, child in enumerate(layer.layers if is_model else keras_compat.child_layers(layer)):
            self.add(f"{path}.layers[{at}]", child)
        if calls := keras_compat.wiring(layer):
            described = KerasDescriber().describe({"": calls})
            self.settings[f"the wiring of {path}"] = code.digest(described, keras.version())
        for at, weight in enumerate(keras_compat.own_learnable_weights(layer)):
            if layer.trainable and not weight.trainable:
                self.settings[f"{path}.weights[{at}].trainable"] = "False"
            # A layer of Keras's has these among its arguments.
            for name in ("regularizer", "constraint") if code.is_users_code(type(layer)) else ():
                if found := getattr(weight, name, None):
                    self.add(f"{path}.weights[{at}].{name}", found)


class PipelineDescriber(KerasDescriber):
    """Describes an input pipeline's objects, with their state, since no checkpoint holds that."""

    def add_object(self, path: str, value: Any, is_argument: bool) -> None:
        super().add_object(path, value, is_argument)
        if isinstance(value, keras.layers.Normalization) and value.weights:
            # One rounded figure stands for what it learnt, whose last digits vary from run to run.
            size = np.sqrt(np.mean(np.square(value.mean) + value.variance))
            self.settings[f"the scale of {path}"] = f"{size:.3g}"
        elif inspect.isfunction(value) and value.__module__.startswith(("keras.", "tensorflow.")):
            # Such as the size and the interpolation that a loader of images was given.
            for name, captured in inspect.getclosurevars(value).nonlocals.items():
                if isinstance(captured, bool | int | float | str | tuple | tf.Tensor):
                    self.add_setting(path, name, captured)


def _table_checksum(table: tf.lookup.StaticHashTable) -> int:
    keys, values = map(tf_compat.view, table.export())
    return rows.checksum([("keys", keys), ("values", values)], 0).unordered


@functools.cache
def _parameters(kind: type) -> list[inspect.Parameter]:
    """Returns the parameters that count as settings, from a class's non-user constructors."""
    found: dict[str, inspect.Parameter] = {}
    for base in kind.__mro__:
        constructor = vars(base).get("__init__")
        if inspect.isfunction(constructor) and not code.is_users_code(base):
            found = {**inspect.signature(constructor).parameters, **found}
    packed = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    names = sorted(name for name in found.keys() - _NO_SETTINGS if found[name].kind not in packed)
    return [found[name] for name in names]
