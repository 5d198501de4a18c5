"""Reads and sets a model's Python values, which a trace bakes in and callbacks may change."""

import base64
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.compat import keras2_compat, keras_compat
from raydist.engine.model import reachable
from raydist.engine.types import Variable
from raydist.recipe.code import is_users_code

_MOST_VALUES = 1 << 16
_MOST_ITEMS = 200


AttributeValues = dict[str, Any]
"""Attributes as data that JSON can hold. A key is the owner's path, a slash and the name."""


class Attributes:
    """Tracks plain attributes, small arrays, `trainable` flags and `Normalization`'s constants.

    Args:
        find: Returns the objects that have the attributes.
        with_constants: Whether to track those constants. If not, they follow the weights.

    Attributes:
        unchanged: The result of `changes` as long as nothing has changed since `mark_built`.
    """

    def __init__(
        self, find: Callable[[], reachable.Reached], *, with_constants: bool = False
    ) -> None:
        self._find = find
        self._with_constants = with_constants
        self._as_built: AttributeValues = {}
        self._first_arrays: dict[str, Any] = {}
        self.unchanged: AttributeValues = {}

    def get(self) -> AttributeValues:
        return self._values(self._find())

    def set(self, values: Mapping[str, Any]) -> None:
        if values:
            self._set(self._find(), values)

    def changed_since(self, before: AttributeValues) -> AttributeValues:
        return reachable.changed(before, self.get())

    def mark_built(self) -> None:
        """Records the current values as the baseline that `changes` compares with."""
        reached = self._find()
        self._first_arrays = find_arrays(reached)
        self._as_built = self._values(reached)
        self.unchanged = self._constants(reached)

    def as_built(self, keys: Mapping[str, Any]) -> AttributeValues:
        """Returns the baseline's values for these keys."""
        return {key: self._as_built[key] for key in keys if key in self._as_built}

    def changes(self) -> AttributeValues:
        """Returns the values that differ from the baseline, which a rerun of the script builds.

        The constants are always included, since loading a checkpoint computes them again.
        """
        reached = self._find()
        return reachable.changed(self._as_built, self._values(reached)) | self._constants(reached)

    def restore(self, changes: AttributeValues) -> None:
        """Sets all values to what they were when `changes` returned this result."""
        self.set(self._as_built | changes)

    def as_of(self, changes: AttributeValues) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the values are as `restore` would set them."""
        return self.set_to(self._as_built | changes)

    @contextlib.contextmanager
    def set_to(self, values: AttributeValues) -> Iterator[None]:
        """Sets values for a while. Afterwards it also undoes any change that a trace has made."""
        reached = self._find()
        before = self._values(reached)
        arrays = find_arrays(reached)
        self._set(reached, values)
        try:
            yield
        finally:
            # A callback may hold an array too, so the same object goes back.
            self._set(reached, before, arrays)

    def _values(self, reached: reachable.Reached) -> AttributeValues:
        flags = {key: bool(owner.trainable) for key, owner in _freezable(reached).items()}
        arrays = {
            key: encode_array(each, is_first=self._first_arrays.get(key, each) is each)
            for key, each in find_arrays(reached).items()
        }
        derived = _normalizations(reached)
        arrays = {key: each for key, each in arrays.items() if key not in derived}
        return reached.attributes() | arrays | flags | self._constants(reached)

    def _constants(self, reached: reachable.Reached) -> AttributeValues:
        return {
            key: np.asarray(getattr(layer, name), np.float64).tolist()
            for key, (layer, name) in _normalizations(reached).items()
            if self._with_constants
        }

    def _set(
        self,
        reached: reachable.Reached,
        values: Mapping[str, Any],
        arrays: Mapping[str, Any] | None = None,
    ) -> None:
        """Sets the values that differ. `arrays` are the objects to write arrays into, by key."""
        now = self._values(reached)
        # An attribute that has since become an object, as Keras's `train_function` does, is left
        # alone, since the object could not be put back.
        plain = {
            key: value
            for key, value in reachable.changed(now, dict(values)).items()
            if key in now or not _exists(reached, key)
        }
        for key, owner in _freezable(reached).items():
            if key in plain:
                keras_compat.set_own_trainable(owner, bool(plain.pop(key)))
        for key, (layer, name) in _normalizations(reached).items():
            if key in plain:
                constant = tf.cast(np.array(plain.pop(key)), getattr(layer, name).dtype)
                keras_compat.set_untracked(layer, name, constant)
        originals = self._first_arrays or find_arrays(reached)
        for key, value in plain.items():
            if isinstance(value, dict):
                into = None
                if arrays:
                    into = arrays.get(key)
                elif value["is_first"]:
                    into = originals.get(key)
                value = decode_array(value, into)
            reached.assign(key, value)


def with_weights(reached: reachable.Reached, weights: Sequence[Variable]) -> reachable.Reached:
    """Returns `reached` with each weight's path replaced by its index in `weights`.

    The shortest path to a weight depends on what has been built.
    """
    paths = {at: x for at, x in reached.paths.items() if not isinstance(x[1], keras.Variable)}
    paths |= {id(weight): (f"weights.{at}", weight) for at, weight in enumerate(weights)}
    return dataclasses.replace(reached, paths=paths)


def _exists(reached: reachable.Reached, key: str) -> bool:
    path, _, name = key.rpartition("/")
    owner = reached.owners.get(path)
    owner = getattr(owner, "__globals__", owner)
    return name in owner if isinstance(owner, dict) else hasattr(owner, name)


def _freezable(reached: reachable.Reached) -> dict[str, Any]:
    """Returns the layers and variables, by the key of their `trainable` flag."""
    return {
        f"{path}/trainable": owner
        for path, owner in reached.paths.values()
        if isinstance(owner, keras.Layer | keras.Variable) or keras2_compat.is_a(owner, "Layer")
    }


def _normalizations(reached: reachable.Reached) -> dict[str, tuple[Any, str]]:
    """Returns the layer and name of each constant that a `Normalization` copies from weights."""
    return {
        f"{path}/{name}": (layer, name)
        for path, layer in reached.owners.items()
        if isinstance(layer, keras.layers.Normalization) and layer.weights
        for name in ("mean", "variance")
    }


def find_arrays(reached: reachable.Reached) -> dict[str, Any]:
    """Returns the attributes that are small arrays, tensors or lists of numbers, by key.

    Those of Keras's own classes are left out, since they follow from their other settings.
    """
    return {
        key: value
        for key, owner, value in reached.members()
        if _is_array(value) and (not hasattr(owner, "get_config") or is_users_code(type(owner)))
    }


def _is_array(value: Any) -> bool:
    if isinstance(value, list | tuple):
        is_short = 0 < len(value) <= _MOST_ITEMS and not hasattr(value, "_fields")
        return is_short and all(type(each) in (bool, int, float) for each in value)
    if (
        isinstance(value, tf.Tensor)
        and not tf.is_symbolic_tensor(value)
        and value.dtype.is_numpy_compatible
    ):
        size = value.shape.num_elements()
        dtype = np.dtype(value.dtype.as_numpy_dtype)
    elif type(value) is np.ndarray:
        size = value.size
        dtype = value.dtype
    else:
        return False
    return dtype.kind in "biufc" and size <= _MOST_VALUES


def encode_array(value: Any, *, is_first: bool) -> dict[str, Any]:
    """Encodes an array, tensor or list as data that JSON can hold.

    `is_first` says that it is still the object that the model was built with, so that a change was
    made in place.
    """
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {"is_first": is_first and kind == "list", "kind": kind, "values": list(value)}
    array = np.asarray(value)
    kind = "tensor" if tf.is_tensor(value) else "array"
    values = [array.dtype.str, list(array.shape), base64.b64encode(array.tobytes()).decode()]
    return {"is_first": is_first and kind == "array", "kind": kind, "values": values}


def decode_array(record: dict[str, Any], into: Any = None) -> Any:
    """Decodes the result of `encode_array`. It writes into `into` and returns that, if it fits."""
    kind = record["kind"]
    values = record["values"]
    if kind == "list" and isinstance(into, list):
        into[:] = values
        return into
    if kind in ("list", "tuple"):
        return list(values) if kind == "list" else tuple(values)
    array = np.frombuffer(base64.b64decode(values[2]), values[0]).reshape(values[1]).copy()
    if kind == "tensor":
        return tf.constant(array)
    fits = isinstance(into, np.ndarray) and (into.shape, into.dtype) == (array.shape, array.dtype)
    if not (fits and into.flags.writeable):
        return array
    into[...] = array
    return into
