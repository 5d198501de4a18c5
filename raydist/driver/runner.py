"""Has the workers take one run of steps after another, for training and for evaluation."""

import dataclasses
import functools
import time
from collections.abc import Sequence

import numpy as np

from raydist.checkpoint.state import Array, Arrays
from raydist.cluster import memory
from raydist.data.order import Cursor
from raydist.data.replay import ReplayBuffer
from raydist.driver import schedule
from raydist.driver.executor import Executor
from raydist.driver.times import Times
from raydist.errors import NonFiniteError
from raydist.messages import Metrics, RunRequest, RunResult, is_loss
from raydist.util.log import logger

# So many skipped steps in a row are no bad batch, but a job that is going nowhere.
MOST_SKIPS = 100


@dataclasses.dataclass(frozen=True)
class CompletedRun:
    """A run that is done: the input's position before and after it, and each step's rows."""

    start: Cursor
    end: Cursor
    sizes: Array
    result: RunResult

    @functools.cached_property
    def counted(self) -> tuple[Arrays, Array]:
        """What each step returned, and its rows, without the steps that were skipped."""
        kept = ~self.result.nonfinite
        return {name: steps[kept] for name, steps in self.result.values.items()}, self.sizes[kept]

    @functools.cached_property
    def metrics(self) -> Metrics:
        """What hooks are told of it."""
        values, sizes = self.counted
        rows = int(sizes.sum())
        means = {
            name: float(steps @ sizes) / rows if rows else np.nan for name, steps in values.items()
        }
        if "loss" in values:
            means["last_loss"] = float(self.result.values["loss"][-1])
        return means | self.result.metrics


class Runner:
    """Feeds one group of workers from one iterator, and sizes each run by the time of the last."""

    def __init__(
        self, executor: Executor, batches: ReplayBuffer, times: Times, *, training: bool
    ) -> None:
        self._executor = executor
        self._batches = batches
        self._times = times
        self._training = training
        self._skips = 0
        self._topology = executor.topology()
        self._pacer = schedule.Pacer(
            executor.model.steps_per_run, len(executor.group.workers), executor.recovery.stall_secs
        )

    def run(self, step: int, due_steps: Sequence[int | None]) -> CompletedRun:
        """From `step`, up to the first of `due_steps` at most."""
        batches, times = self._batches, self._times
        with times.spending("input"):
            start = batches.cursor
            rows = batches.take(schedule.run_length(step, self._pacer.steps, due_steps))
        steps = len(rows.sizes)
        started = time.monotonic()
        request = RunRequest(
            self._training, rows.offset, steps, step, start.position == 0, rows.batch_size
        )
        with times.spending("compute"), memory.advising(lambda: self._advice(rows.sizes)):
            result = self._executor.run(request, rows.to_send)
            seconds = time.monotonic() - started
            if result.compiled:
                times.move("start", seconds)
            else:
                times.move("input", result.waited)
                times.move("communication", result.reducing)
                times.move("hooks", max(seconds - result.seconds, 0))
        self._pacer.observe(steps, seconds)
        if self._training:
            self._check_finite(result, step)
            if self._executor.factory.config.nonfinite == "continue":
                result = dataclasses.replace(result, nonfinite=np.zeros(steps, bool))
            if line := times.new_advice():
                logger.info("%s", line)
        return CompletedRun(start, batches.cursor, rows.sizes, result)

    def _advice(self, sizes: Array) -> str:
        return memory.advice(int(sizes.max()), self._topology, self._executor.model)

    def _check_finite(self, result: RunResult, first_step: int) -> None:
        bad = np.flatnonzero(result.nonfinite)
        good = np.flatnonzero(~result.nonfinite)
        self._skips = (
            len(result.nonfinite) - 1 - int(good[-1]) if len(good) else self._skips + len(bad)
        )
        if not len(bad):
            return
        losses = {
            name: steps[bad[0]]
            for name, steps in result.values.items()
            if is_loss(name) and not np.isfinite(steps[bad[0]])
        }
        what = next(
            (f"The {name} was {value}" for name, value in losses.items()),
            "A gradient was not finite",
        )
        if self._executor.factory.config.nonfinite == "continue":
            self._executor.warn_once(
                "a loss or a gradient is not finite, and training goes on as in Keras. To stop or "
                'to skip such steps, use Config(nonfinite="stop") or "skip"'
            )
            return
        what += f" at step {first_step + bad[0] + 1}"
        advice = (
            "Check that the labels fit the loss, or lower the learning rate, or clip the gradients."
        )
        if self._executor.factory.config.nonfinite in (None, "stop"):
            raise NonFiniteError(
                f"{what}, and nothing from then on is saved. {advice} "
                'To skip such steps, use Config(nonfinite="skip").'
            )
        if self._skips >= MOST_SKIPS:
            raise NonFiniteError(
                f"{what}, and the last {self._skips} steps were all skipped. {advice}"
            )
        self._executor.warn_once(f"{what}; {len(bad)} of this run's steps changed nothing")
