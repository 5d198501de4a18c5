"""What `train` returns."""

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
    """The outcome of one call of `train`.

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
    """The rows of `Result.history`, which are the same however steps were grouped into runs."""

    def __init__(self, first_step: int, earlier: pa.Table) -> None:
        self._earlier = earlier
        self._first_step = self._step = first_step
        self._runs: list[dict[str, Array]] = []
        self._figures: dict[int, Metrics] = {}

    def add(self, epoch: int, rows: Array, values: Mapping[str, Array]) -> None:
        self._runs.append(
            {"epoch": np.full(len(rows), epoch), "rows": rows.astype(np.int64), **values}
        )
        self._step += len(rows)

    def note(self, figures: Metrics) -> None:
        """Gives the last step figures that most steps don't have."""
        self._figures.setdefault(self._step, {}).update(figures)

    def forget_after(self, step: int) -> None:
        """`step` is the end of a run."""
        while self._step > step:
            self._step -= len(self._runs.pop()["rows"])
        self._figures = {at: each for at, each in self._figures.items() if at <= step}

    def go_back(self, step: int, earlier: pa.Table) -> None:
        """To a checkpoint with these rows, which may be older than the one that this call began at."""
        self.forget_after(max(step, self._first_step))
        if step < self._first_step:
            self._earlier = earlier
            self._figures = {}
            self._first_step = self._step = step

    def table(self, after: int = 0) -> pa.Table:
        """It may leave out the steps up to `after`."""
        runs, first = [], self._step
        for run in reversed(self._runs):
            if first <= after:
                break
            runs.append(run)
            first -= len(run["rows"])
        if not runs:
            return stored.empty()
        columns = {"step": np.arange(first, self._step) + 1}
        columns |= {name: np.concatenate([run[name] for run in runs[::-1]]) for name in runs[0]}
        noted = {at - first - 1: each for at, each in self._figures.items() if at > first}
        picks = np.full(self._step - first, len(noted))
        picks[list(noted)] = range(len(noted))
        for name in dict.fromkeys(name for each in noted.values() for name in each):
            values = pa.array([*(each.get(name) for each in noted.values()), None])
            columns.setdefault(name, values.take(picks))
        return pa.table(columns)

    def to_store(self, after: int) -> pa.Table:
        """The job's rows after a step, with those of earlier calls."""
        earlier = stored.since(self._earlier, after)
        # This call may have made up an evaluation that the last one owed.
        if len(earlier) and (late := self._figures.get(self._first_step)):
            last = pa.Table.from_pylist([earlier[-1:].to_pylist()[0] | late])
            earlier = stored.joined([earlier[:-1], last])
        return stored.joined([earlier, self.table(after)])
