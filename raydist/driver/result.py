"""What `train` returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydist.messages import Metrics

if TYPE_CHECKING:
    from ray.train import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of one call of `train`.

    Attributes:
        step: The global batches done, over the whole job.
        metrics: `loss` and each metric over the last epoch, as Keras's `fit` reports them.
        history: A row for each step of this call, with `step`, `epoch` (from 0), `rows` and that
            step's `loss`. Each metric has a column, filled at the end of each epoch and of the call.
        checkpoint: The checkpoint of `step`, or `None` if the job has taken no step.
        stop_reason: "epochs", "max_steps", "steps" or "hook".
    """

    step: int
    metrics: Metrics
    history: pa.Table = field(repr=False)
    checkpoint: "Checkpoint | None"
    stop_reason: str


class History:
    """Gathers `Result.history`. It is the same however the steps were grouped into runs."""

    def __init__(self, first_step: int) -> None:
        self._first_step = first_step
        self._runs: list[tuple[int, NDArray[Any], NDArray[Any]]] = []
        self._steps = 0
        self._last_of_epoch: dict[int, tuple[int, Metrics]] = {}

    def add(self, epoch: int, rows: NDArray[Any], losses: NDArray[Any], metrics: Metrics) -> None:
        self._runs.append((epoch, rows, losses))
        self._steps += len(rows)
        self._last_of_epoch[epoch] = self._steps - 1, metrics

    def table(self) -> pa.Table:
        def joined(arrays: Any, dtype: type) -> NDArray[Any]:
            return np.concatenate([np.empty(0, dtype), *arrays])

        columns = {
            "step": np.arange(self._steps) + self._first_step + 1,
            "epoch": joined((np.full(len(rows), epoch) for epoch, rows, _ in self._runs), np.int64),
            "rows": joined((rows for _, rows, _ in self._runs), np.int64),
            "loss": joined((losses for _, _, losses in self._runs), np.float64),
        }
        filled = list(self._last_of_epoch.values())
        picks = np.full(self._steps, len(filled))
        picks[[row for row, _ in filled]] = range(len(filled))
        for name in filled[0][1] if filled else ():
            values = pa.array([*(metrics[name] for _, metrics in filled), None])
            columns.setdefault(name, values.take(picks))
        return pa.table(columns)
