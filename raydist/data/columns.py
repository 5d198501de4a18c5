"""Holds rows in memory by column, and selects, concatenates and measures them."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa

from raydist.messages import Array as Array


@dataclasses.dataclass(frozen=True)
class Ragged:
    """Holds lists of different lengths. Row `i` is `values[offsets[i] : offsets[i + 1]]`."""

    values: Array
    offsets: Array

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)


Values = Array | Ragged
"""A column. Text is an object array of `str` or `bytes`. Lists of one length are a plain array.

Before a transform, rows that no tensor can hold are an object array too (`irregular.py`).
"""

Columns = dict[str, Values]
"""Columns by name.

Until it is split among workers, text may be an Arrow array, which needs no object for each row.
"""


def unpacked(columns: Columns) -> Columns:
    """Returns the columns with each Arrow array of text converted to an object array."""
    packed = {name: column for name, column in columns.items() if isinstance(column, pa.Array)}
    return columns | {name: text.to_numpy(zero_copy_only=False) for name, text in packed.items()}


def objects(rows: Sequence[Any]) -> Array:
    """Returns a one-dimensional object array of the rows, even if they are arrays of one shape."""
    return np.fromiter(rows, object, len(rows))


def is_objects(column: Values) -> bool:
    """Returns whether the column is an array with one Python object for each row."""
    return isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1


def as_objects(column: Values) -> Array:
    """Converts a column to an array with one Python object for each row."""
    if isinstance(column, pa.Array):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    if isinstance(column, Ragged):
        return objects(np.split(column.values, column.offsets[1:-1]))
    return column.astype(object) if column.ndim == 1 else objects(list(column))


def from_lengths(values: Array, lengths: Array) -> Values:
    """Cuts `values` into lists. They are a plain array if all lengths are equal, else `Ragged`."""
    if len(lengths) and (lengths == lengths[0]).all():
        return values.reshape(len(lengths), lengths[0], *values.shape[1:])
    return Ragged(values, np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64))


def as_ragged(column: Values) -> Ragged:
    if isinstance(column, Ragged):
        return column
    rows, length, *inner = column.shape
    return Ragged(column.reshape(rows * length, *inner), np.arange(rows + 1) * length)


def flat(column: Values) -> Array:
    """Returns the column's array of values, without the row boundaries of a `Ragged`."""
    return column.values if isinstance(column, Ragged) else column


def row_of(column: Values, bad: Array) -> int:
    """Returns the first row with a value that is marked in `bad`, a mask over `flat(column)`."""
    at = int(np.argmax(bad.reshape(len(bad), -1).any(axis=1)))
    return bisect.bisect_right(column.offsets, at) - 1 if isinstance(column, Ragged) else at


def ranges(starts: Array, lengths: Array) -> Array:
    """Returns the concatenation of `range(start, start + length)` for each pair."""
    shifts = starts - (np.cumsum(lengths) - lengths)
    return np.asarray(np.repeat(shifts, lengths) + np.arange(lengths.sum()))


def take(column: Values, rows: Array | slice) -> Values:
    """Returns the given rows of one column."""
    if isinstance(column, pa.Array):
        # A mere slice would be pickled with all the rows that it leaves out.
        taken = pa.concat_arrays([column[rows]]) if isinstance(rows, slice) else column.take(rows)
        return cast(Values, taken)
    if not isinstance(column, Ragged):
        return column[rows]
    starts = column.offsets[:-1][rows]
    lengths = column.offsets[1:][rows] - starts
    return from_lengths(column.values[ranges(starts, lengths)], lengths)


def select(columns: Columns, rows: Array | slice) -> Columns:
    """Returns the given rows of all columns."""
    return {name: take(column, rows) for name, column in columns.items()}


def concat(parts: Sequence[Columns], *, any_shapes: bool = False) -> Columns:
    """Concatenates the parts' rows. With `any_shapes`, rows of clashing shapes become objects."""
    if len(parts) == 1:
        return parts[0]
    result: Columns = {}
    for name in parts[0]:
        try:
            result[name] = _concat([part[name] for part in parts])
        except ValueError:
            if not any_shapes:
                raise
            result[name] = np.concatenate([as_objects(part[name]) for part in parts])
    return result


def _concat(parts: Sequence[Values]) -> Values:
    if any(map(is_objects, parts)):
        return np.concatenate(list(map(as_objects, parts)))
    if isinstance(parts[0], pa.Array):
        return cast(Values, pa.concat_arrays(parts))
    if _are_alike(parts):
        return np.concatenate([flat(part) for part in parts])
    lists = [as_ragged(part) for part in parts]
    # Empty lists can't show the shape of their items.
    values = [part.values for part in lists if len(part.values)] or [lists[0].values]
    return from_lengths(np.concatenate(values), np.concatenate([part.lengths for part in lists]))


def _are_alike(parts: Sequence[Values]) -> bool:
    """Returns whether all parts are plain arrays with one row shape, and all or none of objects."""
    forms = {
        (part.shape[1:], part.dtype == object) if isinstance(part, np.ndarray) else None
        for part in parts
    }
    return len(forms) == 1 and None not in forms


def gather(ids: Array, firsts: Sequence[int], blocks: Sequence[Columns]) -> Columns:
    """Returns the rows `ids`, in that order, from blocks that begin at the rising rows `firsts`."""
    by_id = np.argsort(ids)
    bounds = [*np.searchsorted(ids[by_id], firsts), len(ids)]
    targets = [by_id[low:high] for low, high in itertools.pairwise(bounds)]
    used = [
        (block, target, ids[target] - first)
        for block, target, first in zip(blocks, targets, firsts, strict=True)
        if len(target)
    ]
    result: Columns = {}
    for name in blocks[0]:
        parts = [block[name] for block, _, _ in used]
        if isinstance(parts[0], pa.Array):
            starts = np.cumsum([0, *map(len, parts)])
            places = np.empty_like(ids)
            for start, (_, target, rows) in zip(starts, used, strict=False):
                places[target] = start + rows
            result[name] = take(_concat(parts), places)
        elif _are_alike(parts):
            # Writing each row straight into place spares a copy of the whole window.
            like = flat(parts[0])
            out = np.empty((len(ids), *like.shape[1:]), like.dtype)
            for block, target, rows in used:
                out[target] = flat(block[name])[rows]
            result[name] = out
        else:
            in_id_order = _concat([take(block[name], rows) for block, _, rows in used])
            result[name] = take(in_id_order, np.argsort(by_id))
    return result


def count(columns: Columns) -> int:
    """Returns the number of rows."""
    return len(next(iter(columns.values())))


def row_bytes(sample: Columns) -> int:
    """Estimates the memory that one row takes."""
    arrays = [flat(column) for column in sample.values()]
    return max(math.ceil(sum(map(_size, arrays)) / count(sample)), 1)


def _size(value: object) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes + (sum(map(_size, value.ravel())) if value.dtype == object else 0)
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 8
