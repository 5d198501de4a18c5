"""Computes checksums of rows that don't depend on how the rows are cut into files or blocks.

Each row is hashed by itself and the hashes are added up, so tasks can do that for any ranges in any
order. Checkpoints store the sums, so what these functions return must never change.
"""

import bisect
import dataclasses
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Ranges = Sequence[Sequence[int]]

_MODULUS = 2**64
_NULL = -0x5EED5EED5EED


@dataclasses.dataclass(frozen=True)
class Checksum:
    """Holds the checksum of some ranges of rows.

    Attributes:
        ranges: The start and the stop of each range, in rising order. No two touch.
        ordered: A sum that changes if a row is changed or moved.
        unordered: A sum that changes only if a row is changed.
    """

    ranges: Ranges = dataclasses.field(default_factory=list)
    ordered: int = 0
    unordered: int = 0

    def __add__(self, other: "Checksum") -> "Checksum":
        """Combines the checksums of ranges that don't overlap."""
        merged: list[list[int]] = []
        for start, stop in sorted([*self.ranges, *other.ranges], key=lambda each: each[0]):
            if merged and merged[-1][1] >= start:
                merged[-1][1] = max(merged[-1][1], stop)
            else:
                merged.append([start, stop])
        sums = self.ordered + other.ordered, self.unordered + other.unordered
        return Checksum(merged, *(each % _MODULUS for each in sums))

    def covered(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Returns the parts of a range that are in the checksum."""
        first = bisect.bisect_right(self.ranges, start, key=lambda each: each[1])
        end = bisect.bisect_left(self.ranges, stop, key=lambda each: each[0])
        return [(max(low, start), min(high, stop)) for low, high in self.ranges[first:end]]

    def missing(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Returns the parts of a range that are not in the checksum."""
        edges = [start, *(edge for part in self.covered(start, stop) for edge in part), stop]
        return [
            (low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high
        ]


def checksum(
    columns: Iterable[tuple[str, Any]], first: int, ranges: Ranges | None = None
) -> Checksum:
    """Returns the checksum of `ranges` of a table, or of all its rows, numbered from `first`.

    Each column comes with its name. It is an array, an Arrow array of text, or has the `values` and
    `offsets` of ragged rows.
    """
    joint = sum(_salted(hashes(column), name) for name, column in columns)
    assert isinstance(joint, np.ndarray)
    total = Checksum()
    for start, stop in [(first, first + len(joint))] if ranges is None else ranges:
        rows = _mixed(joint[start - first : stop - first])
        placed = _mixed(np.add(rows, np.arange(start, stop, dtype=np.uint64)))
        total += Checksum([[start, stop]], int(placed.sum()), int(rows.sum()))
    return total


def digest(array: NDArray[Any]) -> int:
    """Returns one number for all values of an array, in their order."""
    rows = array.reshape(-1) if array.ndim < 2 else array
    return checksum([(str(array.shape), rows)], 0).ordered


def hashes(column: Any) -> Hashes:
    """Returns a hash for each row of a column, which is the same in each form that it may take."""
    if isinstance(column, pa.Array):
        return _hash_arrow(column)
    if not isinstance(column, np.ndarray):
        return _hash_lists(_numbers(column.values), column.offsets)
    if column.ndim > 1:
        return _hash_bytes(_numbers(column))
    if column.dtype.kind in "OSUT":
        return _hash_objects(column)
    # A narrower type holds the same values.
    is_whole = column.dtype.kind in "biumM"
    wide = column.real.astype(np.int64 if is_whole else np.float64, copy=False)
    return np.ascontiguousarray(wide).view(np.uint64)


def _numbers(values: NDArray[Any]) -> NDArray[Any]:
    """Returns a numeric array unchanged, and replaces each value of any other by its hash."""
    is_numbers = values.dtype.kind not in "OSUT"
    return values if is_numbers else _hash_objects(values.reshape(-1)).reshape(values.shape)


def _hash_objects(items: NDArray[Any]) -> Hashes:
    sample = next((item for item in items if item is not None), None)
    if isinstance(sample, str | bytes | int | float | None):
        try:
            return _hash_arrow(
                pa.array(items.tolist(), pa.large_binary() if _is_text(sample) else None)
            )
        except (pa.ArrowException, TypeError, OverflowError, UnicodeError):
            pass  # The items are of several types.
    return np.fromiter(map(_hash_object, items), np.uint64, len(items))


def _is_text(value: object) -> bool:
    return isinstance(value, str | bytes)


def _hash_object(item: object) -> int:
    if isinstance(item, np.ndarray):
        return int(hashes(item[None])[0])
    return zlib.crc32(ascii(item).encode())


def _hash_arrow(array: pa.Array) -> Hashes:
    if array.type == pa.null() or pa.types.is_boolean(array.type):
        array = array.cast(pa.int64())
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        return hashes(array.fill_null(_NULL).to_numpy())
    text = array.cast(pa.large_binary())
    _, offsets, data = text.buffers()
    edges = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
    found = _hash_lists(np.frombuffer(data or b"", np.uint8), edges)
    if text.null_count:
        found[text.is_null().to_numpy(zero_copy_only=False)] = _NULL % _MODULUS
    return found


def _hash_lists(values: NDArray[Any], offsets: NDArray[Any]) -> Hashes:
    """Hashes ragged rows. Rows of one length are hashed together, as if they were a dense array."""
    width = math.prod(values.shape[1:])
    flat = values.reshape(-1)
    found = np.zeros(len(offsets) - 1, np.uint64)
    for length, rows in _group_by_value(np.diff(offsets)):
        if length * width:
            found[rows] = _hash_bytes(
                sliding_window_view(flat, length * width)[offsets[rows] * width]
            )
    return found


def _group_by_value(values: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Yields each distinct value with the indices at which it occurs."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, starts[1:]), strict=False)


def _hash_bytes(rows: NDArray[Any]) -> Hashes:
    """Hashes each row's bytes: each 32-bit word gets a 64-bit factor, and the products are added."""
    if not rows.size:
        return np.zeros(len(rows), np.uint64)
    data = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
    size = data.shape[1]
    factors = _mixed(np.arange(size // 4 + 4, dtype=np.uint64) + np.uint64(size))
    words = data[:, : size // 4 * 4].view(np.uint32)
    rest = data[:, size // 4 * 4 :]
    found: Hashes = np.einsum("ij,j->i", words, factors[: size // 4], dtype=np.uint64)
    for at in range(size % 4):
        found += rest[:, at] * factors[size // 4 + at]
    found += factors[-1]
    return found


def _salted(values: Hashes, name: str) -> Hashes:
    """Multiplies a column's hashes by a factor that depends on its name.

    The high bits are folded down first, since changes of the highest bit in two columns would
    cancel.
    """
    factor = _mixed(np.array([zlib.crc32(ascii(name).encode())], np.uint64)) | np.uint64(1)
    folded = values >> np.uint64(32)
    folded ^= values
    folded *= factor
    return folded


def _mixed(values: Hashes) -> Hashes:
    """Spreads each bit of a number over all bits, as the SplitMix64 generator does."""
    values = values.copy()
    values += np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    values ^= values >> np.uint64(31)
    return values
