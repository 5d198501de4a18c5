"""The Python values of a model that a traced step bakes in, and that callbacks may change."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.compat import keras_compat
from raydist.engine.model import reachable
from raydist.engine.types import KerasModel

Values = dict[str, Any]
"""Data that JSON can hold, by the path of its owner, a slash and its name."""


class Attributes:
    """A model's plain attributes, its `trainable` flags and the constants of `Normalization`."""

    def __init__(self, model: KerasModel) -> None:
        self._model = model
        self._as_built: Values = {}
        self.unchanged: Values = {}

    def get(self) -> Values:
        return _values(self._find())

    def set(self, values: Mapping[str, Any]) -> None:
        if values:
            _set(self._find(), values)

    def changed_since(self, before: Values) -> Values:
        return reachable.changed(before, self.get())

    def mark_built(self) -> None:
        """Takes the values from which `changes` counts. Until one changes, that returns `unchanged`."""
        reached = self._find()
        self._as_built, self.unchanged = _values(reached), _constants(reached)

    def changes(self) -> Values:
        """Returns what differs from the model as it was built, which a rerun of the script makes.

        The constants are always included, since loading a checkpoint computes them again.
        """
        reached = self._find()
        return reachable.changed(self._as_built, _values(reached)) | _constants(reached)

    def restore(self, changes: Values) -> None:
        """Makes the model what it was when `changes` returned these."""
        self.set(self._as_built | changes)

    @contextlib.contextmanager
    def as_of(self, changes: Values) -> Iterator[None]:
        """Restores them for a while. What a trace in here does to them is undone too."""
        reached = self._find()
        before = _values(reached)
        _set(reached, self._as_built | changes)
        try:
            yield
        finally:
            _set(reached, before)

    def _find(self) -> reachable.Reached:
        return reachable.find({"model": self._model})


def _values(reached: reachable.Reached) -> Values:
    flags = {key: bool(owner.trainable) for key, owner in _freezable(reached).items()}
    return reached.attributes() | flags | _constants(reached)


def _constants(reached: reachable.Reached) -> Values:
    return {
        key: np.asarray(getattr(layer, name), np.float64).tolist()
        for key, (layer, name) in _normalizations(reached).items()
    }


def _set(reached: reachable.Reached, values: Mapping[str, Any]) -> None:
    now = _values(reached)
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
    reached.set_attributes(plain)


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
