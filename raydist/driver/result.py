"""Holds the progress of one call of `train`: its state, its history, and the result it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from raydist.checkpoint import history as stored
from raydist.checkpoint.state import Array
from raydist.messages import Metrics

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
            earlier = stored.joined([earlier[:-1], last])
        return stored.joined([earlier, self.table(after)])
