"""Runs ordinary Keras callbacks as a hook, for a `Trainer` and for `fit` alike."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeVar, cast

from raydist.checkpoint import hook_state
from raydist.checkpoint.hook_state import stored_as
from raydist.errors import WorkerLostError
from raydist.hooks.background import FAILING
from raydist.hooks.base import Context, EvaluationHook, Hook
from raydist.util import checks
from raydist.util.log import logger

T = TypeVar("T")
Logs = dict[str, Any]

# The name under which checkpoints hold the state of the callbacks that were passed to `fit`.
FIT_STATE_NAME = "FitCallbacks"


class EpochCutShort(Exception):
    """Tells the loop to end only the epoch, since a callback has withdrawn its stop of the job."""


@dataclasses.dataclass
class Position:
    """Records which events the callbacks have had, and what they have asked for.

    Attributes:
        epoch: The job's epoch that was last begun, counted from 0.
        batch: The batches done in that epoch.
        first_epoch: What Keras would call the job's first epoch, as `initial_epoch` sets it.
        stop_training: The value of `model.stop_training`.
        has_stopped: Whether that flag has taken effect.
        has_ended: Whether `on_train_end` was sent.
        announced_step: The step for which `on_train_batch_begin` was last sent.
        stored_callbacks: Each callback's class name and changed attributes, from the checkpoint.
    """

    epoch: int = -1
    batch: int = 0
    first_epoch: int = stored_as("first", 0)
    stop_training: bool = stored_as("flag", False)
    has_stopped: bool = stored_as("stopped", False)
    has_ended: bool = stored_as("ended", False)
    announced_step: int = stored_as("announced", -1)
    stored_callbacks: list[Any] = stored_as("own", [])


class FitEvents(Protocol):
    """Describes what a call of `fit` has to do between its callbacks' events.

    A `Trainer` needs none of it. `fitting.call.FitCall` implements it, and documents each member.
    """

    is_stored: bool
    has_workers: bool

    def begin(self, context: Context) -> None: ...
    def get_state(self) -> dict[str, Any]: ...
    def set_state(self, state: Mapping[str, Any]) -> None: ...
    def restore_attributes(self) -> None: ...
    def begin_data(self, context: Context) -> None: ...
    def end_data(self, context: Context) -> None: ...
    def has_overrun(self, *, training: bool) -> bool: ...
    def before_batch(self, context: Context, key: Hashable, *, training: bool) -> None: ...
    def after_event(self, context: Context, key: Hashable) -> None: ...
    def after_train_end(self) -> None: ...


class KerasCallbacks(Hook):
    """Runs Keras callbacks on the driver, with the calls, order and logs of Keras's `fit`.

    A callback gets each event once, even if a failure makes the job repeat steps. Only a call that
    the failure cuts short is made again. A callback's changes to the model take effect at the same
    step as in Keras. Each checkpoint holds the callbacks' attributes that training has changed.
    """

    def __init__(self, callbacks: Iterable[Any]) -> None:
        keras = sys.modules.get("keras")
        base = keras.callbacks.Callback if keras else type(None)
        self.callbacks: list[Any] = checks.list_of_instances(
            "callbacks", callbacks, base, "keras.callbacks.Callback"
        )
        # These modules import Keras. A program that has callbacks has imported it already.
        from raydist.engine.callbacks import protocol, state

        self._keras = protocol
        self._states = state.CallbackStates(self.callbacks)
        self._bars = [each for each in self.callbacks if protocol.is_a(each, "ProgbarLogger")]
        self._on_train_batch = protocol.acting_on_batches(self.callbacks, training=True)
        self._on_test_batch = protocol.acting_on_batches(self.callbacks, training=False)
        self.shows_progress = bool(self._bars)
        self._fit: FitEvents | None = None
        self._has_started = False
        self._has_warned = False
        self.go_to(Position())

    # `fit` calls these. It starts its callbacks before there are workers, as Keras does before it
    # traces a step, so that the step sees what they set.

    def attach(self, fit: FitEvents) -> None:
        """Ties these callbacks to a call of `fit`, which has given them their model already."""
        self._fit = fit
        self.shows_progress = True

    @property
    def state_name(self) -> str:
        """Returns the name under which checkpoints hold this hook's state."""
        return FIT_STATE_NAME if self._fit else type(self).__name__

    def go_to(self, position: Position) -> None:
        """Sets the position from which the next events follow."""
        self.position = position
        # The step up to which `position.batch` counts. It is `None` until a run begins.
        self._run_start: int | None = None
        # The step that was last evaluated, and which of that step's inputs it was.
        self._evaluated = (-1, 0)

    def start(self, model: Any, step: int, epochs: int | None) -> None:
        """Sends `on_train_begin`, and then restores the attributes of a resumed job's callbacks."""
        position = self.position
        self.go_to(position)
        self._model = model
        self._epochs = epochs
        self._stride = model.steps_per_execution
        self._shown_step = step
        model.stop_training = False
        position.has_ended = False
        for callback in self.callbacks:
            if step and self._keras.is_a(callback, "CSVLogger"):
                callback.append = True
        logs: Logs = {}
        self._states.begin(
            model,
            lambda callback: self._call(callback, "on_train_begin", logs),
            is_stored=not self._fit or self._fit.is_stored,
            has_first_rate=bool(self._fit),
        )
        position.stop_training |= bool(model.stop_training)
        if not step:
            position.first_epoch = self._keras.backed_up_epochs(model) or position.first_epoch
        self._states.resume(model, position.stored_callbacks)
        self._has_started = True

    def resume_epoch(self, epoch: int) -> None:
        """Sends `on_epoch_begin` again if a resumed job is in the middle of that epoch.

        That lets callbacks recreate what no checkpoint holds, such as a timer.
        """
        position = self.position
        if position.epoch == epoch and not position.has_stopped:
            logs: Logs = {}
            for callback in self.callbacks:
                self._call(callback, "on_epoch_begin", position.first_epoch + epoch, logs)
            self._states.restore(self._model, position.stored_callbacks)

    def begin_first_batch(self) -> None:
        """Sends the events that come before a new job's first batch."""
        self.before_run(cast(Context, _BeforeWorkers(self._model)))

    def end_without_training(self) -> None:
        """Sends `on_train_end` for a call that has no epoch to train."""
        self._send(cast(Context, _BeforeWorkers(self._model)), self.callbacks, "on_train_end")

    def recall(self, model: Any) -> None:
        """Restores the callbacks of a call that an earlier execution of the script finished."""
        self._states.recall(model, self.position.stored_callbacks)
        model.stop_training = self.position.has_stopped

    def evaluate_with(
        self, context: Context, evaluate: Callable[[list[Any]], Mapping[str, Any]]
    ) -> Mapping[str, Any]:
        """Returns the scores of a model's own `evaluate`, which sends the test events itself."""
        self._end_run(context)

        def run(model: Any) -> tuple[Mapping[str, Any], bool]:
            model.stop_training = self.position.stop_training
            return evaluate(self.callbacks), bool(model.stop_training)

        scores, self.position.stop_training = context.once((id(self), "evaluate"), run)
        return scores

    # The loop calls these.

    def before_job(self, context: Context) -> None:
        if not self._fit:
            self.go_to(Position())
            self._has_started = False

    def begin(self, context: Context) -> None:
        # A resumed job's variables already include the changes that `on_train_begin` made.
        is_resumed = self.position.epoch >= 0 and not self.position.has_ended
        had_started = self._has_started
        with context.model(read_only=is_resumed) as model:
            if not had_started:
                self._set_up(model, context)
                self.start(model, context.step, context.total_epochs)
        if not had_started:
            with context.model(read_only=True):
                self.resume_epoch(context.epoch)
        if self._fit:
            self._fit.begin(context)

    def before_run(self, context: Context) -> None:
        if self._fit:
            # Using the model fetches the variables that the data has been seen to read.
            context.once((id(self), "refresh"), lambda model: None)
        first = self.position.first_epoch
        if first and self._epochs and first + context.epoch >= self._epochs:
            context.stop()
        else:
            self._begin_run(context)
        if self._fit:
            self._fit.before_batch(context, None, training=True)

    def next_due_step(self, step: int) -> int | None:
        # Keras looks at `stop_training` only after a batch.
        if self._run_start is None or not (self._on_train_batch or self.position.stop_training):
            return None
        batch = self.position.batch + step - self._run_start
        return int(step + self._stride - batch % self._stride)

    def before_evaluation(self, context: Context) -> EvaluationHook:
        self._end_run(context)
        step, index = self._evaluated
        index = index + 1 if step == context.step else 0
        self._evaluated = context.step, index
        return BatchEvents(
            send=functools.partial(self._send_test, context, index),
            every_steps=self._stride if self._on_test_batch else None,
            uses_averages=not any(self._keras.is_a(x, "SwapEMAWeights") for x in self.callbacks),
            has_overrun=lambda: bool(self._fit and self._fit.has_overrun(training=False)),
        )

    def after_run(self, context: Context) -> None:
        self._end_run(context)
        position = self.position
        if context.ends_epoch:
            self._end_epoch(context)
        if position.stop_training and (context.ends_epoch or position.batch % self._stride == 0):
            position.has_stopped = True
            context.stop()

    def before_last_save(self, context: Context) -> None:
        position = self.position
        if position.has_stopped and position.epoch == context.epoch:
            self._end_epoch(context)
            if not position.stop_training:
                position.has_stopped = False  # Keras too looks at the flag again only now.
                raise EpochCutShort
        if self._fit:
            context.once((id(self), "finalize"), self._keras.finalize)
        self._send(context, self.callbacks, "on_train_end", logs=self._epoch_logs(context))
        position.has_ended = True
        if self._fit:
            self._fit.after_train_end()

    def end(self, context: Context) -> None:
        if not self.position.has_ended:
            for callback in self.callbacks:
                if self._keras.is_a(callback, "CSVLogger"):
                    self._call(callback, "on_train_end")  # This closes its file.

    def has_stopped_job(self) -> bool:
        return self.position.has_stopped

    def get_state(self) -> Any:
        fit_state = self._fit.get_state() if self._fit else {}
        position = self.position
        if self._has_started:
            now = self._states.get(has_ended=position.has_ended)
            position = dataclasses.replace(position, stored_callbacks=now)
        return hook_state.to_dict(position) | fit_state

    def set_state(self, state: Any) -> None:
        """Restores the position, but not the callbacks' attributes.

        After a failure they keep theirs, since no event is repeated. A resumed job's callbacks get
        theirs from `start`.
        """
        if self._fit:
            # The call has taken the checkpoint's position itself, and has gone on from there.
            if self._fit.has_workers:
                self._load(state)
            return
        stored = hook_state.from_dict(Position, state).stored_callbacks
        if [name for name, _ in stored] == [type(each).__name__ for each in self.callbacks]:
            self._load(state)

    def rewind(self, state: Any) -> None:
        """Restores the position and the callbacks' attributes, since events will be repeated."""
        if self._has_started:
            self._load(state)
            self._shown_step = 0
            self._states.reset()
            self._states.restore(self._model, self.position.stored_callbacks)
        if self._fit and self._fit.has_workers:
            self._fit.restore_attributes()

    def _load(self, state: Mapping[str, Any]) -> None:
        self.go_to(hook_state.from_dict(Position, state))
        if self._fit:
            self._fit.set_state(state)

    def _set_up(self, model: Any, context: Context) -> None:
        for callback in self.callbacks:
            epochs = context.total_epochs
            if callback in self._bars:
                epochs = epochs or 1
            verbose = int(self.shows_progress)
            callback.set_model(model)
            callback.set_params(
                {"verbose": verbose, "epochs": epochs, "steps": context.steps_per_epoch}
            )

    def _begin_run(self, context: Context) -> None:
        """Sends the events that begin an epoch and a batch, where the run starts one."""
        position = self.position
        if position.epoch != context.epoch:
            position.epoch = context.epoch
            position.batch = 0
            epoch = position.first_epoch + context.epoch
            self._send(context, self.callbacks, "on_epoch_begin", epoch)
            if self._fit:
                self._fit.begin_data(context)
        elif context.ends_epoch:  # The epoch starts again if its data has changed.
            position.batch = 0
        if position.batch % self._stride == 0 and position.announced_step != context.step:
            self._send(context, self._on_train_batch, "on_train_batch_begin", position.batch)
            position.announced_step = context.step
        self._run_start = context.step

    def _end_run(self, context: Context) -> None:
        """Sends the events that end a batch, once for each run. They come before any validation."""
        position = self.position
        if self._run_start is None or self._run_start == context.step:
            return
        position.batch += context.step - self._run_start
        self._run_start = context.step
        logs = self._batch_logs(context)
        # Keras numbers an epoch's last batch as if its group of `steps_per_execution` were full.
        missing = -position.batch % self._stride
        if not missing or context.ends_epoch:
            batch = position.batch + missing - 1
            self._send(context, self._on_train_batch, "on_train_batch_end", batch, logs=logs)
        if context.step > self._shown_step:
            for bar in self._bars:
                if bar not in self._on_train_batch:
                    bar.on_train_batch_end(position.batch - 1, logs)
            self._shown_step = context.step
        if self._fit and context.ends_epoch and not position.stop_training:
            if self._fit.has_overrun(training=True):
                batch = position.batch + missing
                self._send(context, self._on_train_batch, "on_train_batch_begin", batch)
            self._fit.end_data(context)

    def _end_epoch(self, context: Context) -> None:
        epoch = self.position.first_epoch + self.position.epoch
        self._send(context, self.callbacks, "on_epoch_end", epoch, logs=self._epoch_logs(context))
        # Without a snapshot, a job that is run again after an error would log the epoch twice.
        if not all(self._keras.is_a(each, "History", "ProgbarLogger") for each in self.callbacks):
            context.snapshot()

    def _train_logs(self, context: Context) -> Logs:
        figures = {name: each for name, each in context.logs.items() if not name.startswith("val_")}
        return self._keras.as_logs(self._model, figures, training=True)

    def _batch_logs(self, context: Context) -> Logs:
        logs = self._train_logs(context)
        # What a model's own step returns is logged as it is, and Keras's loss as a mean so far.
        is_own = self._keras.has_own_step(self._model, training=True)
        for name, values in context.step_values[0].items():
            if name in logs and len(values) and (is_own or name != "loss"):
                logs[name] = float(values[-1])
        return logs

    def _epoch_logs(self, context: Context) -> Logs:
        # A `Trainer` need not evaluate at the end of an epoch, so there the last scores count.
        latest = (context.scores or {}) if self._fit else context.logs
        scores = {name[4:]: each for name, each in latest.items() if name.startswith("val_")}
        scored = self._keras.as_logs(self._model, scores, training=False)
        logs = self._train_logs(context) | {f"val_{name}": each for name, each in scored.items()}
        return dict(sorted(logs.items()))

    def _send_test(
        self, context: Context, index: int, event: str, *args: int, scores: Mapping[str, Any]
    ) -> bool:
        """Sends an event of the evaluation of this step's input number `index`, as `_send` does."""
        callbacks = self._on_test_batch if args else self.callbacks
        logs = self._keras.as_logs(self._model, scores, training=False)
        stops = self._send(context, callbacks, event, *args, logs=logs, tag=index)
        last_before_batch = "on_test_batch_begin" if self._on_test_batch else "on_test_begin"
        if self._fit and event == last_before_batch:
            self._fit.before_batch(context, (index, args), training=False)
        return stops

    def _send(
        self,
        context: Context,
        callbacks: list[Any],
        event: str,
        *args: int,
        logs: Logs | None = None,
        tag: Hashable = None,
    ) -> bool:
        """Calls the method `event` of each callback. Returns whether one asked to stop evaluating.

        Each call goes through `context.once`, which sends its writes to the workers, and replays
        them after a failure. `tag` tells apart events of one step that are otherwise alike.
        """
        shared = dict(logs or {})
        stops = False

        def call(callback: Any, model: Any) -> tuple[Logs, bool, bool]:
            vars(model).update(stop_training=self.position.stop_training, stop_evaluating=stops)
            with _undone_if_lost(callback):
                if "batch" in event:
                    self._call(callback, event, *args, logs=shared)
                else:
                    self._call(callback, event, *args, shared)
            return shared, bool(model.stop_training), bool(model.stop_evaluating)

        for index, callback in enumerate(callbacks):
            key = id(self), event, args, tag, index
            outcome = context.once(key, functools.partial(call, callback))
            shared, self.position.stop_training, stops = outcome
        if self._fit and callbacks:
            self._fit.after_event(context, (event, args, tag))
        return stops

    def _call(self, callback: Any, event: str, *args: Any, **kwargs: Any) -> None:
        try:
            getattr(callback, event)(*args, **kwargs)
        except OSError as error:
            # Only a failed write of a `CSVLogger` is forgiven. If its file can't even be opened,
            # the path is wrong, and raising that early loses no work.
            if not self._keras.is_a(callback, "CSVLogger") or event == "on_train_begin":
                raise
            if not self._has_warned:
                logger.warning(FAILING, "CSVLogger", f"{type(error).__name__}: {error}")
            self._has_warned = True


@dataclasses.dataclass(frozen=True)
class _BeforeWorkers:
    """Serves as the context of the events that `fit` sends before its job has workers."""

    model: Any
    step = 0
    epoch = 0
    ends_epoch = False

    def once(self, key: Hashable, fn: Callable[[Any], T]) -> T:
        return fn(self.model)


@contextlib.contextmanager
def _undone_if_lost(callback: Any) -> Iterator[None]:
    """Undoes a call's changes to the callback if a worker is lost, since that call is repeated."""
    before = dict(vars(callback))
    lists = [(each, len(each)) for each in before.values() if isinstance(each, list)]
    try:
        yield
    except WorkerLostError:
        vars(callback).update(before)
        for each, length in lists:
            del each[length:]
        raise


class BatchEvents(EvaluationHook):
    """Sends the callbacks the events of one evaluation, and with `every_steps` of its batches."""

    def __init__(
        self,
        send: Callable[..., bool],
        every_steps: int | None,
        uses_averages: bool,
        has_overrun: Callable[[], bool],
    ) -> None:
        self._send = send
        self._has_overrun = has_overrun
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
        return self._send("on_test_batch_end", done - 1, scores=scores) or self._stops

    def end(self, scores: Mapping[str, Any]) -> None:
        if self.every_steps:
            missing = -self._done % self.every_steps
            if missing:
                self._send("on_test_batch_end", self._done + missing - 1, scores=scores)
            if self._has_overrun():
                self._send("on_test_batch_begin", self._done + missing, scores={})
        self._send("on_test_end", scores=scores)
