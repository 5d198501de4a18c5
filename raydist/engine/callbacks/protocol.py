"""What has to be known of Keras's callbacks to run them as its `fit` does."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from raydist.engine.compat import keras_compat
from raydist.engine.types import KerasModel

Callback: TypeAlias = keras.callbacks.Callback
backed_up_epochs = keras_compat.backed_up_epochs

_TRAIN = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_TEST = ("on_test_batch_begin", "on_test_batch_end")


def listed(callbacks: Any, model: KerasModel, **params: Any) -> list[Callback]:
    """Those of one call of `fit`, with a `History` and a progress bar."""
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        callbacks = keras.callbacks.CallbackList(
            callbacks, add_history=True, add_progbar=params["verbose"] != 0, model=model, **params
        )
    return list(callbacks.callbacks)


def is_a(callback: Callback, *names: str) -> bool:
    return isinstance(callback, tuple(getattr(keras.callbacks, name) for name in names))


def acting_on_batches(callbacks: Iterable[Callback], *, training: bool) -> list[Callback]:
    """Returns the callbacks that need the events of each training or evaluation batch."""
    return [each for each in callbacks if _acts_on_batches(each, training=training)]


def _acts_on_batches(callback: Callback, *, training: bool) -> bool:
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


def fill_loss_tracker(model: KerasModel, loss: float, rows: int) -> None:
    """Gives Keras's tracker the mean loss of so many rows, unless it has counted some."""
    tracker = keras_compat.loss_tracker(model)
    if not (has_own_step(model, training=True) or tracker.count.numpy()):
        tracker.update_state(loss, sample_weight=rows)


def keeps_own_state(callback: Callback) -> bool:
    """Tells a callback that says what its state is, as a hook does."""
    return all(callable(getattr(callback, name, None)) for name in ("get_state", "set_state"))


def steering(callbacks: Iterable[Callback]) -> dict[str, Callback]:
    """Returns Keras's callbacks that set the rate or end training, by the names of their classes."""
    kinds = ("LearningRateScheduler", "ReduceLROnPlateau", "EarlyStopping")
    return {type(each).__name__: each for each in callbacks if is_a(each, *kinds)}
