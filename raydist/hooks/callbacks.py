"""Runs ordinary Keras callbacks."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from raydist import checks
from raydist.errors import ConfigError
from raydist.hooks.background import FAILING
from raydist.hooks.base import Context, Hook
from raydist.log import logger

_BATCH_EVENTS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
# These drive `fit` itself, or its evaluation batches.
_REPLACED = {
    "BackupAndRestore": "raydist resumes from its own checkpoints",
    "ProgbarLogger": "raydist shows progress itself",
    "SwapEMAWeights": "raydist evaluates and exports the averages itself",
    "TensorBoard": "use raydist.hooks.TensorBoard",
}


class KerasCallbacks(Hook):
    """Runs Keras callbacks on the driver, with job-wide logs and a copy of the model that is kept in step.

    Changes to its weights, its learning rate and `stop_training` reach the job. As with Keras's
    `steps_per_execution`, batch events come once a run. Their counters are in each checkpoint.
    """

    _has_warned = False

    def __init__(self, callbacks: Iterable[Any]) -> None:
        keras = sys.modules.get("keras")
        self._base: Any = keras.callbacks.Callback if keras else type(None)
        self._callbacks: list[Any] = checks.each_a(
            "callbacks", callbacks, self._base, "keras.callbacks.Callback"
        )
        for callback in self._callbacks:
            if why := _REPLACED.get(type(callback).__name__):
                raise ConfigError(f"Leave out the {type(callback).__name__} callback: {why}.")
        self._by_batch = [each for each in self._callbacks if self._wants_batches(each)]
        self._forget()

    def _forget(self) -> None:
        self._fresh: list[dict[str, Any]] | None = None
        self._state: dict[str, Any] = {"epoch": -1, "batch": 0, "stopped": False, "own": []}

    def before_job(self, context: Context) -> None:
        self._forget()

    def begin(self, context: Context) -> None:
        with context.model() as self._model:
            self._model.stop_training = False
            for callback in self._callbacks:
                callback.set_model(self._model)
                callback.set_params({"epochs": context.total_epochs, "steps": None, "verbose": 0})
                if context.step and type(callback).__name__ == "CSVLogger":
                    callback.append = True
        self._send(context, self._callbacks, "on_train_begin", {})
        self._fresh = [_counters(callback) for callback in self._callbacks]
        self._put_back()
        self._has_ended = False

    def before_run(self, context: Context) -> None:
        state = self._state
        if state["epoch"] != context.epoch:
            state.update(epoch=context.epoch, batch=0)
            self._send(context, self._callbacks, "on_epoch_begin", context.epoch, {})
        self._send(context, self._by_batch, "on_train_batch_begin", state["batch"], {})
        self._step = context.step

    def after_run(self, context: Context) -> None:
        state = self._state
        state["batch"] += context.step - self._step
        logs = {name: each for name, each in context.logs.items() if not name.startswith("val_")}
        self._send(context, self._by_batch, "on_train_batch_end", state["batch"] - 1, logs)
        if context.scores is not None:
            scores = {
                name[4:]: each for name, each in context.logs.items() if name.startswith("val_")
            }
            for callback in self._callbacks:
                callback.on_test_begin({})
                callback.on_test_end(scores)
            self._note_stop(context)
        if context.ends_epoch:
            self._send(context, self._callbacks, "on_epoch_end", state["epoch"], dict(context.logs))
            # So that a failure doesn't have the epoch logged twice.
            context.snapshot()

    def before_last_save(self, context: Context) -> None:
        self._model.stop_training = self._state["stopped"]
        self._send(context, self._callbacks, "on_train_end", dict(context.logs))
        self._has_ended = True

    def end(self, context: Context) -> None:
        if not self._has_ended:
            for callback in self._callbacks:
                if type(callback).__name__ == "CSVLogger":
                    self._call(callback, "on_train_end")
        self._state["own"], self._fresh = self.get_state()["own"], None

    def get_state(self) -> Any:
        if self._fresh is None:
            return self._state
        own = [
            [
                type(callback).__name__,
                {
                    name: each
                    for name, each in _counters(callback).items()
                    if isinstance(each, list) or name not in fresh or each != fresh[name]
                },
            ]
            for callback, fresh in zip(self._callbacks, self._fresh, strict=True)
        ]
        return {**self._state, "own": own}

    def set_state(self, state: Any) -> None:
        if [kind for kind, _ in state["own"]] == [type(each).__name__ for each in self._callbacks]:
            self._state = dict(state)
            self._put_back()

    def has_stopped_job(self) -> bool:
        return bool(self._state["stopped"])

    def _put_back(self) -> None:
        if self._fresh is not None:
            for callback, fresh, (_, own) in zip(
                self._callbacks, self._fresh, self._state["own"], strict=False
            ):
                vars(callback).update(counters := fresh | own)
                # Keras gives min_delta its sign when it picks a monitor_op, and will pick again.
                if counters.get("monitor_op", True) is None and "min_delta" in counters:
                    callback.min_delta = abs(callback.min_delta)

    def _send(self, context: Context, callbacks: list[Any], event: str, *args: Any) -> None:
        if callbacks:
            with context.model():
                for callback in callbacks:
                    self._call(callback, event, *args)
            self._note_stop(context)

    def _note_stop(self, context: Context) -> None:
        """The flag is cleared, since all hooks share the model."""
        if self._model.stop_training:
            self._model.stop_training, self._state["stopped"] = False, True
            context.stop()

    def _call(self, callback: Any, event: str, *args: Any) -> None:
        try:
            getattr(callback, event)(*args)
        except OSError as error:
            # A log that can't be opened is a wrong path, and no work is lost by saying so.
            if type(callback).__name__ != "CSVLogger" or event == "on_train_begin":
                raise
            if not self._has_warned:
                logger.warning(FAILING, "CSVLogger", f"{type(error).__name__}: {error}")
            self._has_warned = True

    def _wants_batches(self, callback: Any) -> bool:
        """Each event costs a snapshot."""
        own = any(
            getattr(getattr(callback, name), "__func__", None) is not getattr(self._base, name)
            for name in _BATCH_EVENTS
        )
        return own and getattr(callback, "save_freq", None) != "epoch"


def _counters(callback: Any) -> dict[str, Any]:
    """The attributes that are numbers, or lists of arrays such as `best_weights`."""

    def is_plain(value: Any) -> bool:
        is_weights = (
            isinstance(value, list)
            and bool(value)
            and all(isinstance(each, np.ndarray) for each in value)
        )
        return is_weights or isinstance(value, int | float | np.number | None)

    # A CSVLogger's writer goes with its open file, and starts as `None`.
    return (
        {}
        if type(callback).__name__ == "CSVLogger"
        else {name: each for name, each in vars(callback).items() if is_plain(each)}
    )
