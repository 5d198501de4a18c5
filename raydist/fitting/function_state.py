"""Keeps the variables of `raydist.function`s on the workers, from one call to the next."""

import functools
import time
import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, TypeVar

from raydist.checkpoint.state import Arrays
from raydist.config import Config, Recovery
from raydist.data.replay import RunShards
from raydist.data.tasks import Pickled, Ready
from raydist.driver import idle_workers, launch, returned
from raydist.driver.recovery import with_recovery
from raydist.driver.schedule import SnapshotPacer
from raydist.driver.state import restore
from raydist.fitting.resident import serialize
from raydist.messages import Array, RunRequest, StepKind
from raydist.util.log import logger

if TYPE_CHECKING:
    from ray.train import ScalingConfig

    from raydist.engine.functions import FunctionStep
    from raydist.engine.inputs.blocks import Block
    from raydist.engine.watched import WatchedVariables

T = TypeVar("T")

# A snapshot is taken when the arguments that a failure would need again are this large.
JOURNAL_BYTES = 256 << 20
# Ray sends larger arrays with fewer copies than the standard pickler would make.
_SMALL_BYTES = 1 << 20


class FunctionState:
    """Runs the steps of all functions that have the same `scaling`, which may share variables.

    The caller's variables are fetched when its own code uses them, and what that code writes is
    sent before the next step. A snapshot is the sender's `newer_values`. The journal has the writes
    and the calls since then, which new workers repeat after a failure.
    """

    def __init__(self, scaling: "ScalingConfig", recovery: Recovery) -> None:
        from raydist.engine.functions import FunctionSet

        self.functions = FunctionSet()
        model_fn = functools.partial(self.functions)
        self.executor = launch.build_executor(
            model_fn, None, scaling, Config(), recovery, is_live=True
        )
        assert self.executor.request
        self.accelerator = self.executor.request.accelerator
        self._variables: WatchedVariables | None = None
        self._checked: set[StepKind] = set()
        self._journal: list[Callable[[], object]] = []
        self._journal_bytes = 0
        self._changed: set[str] = set()
        self._pacer = SnapshotPacer()
        self._calls = 0

    def start_workers(self) -> None:
        """Takes or starts workers, so that new ones import TensorFlow while a step is traced."""
        with idle_workers.lock:
            if idle_workers.holder() is not self:
                self.executor.adopt_idle()
                with_recovery(self.executor, self.executor.start, lambda _: self._calls)
                idle_workers.hold(self)

    def call(self, step: "FunctionStep", block: "Block") -> dict[Hashable, Array]:
        """Has the workers take one step, and returns the tensors that it returns."""
        with idle_workers.lock:
            idle_workers.hold(self)
            variables = self._take_over(step, block)
            if changes := variables.take_changes():
                self._write(changes)
            run = functools.partial(self._run, step, block)
            values = self._recovering(run)
            self._journal.append(run)
            self._journal_bytes += block.size
            self._calls += 1
            assert self.executor.sender
            written = self.executor.sender.written[step.kind]
            self._changed |= written
            variables.forget(written)
            if self._pacer.is_due(time.monotonic()) or self._journal_bytes > JOURNAL_BYTES:
                self._snapshot()
            idle_workers.hold(self)
        return values

    def give_back(self) -> None:
        self._fetch_and_release()
        self.executor.leave_idle()

    def _take_over(self, step: "FunctionStep", block: "Block") -> "WatchedVariables":
        """Returns the watched variables. If a step has new ones, the workers' model is made anew."""
        from raydist.engine.watched import WatchedVariables

        if step.kind not in self._checked and not self.functions.has_all_of(step):
            self._fetch_and_release()
        if self._variables is None:
            sender = self.functions.sender(self.accelerator, serialize)
            self.executor.use_sender(sender)
            self._example = Ready(block.example())
            by_key = sender.variables.by_key
            self._variables = WatchedVariables(by_key, self._fetch, idle_workers.lock)
            self._variables.watch()
        self._checked.add(step.kind)
        return self._variables

    def _fetch_and_release(self) -> None:
        """Makes the caller's variables ordinary ones again, with the workers' values."""
        if self._variables:
            self._variables.fetch_all()
            self._variables.close()
            self.functions.release()
            self.executor.use_sender(None)
        self._variables = None
        self._checked.clear()
        self._changed.clear()
        self._clear_journal()

    def _write(self, values: Arrays) -> None:
        write = functools.partial(self.executor.load_state_dict, values)
        self._journal.append(write)
        self._journal_bytes += sum(each.nbytes for each in values.values())
        self._changed |= values.keys()
        self._recovering(write)

    def _run(self, step: "FunctionStep", block: "Block") -> dict[Hashable, Array]:
        executor = self.executor
        key = uuid.uuid4().hex
        handle_of = Pickled.of if block.size < _SMALL_BYTES else Ready
        rows: list[RunShards] = [{key: handle_of(x)} for x in block.split(executor.topology())]
        request = RunRequest(step.kind, 0, 1, 0, False, 0)
        return returned.by_step(executor.run(request, rows).returned, 1)[0]

    def _fetch(self, keys: Sequence[str]) -> Arrays:
        return self._recovering(lambda: self.executor.state_dict(keys))

    def _snapshot(self) -> None:
        executor = self.executor
        started = time.monotonic()
        assert executor.sender
        values = self._recovering(lambda: executor.state_dict(sorted(self._changed)))
        executor.sender.newer_values |= values
        self._changed.clear()
        self._clear_journal()
        self._pacer.observe(started, time.monotonic())
        # This is also the moment to resize an elastic group, or to leave a node that is drained.
        if reason := executor.reason_to_replace():
            logger.info("%s: the workers are replaced", reason)
            executor.replace()

    def _clear_journal(self) -> None:
        self._journal = []
        self._journal_bytes = 0

    def _recovering(self, work: Callable[[], T]) -> T:
        """Returns `work()`, done on workers that have the current state."""
        executor = self.executor

        def attempt() -> T:
            executor.drop_if_shut_down()
            if not executor.is_in_step:
                self._rebuild()
            return work()

        try:
            return with_recovery(executor, attempt, lambda _: self._calls)
        except BaseException as error:
            executor.tidy_after(error)
            raise

    def _rebuild(self) -> None:
        """Gives the workers the snapshot, and has them repeat all that has happened since."""
        executor = self.executor
        with idle_workers.not_reclaiming():
            executor.adopt_idle()
            executor.start()
        executor.build(self._example, restore.first_record(), training=False)
        for action in self._journal:
            action()
        executor.mark_in_step()
