"""Captures and applies Keras's and TensorFlow's global settings, importing neither to read them."""

import contextlib
import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Set
from typing import Any

# Each has a getter of this name in `keras.config`, and a setter with `set_` before it.
_KERAS_DEFAULTS = {
    "floatx": "float32",
    "dtype_policy": "float32",
    "epsilon": 1e-7,
    "image_data_format": "channels_last",
}
# These functions make Keras look up names that are in a file or a config, and so not in the code.
_LOADERS = {
    "load_model",
    "model_from_json",
    "deserialize_keras_object",
    "deserialize",
    "clone_model",
}


@dataclasses.dataclass(frozen=True)
class Frameworks:
    """Holds the global settings of Keras and TensorFlow, which a script makes at its top.

    Attributes:
        keras: The values in `keras.config`, by name.
        numpy_behavior: The arguments of `experimental_enable_numpy_behavior`, if it was called.
        are_used: Whether the code that gets these settings imports Keras or TensorFlow.
    """

    keras: dict[str, Any]
    numpy_behavior: tuple[bool, str] | None
    are_used: bool

    def apply(self) -> None:
        """Applies the settings to this process.

        Keras takes seconds to import, so it is imported only if a setting calls for that.
        """
        if self.are_used and (self.numpy_behavior or self.keras not in ({}, _KERAS_DEFAULTS)):
            importlib.import_module("keras")
        if keras := sys.modules.get("keras"):
            for name, value in self.keras.items():
                getattr(keras.config, f"set_{name}")(value)
        if (tf := sys.modules.get("tensorflow")) and self.numpy_behavior not in (
            None,
            _numpy_behavior(),
        ):
            tf.experimental.numpy.experimental_enable_numpy_behavior(*self.numpy_behavior or ())


def capture(packages: Set[str]) -> Frameworks:
    """Returns the settings of this process, for code that imports these `packages`."""
    settings = {}
    if keras := sys.modules.get("keras"):
        settings = {name: getattr(keras.config, name)() for name in _KERAS_DEFAULTS}
        settings["dtype_policy"] = settings["dtype_policy"].name
    return Frameworks(settings, _numpy_behavior(), bool(packages & {"keras", "tensorflow"}))


def _numpy_behavior() -> tuple[bool, str] | None:
    """Returns the arguments with which TensorFlow's NumPy behavior was enabled, if it was."""
    # TensorFlow has no public way to ask.
    ops = sys.modules.get("tensorflow.python.framework.ops")
    if not ops or (mode := ops.get_dtype_conversion_mode().name.lower()) == "off":
        return None
    return sys.modules["tensorflow.python.ops.numpy_ops.np_dtypes"].is_prefer_float32(), mode


def is_deterministic() -> bool:
    """Returns whether TensorFlow is loaded, and has op determinism enabled."""
    config = sys.modules.get("tensorflow.python.framework.config")
    return bool(config and config.is_op_determinism_enabled())


def custom_objects(words: Set[str], pickled: bytes) -> dict[str, object]:
    """Returns the objects that are registered with Keras, and that code or its arguments may name."""
    if not (keras := sys.modules.get("keras")):
        return {}
    names = set(keras.saving.get_custom_objects())
    if not _LOADERS & words:
        # A pickle may hold a model's weights, and KerasHub registers hundreds of names. So their
        # package is searched for first.
        is_pickled = functools.cache(lambda text: text.encode() in pickled)
        names = {
            name for name in names if is_pickled(name[: name.find(">") + 1]) and is_pickled(name)
        }
    found = {name: keras.saving.get_registered_object(name) for name in sorted(names | words)}
    return {name: value for name, value in found.items() if value is not None}


def has_variables(kind: type) -> bool:
    """Returns whether objects of this class are variables, or own some as a model does."""
    keras = sys.modules.get("keras")
    tf = sys.modules.get("tensorflow")
    kinds = (keras.Variable, keras.Layer, keras.Optimizer, keras.Metric) if keras else ()
    return bool(tf and issubclass(kind, (tf.Variable, *kinds)))


def adapted_layer_reducer() -> Callable[[object], Any]:
    """Returns a reducer for one pickle, which sends preprocessing layers with their state.

    For any other object it returns `NotImplemented`. It loads the engine only if it meets a layer.
    """
    reduce = None

    def reducer(obj: object) -> Any:
        nonlocal reduce
        if reduce is None and has_variables(type(obj)):
            from raydist.engine.compat.preprocessing_compat import AdaptedLayerReducer

            reduce = AdaptedLayerReducer()
        return reduce(obj) if reduce else NotImplemented

    return reducer


def is_loss(kind: type) -> bool:
    keras = sys.modules.get("keras")
    return bool(keras and issubclass(kind, keras.Loss))


def kind_of(value: Any) -> str:
    """Returns the name of a value's class, with its plain options if it is a layer."""
    keras = sys.modules.get("keras")
    options = {}
    if keras and issubclass(type(value), keras.Layer):
        with contextlib.suppress(NotImplementedError):
            options = {
                name: option
                for name, option in value.get_config().items()
                if isinstance(option, int | float | str) and name not in ("name", "trainable")
            }
    return f"{type(value).__qualname__}{options}"


def variables_of(value: Any) -> list[Any]:
    """Returns the variables of a layer or the like, or a list of the value if it is a variable."""
    return [value] if hasattr(value, "assign") else list(value.variables)
