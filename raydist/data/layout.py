"""What a worker is told about its rows."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Columns = dict[str, NDArray[Any]]
"""Rows by column. Text and bytes are object arrays of `bytes`."""

STRING = "string"


@dataclass(frozen=True)
class Column:
    """A column's name, NumPy type (or `STRING`) and the shape of one row."""

    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Target:
    """The label and weights for one output, or with `output=None` for the model as a whole."""

    output: str | None
    label: tuple[str, ...]
    weight: str | None
    class_weight: tuple[tuple[int, float], ...] | None


@dataclass(frozen=True)
class Layout:
    """The columns in use and the part that each plays."""

    columns: tuple[Column, ...]
    features: tuple[str, ...]
    features_given: bool
    targets: tuple[Target, ...]

    def column(self, name: str) -> Column:
        return next(column for column in self.columns if column.name == name)


@dataclass(frozen=True)
class Shard:
    """One worker's rows for consecutive steps.

    `starts` and `sizes` are indexed by step, local replica and part. Where a size is 0, its start
    points at a stand-in row of the same batch, which the step computes and then discards: models
    can't be trusted with an empty tensor.
    """

    layout: Layout
    columns: Columns
    starts: NDArray[Any]
    sizes: NDArray[Any]
    totals: NDArray[Any]
