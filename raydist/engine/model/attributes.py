"""The Python values of a model that a traced step bakes in, and that callbacks may change."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.compat import keras_compat
from raydist.engine.model import array_attributes, reachable
from raydist.engine.types import Variable

AttributeValues = dict[str, Any]
"""Data that JSON can hold, by the path of its owner, a slash and its name."""


class Attributes:
    """Plain attributes, small arrays, `trainable` flags and the constants of `Normalization`.

    Args:
        find: Returns the objects that have them.
        with_constants: Whether the constants are among them. Without, they follow the weights.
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
        """Takes the values from which `changes` counts. Until one changes, that returns `unchanged`."""
        reached = self._find()
        self._first_arrays = array_attributes.find(reached)
        self._as_built, self.unchanged = self._values(reached), self._constants(reached)

    def as_built(self, keys: Mapping[str, Any]) -> AttributeValues:
        return {key: self._as_built[key] for key in keys if key in self._as_built}

    def changes(self) -> AttributeValues:
        """Returns what differs from the model as it was built, which a rerun of the script makes.

        The constants are always included, since loading a checkpoint computes them again.
        """
        reached = self._find()
        return reachable.changed(self._as_built, self._values(reached)) | self._constants(reached)

    def restore(self, changes: AttributeValues) -> None:
        """Makes the model what it was when `changes` returned these."""
        self.set(self._as_built | changes)

    def as_of(self, changes: AttributeValues) -> contextlib.AbstractContextManager[None]:
        """Restores them for a while."""
        return self.set_to(self._as_built | changes)

    @contextlib.contextmanager
    def set_to(self, values: AttributeValues) -> Iterator[None]:
        """Sets them for a while. What a trace in here does to any of them is undone too."""
        reached = self._find()
        before = self._values(reached)
        arrays = array_attributes.find(reached)
        self._set(reached, values)
        try:
            yield
        finally:
            # A callback may hold an array too, so the same object goes back.
            self._set(reached, before, arrays)

    def _values(self, reached: reachable.Reached) -> AttributeValues:
        flags = {key: bool(owner.trainable) for key, owner in _freezable(reached).items()}
        arrays = {
            key: array_attributes.encoded(each, is_first=self._first_arrays.get(key, each) is each)
            for key, each in array_attributes.find(reached).items()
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
        now = self._values(reached)
        # What has since become an object, as Keras's `train_function` does, could not be put back.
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
        held = self._first_arrays or array_attributes.find(reached)
        for key, value in plain.items():
            if isinstance(value, dict):
                into = arrays.get(key) if arrays else held.get(key) if value["is_first"] else None
                value = array_attributes.decoded(value, into)
            reached.assign(key, value)


def with_weights(reached: reachable.Reached, weights: Sequence[Variable]) -> reachable.Reached:
    """Names weights by their order, since the shortest path to one depends on what has been built."""
    paths = {at: x for at, x in reached.paths.items() if not isinstance(x[1], keras.Variable)}
    paths |= {id(weight): (f"weights.{at}", weight) for at, weight in enumerate(weights)}
    return dataclasses.replace(reached, paths=paths)


def _exists(reached: reachable.Reached, key: str) -> bool:
    path, _, name = key.rpartition("/")
    owner = reached.owners.get(path)
    owner = getattr(owner, "__globals__", owner)
    return name in owner if isinstance(owner, dict) else hasattr(owner, name)


def _freezable(reached: reachable.Reached) -> dict[str, Any]:
    return {
        f"{path}/trainable": owner
        for path, owner in reached.paths.values()
        if isinstance(owner, keras.Layer | keras.Variable)
    }


def _normalizations(reached: reachable.Reached) -> dict[str, tuple[Any, str]]:
    """An adapted `Normalization` computes from copies of its weights."""
    return {
        f"{path}/{name}": (layer, name)
        for path, layer in reached.owners.items()
        if isinstance(layer, keras.layers.Normalization) and layer.weights
        for name in ("mean", "variance")
    }
