"""Holds the progress of one call of `train`: its state, its history, and the result it returns."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from raydist.checkpoint import history as stored
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import Array
from raydist.driver import schedule
from raydist.driver.health import Times
from raydist.driver.runner import CompletedRun
from raydist.messages import Metrics, WorkerInfo

if TYPE_CHECKING:
    from ray.train import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Result:
    """Holds the outcome of one call of `train` or `train_and_evaluate`.

    Attributes:
        step: The global batches done, over the whole job.
        metrics: `loss` and each metric over the last epoch, as Keras's `fit` reports them,
            and the last evaluation's as `val_loss` and so on.
        history: A row for each step of this call, with `step`, `epoch` (from 0), `rows` and that
            step's `loss`. Each metric has a column, filled at the end of each epoch and of the call,
            or for a `val_` metric at each evaluation.
        checkpoint: The checkpoint of `step`, or `None` if the job has taken no step.
        stop_reason: "epochs", "max_steps", "steps" or "hook".
        times: This call's seconds by what they went into: "input", "compute", "communication",
            "hooks" (with the driver's own work), "checkpoints" (with snapshots), "evaluation", and
            "start" (starting, compiling and replacing workers).
    """

    step: int
    metrics: Metrics
    history: pa.Table = field(repr=False)
    checkpoint: "Checkpoint | None"
    stop_reason: str
    times: dict[str, float] = field(repr=False)


class History:
    """Collects the rows of `Result.history`, which don't depend on how steps form runs.

    This call begins at `first_step`, and `earlier` has stored rows of the calls before it.
    """

    def __init__(self, first_step: int, earlier: pa.Table) -> None:
        self._earlier = earlier
        self._first_step = first_step
        self._step = first_step
        self._runs: list[dict[str, Array]] = []
        self._metrics: dict[int, Metrics] = {}

    def add(self, epoch: int, rows: Array, values: Mapping[str, Array]) -> None:
        """Adds the steps of one run. `rows` and each of `values` have an entry for each step."""
        self._runs.append(
            {"epoch": np.full(len(rows), epoch), "rows": rows.astype(np.int64), **values}
        )
        self._step += len(rows)

    def add_metrics(self, metrics: Metrics) -> None:
        """Adds metrics to the last step's row. Most steps have none."""
        self._metrics.setdefault(self._step, {}).update(metrics)

    def forget_after(self, step: int) -> None:
        """Drops the rows after `step`, which must be the end of a run."""
        while self._step > step:
            self._step -= len(self._runs.pop()["rows"])
        self._metrics = {at: each for at, each in self._metrics.items() if at <= step}

    def go_back(self, step: int, earlier: pa.Table) -> None:
        """Goes back to a checkpoint whose stored rows are `earlier`. It may predate this call."""
        self.forget_after(max(step, self._first_step))
        if step < self._first_step:
            self._earlier = earlier
            self._metrics = {}
            self._first_step = self._step = step

    def table(self, after: int = 0) -> pa.Table:
        """Returns this call's rows, without the runs that end at or before step `after`."""
        runs = []
        first = self._step
        for run in reversed(self._runs):
            if first <= after:
                break
            runs.append(run)
            first -= len(run["rows"])
        if not runs:
            return stored.empty()
        columns = {"step": np.arange(first, self._step) + 1}
        columns |= {name: np.concatenate([run[name] for run in runs[::-1]]) for name in runs[0]}
        by_row = {at - first - 1: each for at, each in self._metrics.items() if at > first}
        # A row with no metrics takes the `None` that follows each column's values.
        indices = np.full(self._step - first, len(by_row))
        indices[list(by_row)] = range(len(by_row))
        for name in dict.fromkeys(name for each in by_row.values() for name in each):
            values = pa.array([*(each.get(name) for each in by_row.values()), None])
            columns.setdefault(name, values.take(indices))
        return pa.table(columns)

    def to_store(self, after: int) -> pa.Table:
        """Returns the job's rows after step `after`, including those of earlier calls."""
        earlier = stored.since(self._earlier, after)
        # This call may have done the evaluation of the earlier call's last step.
        if len(earlier) and (late := self._metrics.get(self._first_step)):
            last = pa.Table.from_pylist([earlier[-1:].to_pylist()[0] | late])
            earlier = stored.concatenated([earlier[:-1], last])
        return stored.concatenated([earlier, self.table(after)])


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
            sums=schedule.add_weighted(sums, values, sizes),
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
