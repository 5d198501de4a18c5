"""What has to be known of Keras's callbacks to run them as its `fit` does."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.compat import keras_compat
from raydist.engine.types import KerasModel

Callback: TypeAlias = keras.callbacks.Callback
backed_up_epochs = keras_compat.backed_up_epochs

_TRAIN = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_TEST = ("on_test_batch_begin", "on_test_batch_end")
# A larger array is data or weights. It is told from another by its id.
_COMPARED = 10_000
# JSON has no numbers as keys.
_ITEMS = "raydist.items"


def listed(callbacks: Any, model: KerasModel, **params: Any) -> list[Callback]:
    """Those of one call of `fit`, with a `History` and a progress bar."""
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = keras.callbacks.CallbackList(
            callbacks, add_history=True, add_progbar=params["verbose"] != 0, model=model, **params
        )
    return list(callbacks.callbacks)


def is_a(callback: Callback, *names: str) -> bool:
    return isinstance(callback, tuple(getattr(keras.callbacks, name) for name in names))


def acts_on_batches(callback: Callback, *, training: bool) -> bool:
    """Some of Keras's own have methods for batches that do nothing, as they are set up."""
    kinds = keras.callbacks
    idle = kinds.Callback
    if isinstance(callback, kinds.ModelCheckpoint) and callback.save_freq == "epoch":
        idle = kinds.ModelCheckpoint
    elif isinstance(callback, kinds.BackupAndRestore) and callback.save_freq == "epoch":
        idle = kinds.BackupAndRestore
    elif isinstance(callback, kinds.TensorBoard) and keras_compat.logs_only_epochs(callback):
        idle = kinds.TensorBoard
    elif isinstance(callback, kinds.ProgbarLogger):
        idle = kinds.ProgbarLogger
    return any(
        getattr(getattr(callback, name), "__func__", None) is not getattr(idle, name)
        for name in (_TRAIN if training else _TEST)
    )


def as_logs(model: KerasModel, figures: Mapping[str, Any], *, training: bool) -> dict[str, Any]:
    """A model may keep Keras from reporting a loss."""
    has_loss = has_own_step(model, training=training) or "loss" in model.metrics_names
    return {
        name: tf.constant(value) if isinstance(value, list) else value
        for name, value in sorted(figures.items())
        if has_loss or name != "loss"
    }


def has_own_step(model: KerasModel, *, training: bool) -> bool:
    return keras_compat.overrides(model, "train_step" if training else "test_step")


def finalize(model: KerasModel) -> None:
    """Keras ends by putting the moving averages in place of the weights."""
    if isinstance(model.optimizer, keras.Optimizer):
        model.optimizer.finalize_variable_values(model.trainable_weights)


def fingerprints(callback: Callback) -> dict[str, Hashable]:
    """Of each attribute that a checkpoint can hold."""
    # These go with an open file or a line of the screen.
    if is_a(callback, "CSVLogger", "ProgbarLogger"):
        return {}
    found = {name: _fingerprint(value) for name, value in vars(callback).items()}
    return {name: each for name, each in found.items() if each is not None and name != "params"}


def get_attributes(callback: Callback, names: Iterable[str]) -> dict[str, Any]:
    return {name: _plain(vars(callback)[name]) for name in names}


def set_attributes(callback: Callback, attributes: Mapping[str, Any]) -> None:
    """In place where that can be, since the program may hold the same list."""
    for name, value in _keyed(dict(attributes)).items():
        old = vars(callback).get(name)
        if isinstance(old, keras.Variable | tf.Variable):
            old.assign(value)
        elif isinstance(old, list) and isinstance(value, list):
            old[:] = value
        elif isinstance(old, dict) and isinstance(value, dict):
            old.clear()
            old.update(value)
        else:
            vars(callback).update({name: value})
    # Keras gives min_delta its sign when it picks a monitor_op, and will pick again.
    if getattr(callback, "monitor_op", True) is None and "min_delta" in attributes:
        callback.min_delta = abs(callback.min_delta)


def _keyed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _keyed(item) for key, item in value.get(_ITEMS, value.items())}
    return list(map(_keyed, value)) if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        items = {key: _plain(item) for key, item in value.items()}
        return (
            items if all(isinstance(key, str) for key in items) else {_ITEMS: list(items.items())}
        )
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return (
        np.asarray(value) if isinstance(value, keras.Variable | tf.Variable | tf.Tensor) else value
    )


def _fingerprint(value: Any) -> Hashable:
    """`None` for what is not plain data."""
    if isinstance(value, keras.Variable | tf.Variable | tf.Tensor | np.ndarray):
        if np.prod(value.shape) > _COMPARED:
            return id(value) if "float" in str(value.dtype) else None
        array = np.asarray(value)
        return array.tobytes() if array.dtype.kind in "biuf" else None
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        value = list(value.items())
    if isinstance(value, list | tuple):
        found = tuple(map(_fingerprint, value))
        return None if None in found else found
    return (
        repr(value) if isinstance(value, int | float | str | np.number | np.bool_ | None) else None
    )
