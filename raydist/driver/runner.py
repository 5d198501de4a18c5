"""Takes runs of training steps, and keeps count of what they gave."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydist.checkpoint.record import Record
from raydist.data.iterator import BatchIterator
from raydist.driver import schedule
from raydist.driver.executor import Executor
from raydist.driver.result import History
from raydist.driver.times import Times
from raydist.errors import NonFiniteError
from raydist.messages import Metrics, RunResult, is_loss

# So many skipped steps in a row are no bad batch, but a job that is going nowhere.
MOST_SKIPS = 100


class Runner:
    """One for each call of `train`.

    Attributes:
        metrics: What hooks are told of the last run.
        counted: What each of its steps gave, and their rows, without those that were skipped.
    """

    def __init__(self, executor: Executor, history: History, times: Times) -> None:
        self._executor, self._times = executor, times
        self._skips = 0
        self.history = history
        self.metrics: Metrics = {}
        self.rates: dict[str, float] = {}
        self.counted: tuple[dict[str, NDArray[Any]], NDArray[Any]] = {}, np.empty(0)
        self.rows = 0

    def connect(self, stream: BatchIterator) -> None:
        self._stream = stream
        self._pacer = self._executor.pacer()

    def run(self, record: Record, landings: Sequence[int | None]) -> Record:
        """One run from `record`, which ends at the first of `landings` or sooner."""
        stream, cursor, times = self._stream, self._stream.cursor, self._times
        with times.spending("input"):
            work = stream.take(schedule.run_length(record.step, self._pacer.steps, landings))
        new_epoch, started = cursor.position == 0, time.monotonic()
        with times.spending("compute"):
            report = self._executor.run(
                work, training=True, step=record.step, reset_metrics=new_epoch
            )
            seconds = time.monotonic() - started
            if report.compiled:
                times.move("start", seconds)
            else:
                times.move("input", report.waited)
                times.move("communication", report.reducing)
                times.move("hooks", max(seconds - report.seconds, 0))
        self._pacer.observe(len(work.sizes), seconds)
        self._check_finite(report, record.step)
        with times.spending("input"):
            stream.settle()
        self.rows += int(work.sizes.sum())
        self.rates = report.rates
        self.history.add(cursor.epoch, work.sizes, report.values)
        if stream.cursor.position == 0:
            self.history.note(report.metrics)
        values = {name: each[~report.nonfinite] for name, each in report.values.items()}
        sizes = work.sizes[~report.nonfinite]
        self.counted, rows = (values, sizes), int(sizes.sum())
        self.metrics = {
            name: float(each @ sizes) / rows if rows else np.nan for name, each in values.items()
        }
        if "loss" in values:
            self.metrics["last_loss"] = float(report.values["loss"][-1])
        self.metrics |= report.metrics
        sums = {} if new_epoch else record.sums
        return dataclasses.replace(
            record,
            step=record.step + len(work.sizes),
            cursor=stream.cursor,
            sums={
                name: schedule.add_up(sums.get(name, 0.0), each * sizes)
                for name, each in values.items()
            },
            rows=rows + (0 if new_epoch else record.rows),
            metrics=report.metrics,
            finished=False,
        )

    def _check_finite(self, report: RunResult, first_step: int) -> None:
        bad = np.flatnonzero(report.nonfinite)
        good = np.flatnonzero(~report.nonfinite)
        self._skips = (
            len(report.nonfinite) - 1 - int(good[-1]) if len(good) else self._skips + len(bad)
        )
        if not len(bad):
            return
        losses = {
            name: each[bad[0]]
            for name, each in report.values.items()
            if is_loss(name) and not np.isfinite(each[bad[0]])
        }
        what = next(
            (f"The {name} was {value}" for name, value in losses.items()),
            "A gradient was not finite",
        )
        what += f" at step {first_step + bad[0] + 1}"
        advice = (
            "Check that the labels fit the loss, or lower the learning rate, or clip the gradients."
        )
        if self._executor.factory.config.nonfinite == "stop":
            raise NonFiniteError(
                f"{what}, and nothing from then on is saved. {advice} "
                'To skip such steps, use Config(nonfinite="skip").'
            )
        if self._skips >= MOST_SKIPS:
            raise NonFiniteError(
                f"{what}, and the last {self._skips} steps were all skipped. {advice}"
            )
        self._executor.warn_once(f"{what}; {len(bad)} of this run's steps changed nothing")
