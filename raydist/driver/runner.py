"""Has the workers take one run of steps after another, to train, evaluate or predict."""

import dataclasses
import functools
import time
from collections.abc import Sequence

import numpy as np

from raydist.checkpoint.state import Array, Arrays
from raydist.cluster import out_of_memory
from raydist.data.order import Cursor
from raydist.data.replay import ReplayBuffer
from raydist.driver import schedule
from raydist.driver.executor import Executor
from raydist.driver.health import Times
from raydist.errors import NonFiniteError
from raydist.messages import TEST, TRAIN, Metrics, RunRequest, RunResult, StepKind, is_loss
from raydist.util.log import logger

# After this many skipped steps in a row, the cause is not a bad batch, so the job stops.
MOST_SKIPS = 100


@dataclasses.dataclass(frozen=True)
class CompletedRun:
    """Holds a run's result, the input's cursors before and after it, and each step's row count."""

    start: Cursor
    end: Cursor
    sizes: Array
    result: RunResult

    @functools.cached_property
    def counted(self) -> tuple[Arrays, Array]:
        """Returns each step's values by name and its row count, without the skipped steps."""
        kept = ~self.result.nonfinite
        return {name: steps[kept] for name, steps in self.result.values.items()}, self.sizes[kept]

    @functools.cached_property
    def metrics(self) -> Metrics:
        """Returns the run's part of `context.metrics`: mean values, `last_loss` and metrics."""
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
        self, executor: Executor, batches: ReplayBuffer, times: Times, kind: StepKind
    ) -> None:
        self._executor = executor
        self._batches = batches
        self._times = times
        self._kind = kind
        self._skips_in_a_row = 0
        self._topology = executor.topology()
        self._pacer = schedule.RunPacer(
            executor.model.steps_per_run, len(executor.group.workers), executor.recovery.stall_secs
        )

    def run(self, step: int, due_steps: Sequence[int | None]) -> CompletedRun:
        """Has the workers take one run from `step`. It goes past none of `due_steps`."""
        batches = self._batches
        times = self._times
        with times.spending("input"):
            start = batches.cursor
            rows = batches.take(schedule.run_length(step, self._pacer.steps, due_steps))
        steps = len(rows.sizes)
        started = time.monotonic()
        request = RunRequest(
            kind=self._kind,
            offset=rows.offset,
            steps=steps,
            step=step,
            reset_metrics=start.position == 0 and self._kind in (TRAIN, TEST),
            batch_size=rows.batch_size,
        )
        with (
            times.spending("compute"),
            out_of_memory.advising(lambda: self._memory_advice(rows.sizes)),
        ):
            result = self._executor.run(request, rows.to_send)
            seconds = time.monotonic() - started
            if result.compiled:
                times.move("start", seconds)
            else:
                times.move("input", result.waited)
                times.move("communication", result.reducing)
                times.move("hooks", max(seconds - result.seconds, 0))
        self._pacer.observe(steps, seconds)
        if request.training:
            self._check_finite(result, step)
            if self._executor.factory.config.nonfinite == "continue":
                result = dataclasses.replace(result, nonfinite=np.zeros(steps, bool))
            if line := times.new_advice():
                logger.info("%s", line)
        return CompletedRun(start, batches.cursor, rows.sizes, result)

    def _memory_advice(self, sizes: Array) -> str:
        return out_of_memory.step_advice(int(sizes.max()), self._topology, self._executor.model)

    def _check_finite(self, result: RunResult, first_step: int) -> None:
        """Raises or warns, as `Config.nonfinite` says, if a loss or a gradient was not finite."""
        bad = np.flatnonzero(result.nonfinite)
        good = np.flatnonzero(~result.nonfinite)
        if len(good):
            self._skips_in_a_row = len(result.nonfinite) - 1 - int(good[-1])
        else:
            self._skips_in_a_row += len(bad)
        if not len(bad):
            return
        if self._executor.factory.config.nonfinite == "continue":
            self._executor.warn_once(
                "a loss or a gradient is not finite, and training goes on as in Keras. To stop or "
                'to skip such steps, use Config(nonfinite="stop") or "skip"'
            )
            return
        what = "A gradient was not finite"
        for name, steps in result.values.items():
            if is_loss(name) and not np.isfinite(steps[bad[0]]):
                what = f"The {name} was {steps[bad[0]]}"
                break
        what += f" at step {first_step + bad[0] + 1}"
        advice = (
            "Check that the labels fit the loss, or lower the learning rate, or clip the gradients."
        )
        if self._executor.factory.config.nonfinite in (None, "stop"):
            raise NonFiniteError(
                f"{what}, and nothing from then on is saved. {advice} "
                'To skip such steps, use Config(nonfinite="skip").'
            )
        if self._skips_in_a_row >= MOST_SKIPS:
            raise NonFiniteError(
                f"{what}, and the last {self._skips_in_a_row} steps were all skipped. {advice}"
            )
        self._executor.warn_once(f"{what}; {len(bad)} of this run's steps changed nothing")
