"""Holds the facts about Keras's callbacks that it takes to run them as Keras's `fit` does."""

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
_PREDICT = ("on_predict_batch_begin", "on_predict_batch_end")


def callback_list(
    callbacks: Any, model: KerasModel, params: Mapping[str, Any], *, add_history: bool = True
) -> list[Callback]:
    """Returns the callbacks of one call, with Keras's progress bar and its `History` added."""
    if not isinstance(callbacks, keras.callbacks.CallbackList):
        has_bar = params["verbose"] != 0
        callbacks = keras.callbacks.CallbackList(callbacks, add_history, has_bar, model, **params)
    return list(callbacks.callbacks)


def is_a(callback: Callback, *names: str) -> bool:
    """Returns whether the callback is an instance of one of Keras's classes with these names."""
    return isinstance(callback, tuple(getattr(keras.callbacks, name) for name in names))


def acting_on_batches(callbacks: Iterable[Callback], *, training: bool) -> list[Callback]:
    """Returns the callbacks that need the events of each training or evaluation batch."""
    return [each for each in callbacks if _acts_on_batches(each, _TRAIN if training else _TEST)]


def acting_on_predictions(callbacks: Iterable[Callback]) -> list[Callback]:
    """Returns the callbacks that need the events of each batch of `predict`."""
    return [each for each in callbacks if _acts_on_batches(each, _PREDICT)]


def _acts_on_batches(callback: Callback, methods: Iterable[str]) -> bool:
    """Returns whether the callback has a method for batches that does anything.

    Some of Keras's own callbacks have such methods, which do nothing with their settings.
    """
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
        for name in methods
    )


def as_logs(model: KerasModel, figures: Mapping[str, Any], *, training: bool) -> dict[str, Any]:
    """Returns metrics as Keras's logs: sorted, with tensors in place of lists.

    The loss is left out if the model keeps Keras from reporting one.
    """
    has_loss = has_own_step(model, training=training) or "loss" in model.metrics_names
    return {
        name: tf.constant(value) if isinstance(value, list) else value
        for name, value in sorted(figures.items())
        if has_loss or name != "loss"
    }


def has_own_step(model: KerasModel, *, training: bool) -> bool:
    return keras_compat.overrides(model, "train_step" if training else "test_step")


def finalize(model: KerasModel) -> None:
    """Replaces the weights with the optimizer's moving averages, as Keras does after training."""
    if isinstance(model.optimizer, keras.Optimizer):
        model.optimizer.finalize_variable_values(model.trainable_weights)


def fill_loss_tracker(model: KerasModel, loss: float, rows: int) -> None:
    """Gives Keras's loss tracker the mean `loss` of `rows` rows, unless it has counted some."""
    tracker = keras_compat.loss_tracker(model)
    if not (has_own_step(model, training=True) or tracker.count.numpy()):
        tracker.update_state(loss, sample_weight=rows)


def keeps_own_state(callback: Callback) -> bool:
    """Returns whether the callback has `get_state` and `set_state`, as a hook does."""
    return all(callable(getattr(callback, name, None)) for name in ("get_state", "set_state"))


def controlling_training(callbacks: Iterable[Callback]) -> dict[str, Callback]:
    """Returns Keras's callbacks that set the learning rate or end training, by class name."""
    kinds = ("LearningRateScheduler", "ReduceLROnPlateau", "EarlyStopping")
    return {type(each).__name__: each for each in callbacks if is_a(each, *kinds)}
