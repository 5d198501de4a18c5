"""Defines what a checkpoint holds besides the variables: progress, and how rows are prepared."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from raydist.data.csv import Csv
from raydist.data.options import InputOptions
from raydist.data.order import Cursor
from raydist.data.schema import Column
from raydist.messages import Metrics
from raydist.recipe.phases import Phase


class Preparation(TypedDict, total=False):
    """Tells an export how to prepare rows as training did. It is empty if nothing is known.

    Attributes:
        defaults: By feature, the value that replaces a missing one.
        missing: The words that a `Csv` was told to read as a missing value.
        has_transform: Whether the features came out of a transform. The defaults then apply to
            the transform's input, so they are not listed.
    """

    defaults: dict[str, Any]
    missing: list[str]
    has_transform: bool


def preparation_of(input: InputOptions, features: Sequence[Column]) -> Preparation:
    """Describes how `input` prepares the `features` that the model uses."""
    if input.transform:
        return {"has_transform": True}
    given = input.defaults or {}
    names = [column.name for column in features if given.get(column.name) is not None]
    missing = input.source.missing if isinstance(input.source, Csv) else None
    return {
        "defaults": {name: _as_json(given[name]) for name in names},
        "missing": list(missing or ()),
    }


def _as_json(value: Any) -> Any:
    """Converts a default for JSON. Bytes become text that `surrogateescape` can encode back."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str | int | None) else float(value)


EPOCH_START = "epoch start"
"""Names the pin of the step that a job goes back to if its input can't resume in mid-epoch."""


@dataclass(frozen=True)
class Record:
    """A record is a job's progress, as a checkpoint stores it. Before step 1 it has no cursor.

    Attributes:
        step: The number of global batches done.
        sums: For the loss and each other result of a step, the sum of its value times the step's
            rows, over the epoch of the last step.
        rows: The number of rows in those sums.
        metrics: The model's metrics over that epoch.
        scores: The last evaluation of `train_and_evaluate`, as `val_loss` and so on.
        scored_at: The step of that evaluation.
        inputs: What the model was built on, so that it can be built again without data.
        features: The columns that the model uses, in their order.
        preparation: What the input did to those columns, which an export must do too.
        columns: The columns that were read, with their types before any transform, or for a
            label `None`.
        classes: By output, the labels in the order of their indices.
        hooks: Each hook's state.
        pins: The steps whose checkpoints must be kept, by a name that says who needs each.
        new_pins: The pins that refer to this very save, since a step may be saved more than once.
        best: The metric, mode and value of the step that is pinned as "best".
        finished: Whether `train` ended here, by itself.
        global_seed: TensorFlow's global seed in the process that began the job. With it, an
            `input_fn`'s `seed=` picks the same rows as there. If `None`, the job's seed is used.
        reseeded_epoch: An epoch that an earlier release began, which gave every random op of the
            `input_fn` a new seed. The rest of that epoch uses those seeds too.
        batch_norm: "global" or "local", once the job has trained a model that has batch norm.
        phases: The settings and data of each stretch of steps. Earlier releases recorded none.
        reads_verbatim: Whether an earlier release began the job, as in `KnownSchema`.
    """

    step: int = 0
    cursor: Cursor | None = None
    sums: dict[str, float] = field(default_factory=dict)
    rows: int = 0
    metrics: Metrics = field(default_factory=dict)
    scores: Metrics = field(default_factory=dict)
    scored_at: int | None = None
    inputs: Any = None
    features: tuple[Column, ...] = ()
    preparation: Preparation = field(default_factory=Preparation)
    columns: dict[str, str | None] = field(default_factory=dict)
    classes: dict[str, list[Any]] = field(default_factory=dict)
    hooks: dict[str, Any] = field(default_factory=dict)
    pins: dict[str, int] = field(default_factory=dict)
    new_pins: list[str] = field(default_factory=list)
    best: dict[str, Any] = field(default_factory=dict)
    finished: bool = False
    global_seed: int | None = None
    reseeded_epoch: int | None = None
    batch_norm: str | None = None
    phases: tuple[Phase, ...] = ()
    reads_verbatim: bool = False

    @property
    def epoch(self) -> int:
        """Returns the number of epochs done."""
        return self.cursor.epoch if self.cursor else 0

    @property
    def ends_epoch(self) -> bool:
        """Returns whether the last step was the last of its epoch."""
        return bool(self.step and self.cursor and not self.cursor.position)

    @property
    def is_only_epoch_start(self) -> bool:
        """Returns whether this was saved only so that the job can go back to its epoch's start."""
        return self.new_pins == [EPOCH_START]

    @property
    def is_scored(self) -> bool:
        """Returns whether `scores` come from this step."""
        return self.scored_at == self.step

    @property
    def logs(self) -> Metrics:
        """Returns the logs that Keras's `fit` would report at this point."""
        means = {name: each / self.rows for name, each in self.sums.items() if self.rows}
        return {**means, **self.metrics, **self.scores}
