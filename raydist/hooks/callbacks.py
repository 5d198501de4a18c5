"""Runs ordinary Keras callbacks."""

import contextlib
import functools
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from raydist.errors import CheckpointError, WorkerLostError
from raydist.hooks.background import FAILING
from raydist.hooks.base import Context, EpochCutShort, EvaluationHook, Hook
from raydist.util import checks
from raydist.util.log import logger

Logs = dict[str, Any]

_FIRST_STATE = {
    # The epoch that was last begun, its batches done, and what Keras would call the first epoch.
    "epoch": -1,
    "batch": 0,
    "first": 0,
    # `model.stop_training`, whether that has taken effect, and whether `on_train_end` was sent.
    "flag": False,
    "stopped": False,
    "ended": False,
    # The step at which `on_train_batch_begin` was last sent, and each callback's attributes.
    "announced": -1,
    "own": [],
}


class KerasCallbacks(Hook):
    """Runs Keras callbacks on the driver, with the calls, order and logs of Keras's `fit`.

    Each call comes once, whatever fails, and what it writes takes effect at the same step as there.
    The attributes that training has changed are in each checkpoint.
    """

    _has_warned = _has_started = False
    # Whether the job has a `model_dir` that outlasts it.
    _is_stored = True
    # Whether a resumed job's `on_train_begin` sees the learning rate that the first one saw.
    _begins_with_scripts_rate = False
    # The step that was last evaluated, and how many inputs were before the last one.
    _scored = (-1, 0)

    def __init__(self, callbacks: Iterable[Any]) -> None:
        keras = sys.modules.get("keras")
        base = keras.callbacks.Callback if keras else type(None)
        self._callbacks: list[Any] = checks.each_a(
            "callbacks", callbacks, base, "keras.callbacks.Callback"
        )
        from raydist.engine.callbacks import protocol as known
        from raydist.engine.callbacks import state

        self._keras = known
        self._storing = state
        self._lost: set[str] = set()
        self._bars = [each for each in self._callbacks if known.is_a(each, "ProgbarLogger")]
        self._by_batch, self._by_test_batch = (
            [each for each in self._callbacks if known.acts_on_batches(each, training=training)]
            for training in (True, False)
        )
        self.shows_progress = bool(self._bars)
        self._state: dict[str, Any] = dict(_FIRST_STATE)

    def before_job(self, context: Context) -> None:
        self._state = dict(_FIRST_STATE)
        self._has_started = False

    def begin(self, context: Context) -> None:
        # A job that goes on has had what `on_train_begin` writes.
        goes_on = self._state["epoch"] >= 0 and not self._state["ended"]
        with context.model(read_only=goes_on) as model:
            if not (has_started := self._has_started):
                params = {"epochs": context.total_epochs, "steps": context.steps_per_epoch}
                for callback in self._callbacks:
                    callback.set_model(model)
                    is_bar = callback in self._bars
                    epochs = {"epochs": context.total_epochs or 1} if is_bar else {}
                    callback.set_params({"verbose": int(self.shows_progress), **params, **epochs})
                self._start(model, context.step, context.total_epochs)
        if not has_started:
            with context.model(read_only=True):
                self._resume_epoch(context.epoch)

    def before_run(self, context: Context) -> None:
        state = self._state
        if state["first"] and self._epochs and state["first"] + context.epoch >= self._epochs:
            context.stop()
            return
        if state["epoch"] != context.epoch:
            state.update(epoch=context.epoch, batch=0)
            self._send(context, self._callbacks, "on_epoch_begin", state["first"] + context.epoch)
            self._begin_data(context)
        elif context.ends_epoch:  # The epoch starts again if its data has changed.
            state["batch"] = 0
        if state["batch"] % self._stride == 0 and state["announced"] != context.step:
            self._send(context, self._by_batch, "on_train_batch_begin", state["batch"])
            state["announced"] = context.step
        self._step = context.step

    def next_due_step(self, step: int) -> int | None:
        # Keras looks at `stop_training` only after a batch.
        if not (self._by_batch or self._state["flag"]):
            return None
        return int(step + self._stride - (self._state["batch"] + step - self._step) % self._stride)

    def before_evaluation(self, context: Context) -> EvaluationHook:
        self._end_run(context)
        # So that several inputs at one step are told apart.
        self._scored = context.step, self._scored[1] + 1 if self._scored[0] == context.step else 0
        swaps = any(self._keras.is_a(each, "SwapEMAWeights") for each in self._callbacks)
        send = functools.partial(self._send_test, context, self._scored[1])
        stride = self._stride if self._by_test_batch else None
        return _TestEvents(send, stride, not swaps, self._has_validation_overrun)

    def after_run(self, context: Context) -> None:
        self._end_run(context)
        state = self._state
        if context.ends_epoch:
            self._end_epoch(context)
        if state["flag"] and (context.ends_epoch or state["batch"] % self._stride == 0):
            state["stopped"] = True
            context.stop()

    def before_last_save(self, context: Context) -> None:
        if self._state["stopped"] and self._state["epoch"] == context.epoch:
            self._end_epoch(context)
            if not self._state["flag"]:
                self._state["stopped"] = False  # Keras too looks at the flag again only now.
                raise EpochCutShort
        self._finalize(context)
        self._send(context, self._callbacks, "on_train_end", logs=self._epoch_logs(context))
        self._state["ended"] = True

    def end(self, context: Context) -> None:
        if not self._state["ended"]:
            for callback in self._callbacks:
                if self._keras.is_a(callback, "CSVLogger"):
                    self._call(callback, "on_train_end")

    def get_state(self) -> Any:
        if not self._has_started:
            return self._state
        own: list[Any] = [
            [type(callback).__name__, state.get(has_ended=self._state["ended"])]
            for callback, state in self._states
        ]
        lost = {f"{kind}.{name}" for kind, stored in own for name in self._storing.lost_in(stored)}
        if new := sorted(lost - self._lost):
            logger.warning(
                "checkpoints can't hold %s, so the job can't be resumed. %s", *_told(new)
            )
        self._lost |= lost
        return {**self._state, "own": own}

    def set_state(self, state: Any) -> None:
        """After a failure the callbacks keep their attributes, since no call comes again."""
        if [kind for kind, _ in state["own"]] == [type(each).__name__ for each in self._callbacks]:
            self._set_position(state)

    def rewind(self, state: Any) -> None:
        """Goes back to an earlier state with the callbacks' attributes too, since the calls come again."""
        if self._has_started:
            self._set_position(state)
            self._shown = 0
            for _, stored in self._states:
                stored.reset()
            self._put_back(self._model)

    def has_stopped_job(self) -> bool:
        return bool(self._state["stopped"])

    def _set_position(self, state: Mapping[str, Any]) -> None:
        self._state = {**_FIRST_STATE, **state}
        self._scored = (-1, 0)
        self._step = -1

    def _start(self, model: Any, step: int, epochs: int | None) -> None:
        self._model = model
        self._epochs = epochs
        self._stride = model.steps_per_execution
        self._step = -1
        self._shown = step
        self._scored = (-1, 0)
        model.stop_training = False
        self._state["ended"] = False
        for callback in self._callbacks:
            if step and self._keras.is_a(callback, "CSVLogger"):
                callback.append = True
        logs: Logs = {}
        self._states = []
        for callback in self._callbacks:
            begin = functools.partial(self._call, callback, "on_train_begin", logs)
            if self._is_stored:
                state = self._storing.CallbackState(callback, model)
                state.begin(begin, has_first_rate=self._begins_with_scripts_rate)
                self._states.append((callback, state))
            else:
                begin()
        self._state["flag"] |= bool(model.stop_training)
        if not step:
            self._state["first"] = self._keras.backed_up_epochs(model) or self._state["first"]
        if lost := [f"{type(each).__name__}.{name}" for each, name in self._put_back(model)]:
            raise CheckpointError(
                "The job can't be resumed, since its checkpoint doesn't hold {}. {} Or use a new "
                "model_dir.".format(*_told(lost))
            )
        self._has_started = True

    def _resume_epoch(self, epoch: int) -> None:
        """In the middle of one, callbacks make again what no checkpoint holds, such as a timer."""
        if self._state["epoch"] == epoch and not self._state["stopped"]:
            logs: Logs = {}
            for callback in self._callbacks:
                self._call(callback, "on_epoch_begin", self._state["first"] + epoch, logs)
            self._put_back(self._model)

    def _put_back(self, model: Any, *, is_finished: bool = False) -> list[tuple[Any, str]]:
        """Restores the callbacks' attributes, and returns each one for which that failed."""
        stored = list(self._state["own"])
        failed = []
        for callback in self._callbacks:
            if found := next((each for each in stored if each[0] == type(callback).__name__), None):
                stored = [each for each in stored if each is not found]
                names = self._storing.restore(callback, model, found[1], is_finished=is_finished)
                failed += [(callback, name) for name in names]
        return failed

    def _end_run(self, context: Context) -> None:
        """What comes before a validation."""
        state = self._state
        if self._step in (-1, context.step):
            return
        state["batch"] += context.step - self._step
        self._step, logs = context.step, self._train_logs(context)
        # What a model's own step returns is logged as it is, and Keras's loss as a mean so far.
        is_own = self._keras.has_own_step(self._model, training=True)
        for name, values in context.step_values[0].items():
            if name in logs and len(values) and (is_own or name != "loss"):
                logs[name] = float(values[-1])
        rest = -state["batch"] % self._stride
        if not rest or context.ends_epoch:
            self._send(
                context, self._by_batch, "on_train_batch_end", state["batch"] + rest - 1, logs=logs
            )
        for bar in self._bars if context.step > self._shown else ():
            if bar not in self._by_batch:
                bar.on_train_batch_end(state["batch"] - 1, logs)
        self._shown = max(self._shown, context.step)
        if context.ends_epoch and not state["flag"]:
            self._end_data(context)

    def _end_epoch(self, context: Context) -> None:
        epoch = self._state["first"] + self._state["epoch"]
        self._send(context, self._callbacks, "on_epoch_end", epoch, logs=self._epoch_logs(context))
        # So that a job that is started again after an error doesn't log the epoch twice.
        if not all(self._keras.is_a(each, "History", "ProgbarLogger") for each in self._callbacks):
            context.snapshot()

    def _train_logs(self, context: Context) -> Logs:
        figures = {name: each for name, each in context.logs.items() if not name.startswith("val_")}
        return self._keras.as_logs(self._model, figures, training=True)

    def _epoch_logs(self, context: Context) -> Logs:
        scores = {name[4:]: each for name, each in self._scores(context).items()}
        logs = self._keras.as_logs(self._model, scores, training=False)
        logs = self._train_logs(context) | {f"val_{name}": each for name, each in logs.items()}
        return dict(sorted(logs.items()))

    def _send_test(
        self, context: Context, tag: int, event: str, *args: int, scores: Mapping[str, Any]
    ) -> bool:
        callbacks = self._by_test_batch if args else self._callbacks
        logs = self._keras.as_logs(self._model, scores, training=False)
        return self._send(context, callbacks, event, *args, logs=logs, tag=tag)

    def _send(
        self,
        context: Context,
        callbacks: list[Any],
        event: str,
        *args: int,
        logs: Logs | None = None,
        tag: Hashable = None,
    ) -> bool:
        """Returns whether a callback has asked to stop evaluating."""
        shared = dict(logs or {})
        stops = False

        def call(callback: Any, model: Any) -> tuple[Logs, bool, bool]:
            vars(model).update(stop_training=self._state["flag"], stop_evaluating=stops)
            with _undone_if_lost(callback):
                if "batch" in event:
                    self._call(callback, event, *args, logs=shared)
                else:
                    self._call(callback, event, *args, shared)
            return shared, bool(model.stop_training), bool(model.stop_evaluating)

        for index, callback in enumerate(callbacks):
            key = id(self), event, args, tag, index
            shared, self._state["flag"], stops = context.once(
                key, functools.partial(call, callback)
            )
        return stops

    def _call(self, callback: Any, event: str, *args: Any, **kwargs: Any) -> None:
        try:
            getattr(callback, event)(*args, **kwargs)
        except OSError as error:
            # A log that can't be opened is a wrong path, and no work is lost by saying so.
            if not self._keras.is_a(callback, "CSVLogger") or event == "on_train_begin":
                raise
            if not self._has_warned:
                logger.warning(FAILING, "CSVLogger", f"{type(error).__name__}: {error}")
            self._has_warned = True

    # `fit` fills these in.

    def _begin_data(self, context: Context) -> None:
        pass

    def _end_data(self, context: Context) -> None:
        pass

    def _finalize(self, context: Context) -> None:
        pass

    def _scores(self, context: Context) -> Mapping[str, Any]:
        """The last ones, since evaluations need not come at the ends of epochs."""
        return {name: each for name, each in context.logs.items() if name.startswith("val_")}

    def _has_validation_overrun(self) -> bool:
        return False


def _told(attributes: list[str]) -> tuple[str, str]:
    """Returns attributes that checkpoints can't hold as a phrase, and the fix."""
    fix = "Keep such state as plain data, or give the callback get_state() and set_state(state)."
    return ", ".join(attributes), fix


@contextlib.contextmanager
def _undone_if_lost(callback: Any) -> Iterator[None]:
    """A worker may be lost as a callback reads a variable, and then that one call comes again."""
    before = dict(vars(callback))
    lists = [(each, len(each)) for each in before.values() if isinstance(each, list)]
    try:
        yield
    except WorkerLostError:
        vars(callback).update(before)
        for each, length in lists:
            del each[length:]
        raise


class _TestEvents(EvaluationHook):
    """The callbacks' events of one evaluation. With `every_steps` there are some for its batches."""

    def __init__(
        self, send: Any, every_steps: int | None, uses_averages: bool, overran: Any
    ) -> None:
        self._send = send
        self._overran = overran
        self._done = 0
        self.every_steps = every_steps
        self.uses_averages = uses_averages
        send("on_test_begin", scores={})

    def before_run(self, done: int) -> None:
        if self.every_steps and done % self.every_steps == 0:
            self._stops = self._send("on_test_batch_begin", done, scores={})

    def after_run(self, done: int, scores: Mapping[str, Any]) -> bool:
        self._done = done
        if not self.every_steps or done % self.every_steps:
            return False
        return bool(self._send("on_test_batch_end", done - 1, scores=scores) or self._stops)

    def end(self, scores: Mapping[str, Any]) -> None:
        if self.every_steps and (rest := -self._done % self.every_steps):
            self._send("on_test_batch_end", self._done + rest - 1, scores=scores)
        if self.every_steps and self._overran():
            self._send("on_test_batch_begin", self._done + rest, scores={})
        self._send("on_test_end", scores=scores)
