"""Where a job stands, apart from its variables."""

from dataclasses import dataclass, field
from typing import Any

from raydist.data.order import Cursor
from raydist.messages import Metrics


@dataclass(frozen=True)
class Record:
    """A job that has taken no step has no cursor yet.

    Attributes:
        step: The global batches done.
        loss_sum: The sum of each step's loss times its rows, over the epoch of the last step.
        loss_rows: The rows in that sum.
        metrics: The model's metrics over that epoch.
        inputs: What the model was built on, so that it can be built again without data.
        side_by_side: The features that make up one input, in their order.
        classes: By output, the labels in the order of their indices.
    """

    step: int = 0
    cursor: Cursor | None = None
    loss_sum: float = 0.0
    loss_rows: int = 0
    metrics: Metrics = field(default_factory=dict)
    inputs: Any = None
    side_by_side: list[str] = field(default_factory=list)
    classes: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def epoch(self) -> int:
        """The epochs done."""
        return self.cursor.epoch if self.cursor else 0

    @property
    def logs(self) -> Metrics:
        """What Keras's `fit` would report at this point."""
        return {"loss": self.loss_sum / self.loss_rows, **self.metrics} if self.loss_rows else {}
