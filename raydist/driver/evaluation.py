"""Evaluation: one pass, and scoring a checkpoint."""

import collections
import contextlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.data.options import InputOptions
from raydist.driver import schedule
from raydist.driver.executor import Executor
from raydist.driver.health import Failures
from raydist.driver.supply import ReadAgain, Supply
from raydist.errors import ConfigError, WorkerLostError
from raydist.log import Waiting, logger
from raydist.messages import HookCall
from raydist.worker.worker import Worker

T = TypeVar("T")


def evaluate(
    executor: Executor,
    input: InputOptions,
    record: Record,
    state: State | None,
    steps: int | None,
    check: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Scores the weights of `state`, or else the live ones, and leaves the workers as they were."""
    while True:
        supply = executor.open(input, record, training=False, may_release=state is not None)
        with contextlib.suppress(ReadAgain):
            return _score(executor, supply, record, state, steps, check)


def _score(
    executor: Executor,
    supply: Supply,
    record: Record,
    state: State | None,
    steps: int | None,
    check: Callable[[], None],
) -> dict[str, Any]:
    if supply.is_endless and steps is None:
        raise ConfigError("The input_fn never ends, so say how many batches to score: steps=...")
    with supply.explaining():
        stream = supply.steps(supply.start, end_epoch=1)
        executor.build(supply, training=False)
        pacer = executor.pacer()
        done, rows, waiting = 0, 0, Waiting()
        sums: dict[str, float] = collections.defaultdict(float)
        executor.group.call(Worker.begin_evaluation, state and state.for_use())
        executor.set_up(
            HookCall(None, "", record.step, record.epoch, {}, tuple(executor.group.workers), {})
        )
        while stream.cursor.epoch == 0 and done != steps:
            check()
            work = stream.take(schedule.run_length(done, pacer.steps, [steps]))
            started = time.monotonic()
            report = executor.run(work, training=False, step=done, reset_metrics=done == 0)
            pacer.observe(len(work.sizes), time.monotonic() - started)
            stream.settle()
            done += len(work.sizes)
            rows += int(work.sizes.sum())
            for name, values in report.values.items():
                sums[name] = schedule.add_up(sums[name], values * work.sizes)
            waiting.tick(lambda: f"the evaluation, at batch {done}")  # noqa: B023
    executor.group.call(Worker.end_evaluation)
    return {
        **{name: each / rows for name, each in sums.items()},
        **report.metrics,
        "step": record.step,
        "rows": rows,
    }


def with_recovery(executor: Executor, step: int, work: Callable[[], T]) -> T:
    """For work that can simply be done again on other workers."""
    failures = Failures(executor.recovery.max_failures)
    with executor.in_use():
        while True:
            try:
                return work()
            except WorkerLostError as lost:
                executor.replace(lost)
                failures.add(lost, step)
                logger.warning("%s\nThe workers are replaced, and start again.", lost)
