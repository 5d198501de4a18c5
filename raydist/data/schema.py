"""Defines what a worker gets of the input: the schema of the rows, and its shard of them."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

from raydist.data.columns import Array, Columns
from raydist.errors import InputError

STRING = "string"
# The rows that a model is built on.
EXAMPLE_ROWS = 8
Label = str | int
Cut = Literal["rows", "share", "whole"]


@dataclass(frozen=True)
class Column:
    """Describes a column: its name, its NumPy type (or `STRING`) and the shape of one row.

    Attributes:
        shape: It starts with `None` for a list, whose length may vary.
        length: A list's length, if it is the same in all the first rows and `pad` is not given.
        pad: What a short list is padded with, if not zero or the empty string.
    """

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    length: int | None = None
    pad: str | float | None = None

    @property
    def is_list(self) -> bool:
        return self.shape[:1] == (None,)


@dataclass(frozen=True)
class Target:
    """Names the label and the weights of one output, or with `output=None` of the whole model.

    With `classes`, the label is given as an index into them.
    """

    output: str | None
    label: tuple[str, ...]
    weight: str | None
    class_weight: tuple[tuple[Any, float], ...] | None
    classes: tuple[Label, ...] | None = None


@dataclass(frozen=True)
class Nesting:
    """Describes batches that come as nested tensors, such as `(features, labels)`.

    Attributes:
        cuts: How each tensor is divided. "rows" has the batch's rows. "share" has another length,
            and each worker gets the same share of it as of the rows. "whole" goes to every worker.
        text: `spec` as a string, which is compared in its place.
        spec: TensorFlow's spec of a batch.
    """

    cuts: tuple[Cut, ...]
    text: str
    spec: Any = field(compare=False, repr=False)


@dataclass(frozen=True)
class Schema:
    """Lists the columns in use and their roles. Batches of nested tensors have only a `nesting`."""

    columns: tuple[Column, ...] = ()
    features: tuple[str, ...] = ()
    features_given: bool = False
    targets: tuple[Target, ...] = ()
    nesting: Nesting | None = None

    def column(self, name: str) -> Column:
        return self._by_name[name]

    @functools.cached_property
    def _by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}


@dataclass(frozen=True)
class Slices:
    """Locates one worker's micro-batches in its rows, for consecutive steps.

    An empty micro-batch points at a dummy row, which the step computes and then discards, since
    models can't be trusted with an empty tensor.

    Attributes:
        elements: By step and local replica, which stored batch the starts refer to.
        starts: By step, local replica and micro-batch, its first row in that stored batch.
        sizes: Indexed as `starts`, the rows of each micro-batch.
        firsts: Indexed as `starts`, the place of its first row in the global batch.
        totals: By step, the rows over all workers.
        short: By step, whether any micro-batch on any worker is empty.
    """

    elements: Array
    starts: Array
    sizes: Array
    firsts: Array
    totals: Array
    short: Array


@dataclass(frozen=True)
class Shard:
    """A shard is one worker's rows of consecutive steps. All input reaches a worker in this form.

    Attributes:
        columns: The values. For nested tensors, a column is one tensor's batches, concatenated.
        ids: Each row's number in the source, for error messages, if rows have numbers.
        shapes: By column and stored batch, the sizes that may vary. That is the longest list of the
            global batch, or a nested tensor's shape.
        batch_rows: For an example with only the first rows of a batch, the whole batch's size.
    """

    schema: Schema
    columns: Columns
    slices: Slices
    ids: Array
    shapes: dict[str, Array]
    batch_rows: int = 0


class SchemaError(InputError):
    """Reports a value or column that doesn't fit the model. The driver adds the file and row.

    Attributes:
        as_text: Columns of numbers that the model takes as strings.
    """

    as_text: tuple[str, ...] = ()

    def __init__(self, problem: str, column: str = "", row_id: int | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.column = column
        self.row_id = row_id
