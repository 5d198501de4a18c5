"""Defines the functions that tasks call to summarize their rows, one for each kind of summary."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from raydist.data import columns as cols
from raydist.data.columns import Array, Columns, Ragged, Values
from raydist.data.schema import SchemaError
from raydist.data.statistics.summaries import MeanAndVariance, Mergeable, Quantiles, TokenCounts

RowCounter = Callable[[Columns, int], Mergeable]
"""Summarizes some rows, given their columns and the number of the first row in the source."""


@dataclasses.dataclass(frozen=True)
class MomentCounter:
    """Computes the mean and the variance of these columns, side by side.

    Attributes:
        keep: The axes whose positions each have statistics of their own, counted from the end.
        length: The length that each row's list must have, if any.
        shape: The shape that each row is given first, if any.
    """

    names: Sequence[str]
    keep: tuple[int, ...]
    length: int | None
    shape: tuple[int, ...] | None

    def __call__(self, columns: Columns, first: int) -> MeanAndVariance:
        values = side_by_side(columns, self.names, first)
        if self.length is not None:
            _check_lengths(values, self.length, self.names[0], first)
        array = cols.flat(values)
        if self.shape is not None:
            array = array.reshape(len(array), *self.shape)
        return MeanAndVariance.of(array, self.keep)


@dataclasses.dataclass(frozen=True)
class QuantileCounter:
    """Keeps up to `size` quantiles of all values in these columns."""

    names: Sequence[str]
    size: int

    def __call__(self, columns: Columns, first: int) -> Quantiles:
        values = cols.flat(side_by_side(columns, self.names, first))
        return Quantiles.of(values.astype(np.float32), self.size)


@dataclasses.dataclass(frozen=True)
class TokenCounter:
    """Counts each value in these columns, as bytes if `is_text` and otherwise as an integer.

    With `by_row` it also counts the rows that have each value.
    """

    names: Sequence[str]
    is_text: bool
    by_row: bool

    def __call__(self, columns: Columns, first: int) -> TokenCounts:
        values = side_by_side(columns, self.names, first, None if self.is_text else np.int64)
        encoded = self._as_arrow(cols.flat(values)).dictionary_encode()
        rows = row_ids(values) if self.by_row else None
        return TokenCounts.of(encoded.dictionary, encoded.indices.to_numpy(), rows, len(values))

    def _as_arrow(self, values: Array | pa.Array) -> pa.Array:
        if isinstance(values, pa.Array):
            return values.cast(pa.large_binary())
        if self.is_text:
            return pa.array(values.ravel(), pa.large_binary())
        return pa.array(values.astype(np.int64, copy=False).ravel())


def side_by_side(
    columns: Columns, names: Sequence[str], first: int, dtype: type | None = None
) -> Values:
    """Returns one column as it is, or a `dtype` matrix of several that have one value in a row."""
    if len(names) == 1:
        return columns[names[0]]
    chosen = cols.unpacked({name: columns[name] for name in names})
    for name, values in chosen.items():
        if isinstance(values, Ragged) or values.ndim > 1:
            _check_lengths(values, 1, name, first)
    arrays = [cols.flat(values).ravel() for values in chosen.values()]
    return np.stack(arrays, axis=1, dtype=dtype, casting="unsafe")


def row_ids(values: Values) -> Array:
    """Returns the row of each single value in a column."""
    rows = np.arange(len(values))
    if isinstance(values, pa.Array):
        return rows
    if isinstance(values, Ragged):
        rows = np.repeat(rows, values.lengths)
    return np.repeat(rows, np.prod(cols.flat(values).shape[1:], dtype=int))


def _check_lengths(values: Values, length: int, name: str, first: int) -> None:
    lengths = cols.as_ragged(values).lengths
    if (is_odd := lengths != length).any():
        row = int(np.argmax(is_odd))
        raise SchemaError(
            f"the list has {lengths[row]} values, but the layer takes {length} from each row. Give "
            "all lists one length, or adapt on this column alone, with axis=None for a "
            "Normalization.",
            name,
            first + row,
        )
