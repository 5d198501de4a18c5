"""Holds the progress of one call of `train`."""

import dataclasses
from collections.abc import Sequence

from raydist.checkpoint.record import Record
from raydist.driver import schedule
from raydist.driver.result import History
from raydist.driver.runner import CompletedRun
from raydist.driver.times import Times
from raydist.messages import WorkerInfo


@dataclasses.dataclass
class TrainState:
    """Holds the progress of one call of `train`. The loop changes it, and hooks read it.

    Attributes:
        record: The part that checkpoints hold, and that goes back after a failure.
        rows: How many rows this call has trained on, with any that a failure made it repeat.
        last_step: The step at which the goal is reached, if that can be known.
        stop_at: The step at which a hook asked to stop. It outlasts a failure.
        is_finished: Whether the record is finished, and its save is whole.
        failures: The step and the cause of each failure in this call.
    """

    record: Record
    history: History
    goal: schedule.Goal
    has_validation: bool
    times: Times = dataclasses.field(default_factory=Times)
    workers: Sequence[WorkerInfo] = ()
    last_run: CompletedRun | None = None
    rows: int = 0
    last_step: int | None = None
    steps_per_epoch: int | None = None
    stop_at: int | None = None
    is_finished: bool = False
    failures: list[tuple[int, str]] = dataclasses.field(default_factory=list)

    def advance(self, run: CompletedRun) -> None:
        """Adds a completed run to the record and the history."""
        record = self.record
        values, sizes = run.counted
        self.last_run = run
        self.rows += int(run.sizes.sum())
        self.history.add(run.start.epoch, run.sizes, run.result.values)
        if run.end.position == 0:
            self.history.add_metrics(run.result.metrics)
        # The sums start from zero in each epoch.
        sums = record.sums if run.start.position else {}
        rows = record.rows if run.start.position else 0
        self.record = dataclasses.replace(
            record,
            step=record.step + len(run.sizes),
            cursor=run.end,
            sums=schedule.add_up(sums, values, sizes),
            rows=rows + int(sizes.sum()),
            metrics=run.result.metrics,
            scores=record.scores if self.has_validation else {},
            finished=False,
        )

    def goal_reached(self) -> str | None:
        """Returns the name of the limit that the job has reached, such as "epochs", or `None`."""
        return self.goal.reached(self.record.step, self.record.epoch)

    def is_stopped(self) -> bool:
        """Tells whether the job has reached the step at which a hook asked to stop."""
        return self.stop_at is not None and self.record.step >= self.stop_at
