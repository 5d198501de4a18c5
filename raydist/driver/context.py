"""The `context` that hooks are given."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raydist.cluster.group import WorkerInfo
from raydist.data.input import Input

if TYPE_CHECKING:
    from raydist.driver.training import Training


class DriverContext:
    """Implements `hooks.Context`, and `Pace` for raydist's own hooks."""

    def __init__(
        self, training: "Training", workers: Sequence[WorkerInfo], last_step: int | None
    ) -> None:
        self._training = training
        self._last_step = last_step
        self.workers = workers

    @property
    def step(self) -> int:
        return self._training.record.step

    @property
    def epoch(self) -> int:
        return self._training.record.epoch

    @property
    def metrics(self) -> Mapping[str, Any]:
        return dict(self._training.run_metrics)

    @property
    def _rows(self) -> int:
        return self._training.rows

    @property
    def _input_secs(self) -> float:
        """How long this call of `train` has waited for rows."""
        return self._training.input_secs

    @property
    def _logs(self) -> Mapping[str, Any]:
        return self._training.record.logs

    @property
    def _current_epoch(self) -> int:
        """The epoch of the last step, counted from 1."""
        cursor = self._training.record.cursor
        return self.epoch + bool(cursor and cursor.position)

    def stop(self) -> None:
        self._training.stop_requested = True

    def save(self) -> None:
        self._training.save()

    def evaluate(self, input: Input) -> dict[str, Any]:
        return self._training.evaluate(input)
