"""Makes one pass of the caller's model over some data, for `evaluate` and `predict`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from raydist.driver import evaluation
from raydist.driver.evaluation import EvaluationOptions, PassProgress
from raydist.driver.inputs.loaders import Loader
from raydist.driver.recovery import with_recovery
from raydist.driver.runner import CompletedRun
from raydist.driver.state import restore
from raydist.fitting import data, earlier_calls
from raydist.fitting.resident import Resident
from raydist.hooks.base import EvaluationHook
from raydist.hooks.callbacks import BatchEvents
from raydist.input import Input
from raydist.messages import TEST

if TYPE_CHECKING:
    from raydist.engine.shipping.sender import GraphSender

Logs = dict[str, Any]


class OnePass(EvaluationHook):
    """Runs an evaluation or a prediction, with the events that Keras would send its callbacks.

    After each run it copies what the steps have written, such as the metrics, to the caller's
    model. So that model is always up to date, and new workers can go on from it after a failure.

    Args:
        batch_logs: Returns the logs of `on_..._batch_end`, given the scores so far.
        on_run: Is given each run once.
    """

    def __init__(
        self,
        resident: Resident,
        input: Input,
        batch_logs: Callable[[Mapping[str, Any]], Logs],
        on_run: Callable[[CompletedRun], None] = lambda run: None,
    ) -> None:
        self._resident = resident
        self._executor = resident.executor
        self._model = resident.live.model
        self._kind = resident.live.use
        self._input = input
        self._batch_logs = batch_logs
        self._on_run = on_run
        self._progress = PassProgress()
        self._sender: GraphSender | None = None
        self._unsent: dict[str, Any] = {}
        self._last_event: tuple[object, ...] = ()

    def run(
        self,
        callbacks: Any,
        verbose: str | int,
        steps: int | None,
        last_logs: Callable[[Mapping[str, Any]], Logs],
    ) -> Logs:
        """Takes up to `steps` steps, and returns `last_logs(scores)`, which callbacks get too."""
        executor = self._executor
        record = earlier_calls.with_columns(restore.first_record(), self._model, self._input)
        options = EvaluationOptions(
            steps,
            hooks=[self],
            restores=False,
            on_open=lambda loader: self._begin(loader, callbacks, verbose, steps),
            kind=self._kind,
            on_built=self._on_built,
            on_run=self._take_writes,
            progress=self._progress,
        )
        with executor.in_use(), contextlib.closing(self._resident.live):
            with_recovery(
                executor,
                lambda: evaluation.evaluate(executor, self._input, record, None, options),
                lambda _: self._progress.steps,
            )
        self._last_logs = last_logs(self._progress.scores)
        self._events.end(self._progress.scores)
        return self._last_logs

    def _begin(self, loader: Loader, callbacks: Any, verbose: str | int, most: int | None) -> None:
        """Builds the model and begins the callbacks, when the input is first opened."""
        from raydist.engine import live
        from raydist.engine.callbacks import protocol

        if self._sender:
            return
        model = self._model
        element = live.first_batch(model, loader.iterator.example.get())
        iterator = loader.iterator
        counts = [x for x in (iterator.steps_left(iterator.start, 1), most) if x is not None]
        params = {"verbose": verbose, "epochs": 1, "steps": min(counts, default=None)}
        self._callbacks = protocol.callback_list(callbacks, model, params, add_history=False)
        self._bars = [each for each in self._callbacks if protocol.is_a(each, "ProgbarLogger")]
        if self._kind == TEST:
            self._on_batch = protocol.acting_on_batches(self._callbacks, training=False)
        else:
            self._on_batch = protocol.acting_on_predictions(self._callbacks)
        self.every_steps = model.steps_per_execution if self._on_batch else None
        self._stop_flag = "stop_evaluating" if self._kind == TEST else "stop_predicting"
        vars(model).update({self._stop_flag: False})
        # As in Keras, the step is traced after the first event, and sees what that has set.
        self._events = BatchEvents(self._send, self.every_steps, False, self._has_overrun)
        self._resident.live.build(element)
        self._sender = self._resident.send()

    def _has_overrun(self) -> bool:
        iterator = data.keras_iterator(self._input)
        return bool(iterator and iterator.overran)

    def _on_built(self) -> None:
        self._executor.load_tables()
        self._executor.mark_in_step()

    def before_run(self, done: int) -> None:
        self._events.before_run(done)
        if self._unsent:
            self._executor.load_state_dict(self._unsent)
            self._unsent = {}

    def _take_writes(self, run: CompletedRun) -> None:
        sender = self._sender
        assert sender
        keys = sender.written[self._kind].union(sender.reset_keys)
        if keys and self._executor.request:
            values = self._executor.state_dict(sorted(keys))
            sender.variables.load_state_dict(values)
            sender.newer_values |= values
        self._on_run(run)

    def after_run(self, done: int, scores: Mapping[str, Any]) -> bool:
        for bar in self._bars:
            if bar not in self._on_batch:
                logs = self._batch_logs(scores) if self._kind == TEST else {}
                getattr(bar, f"on_{self._kind}_batch_end")(done - 1, logs)
        return self._events.after_run(done, scores) or getattr(self._model, self._stop_flag)

    def _send(self, event: str, *args: int, scores: Mapping[str, Any]) -> bool:
        """Sends the callbacks an event that is named for an evaluation. Returns whether to stop."""
        # A failure makes the pass begin a batch again.
        if self._last_event != (event, args):
            self._last_event = event, args
            logs: Logs = {}
            if event == "on_test_batch_end":
                logs = self._batch_logs(scores)
            elif event == "on_test_end":
                logs = self._last_logs
            with self._noting_writes():
                for callback in self._on_batch if args else self._callbacks:
                    getattr(callback, event.replace(TEST, self._kind))(*args, logs)
        return bool(getattr(self._model, self._stop_flag))

    @contextlib.contextmanager
    def _noting_writes(self) -> Iterator[None]:
        """Notes the variables that the block changes, so that the workers get them."""
        from raydist.engine.watched import WatchedVariables

        if not (self._sender and self._executor.request and self._on_batch):
            yield
            return
        variables = WatchedVariables(self._sender.variables.by_key, lambda keys: {})
        variables.watch()
        with contextlib.closing(variables):
            yield
        changes = variables.take_changes()
        self._unsent |= changes
        self._sender.newer_values |= changes


@contextlib.contextmanager
def opened(resident: Resident, x: Any, steps: int | None, **arguments: Any) -> Iterator[Input]:
    """Yields Keras's arguments as an `Input`, and afterwards keeps the workers for the next call."""
    with contextlib.ExitStack() as stack:
        stack.callback(resident.keep)
        steps = None if isinstance(x, Input) else steps
        input = data.as_input(x, lambda _: 0, steps_per_epoch=steps, shuffle=False, **arguments)
        if iterator := data.keras_iterator(input):
            stack.callback(iterator.close)
        yield input
