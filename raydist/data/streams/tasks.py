"""What a stream's tasks do: put a window's rows in order, and cut spans from them."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydist.data import columns as cols
from raydist.data import sharding
from raydist.data.columns import Array, Columns, Ragged
from raydist.data.decode import Decoder
from raydist.data.executor.attempts import remade
from raydist.data.order import Cursor
from raydist.data.sources.dataset import read_block
from raydist.data.split import Batches
from raydist.data.tasks import Note


@dataclasses.dataclass(frozen=True)
class Check(Note):
    """The checksum of a window's rows."""

    checksum: int


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Some batches of a window, in the order of training. `ids` count the epoch's rows."""

    ids: Array
    columns: Columns


def make_window(
    decoder: Decoder,
    start: Cursor,
    index: int,
    rows: int,
    places: Sequence[tuple[int, int]],
    cuts: Sequence[tuple[int, int]],
    *blocks: Any,
) -> list[Check | Chunk]:
    """The check of the `rows` from `start`, and a chunk for each of the `cuts` of positions.

    `places` are each block's first row and its row count.
    """
    first = start.position
    names = list(decoder.kinds)
    tables = []
    for block, (begin, count) in zip(blocks, places, strict=True):
        if len(block) != count:
            raise remade()
        tables += read_block(block, begin, max(first - begin, 0), first + rows - begin, names)
    columns = decoder(tables)
    check = Check(checksum(columns))
    order = start.order.in_window(start.epoch, index, rows)
    picks = (order[low - first : high - first] for low, high in cuts)
    return [check, *(Chunk(first + at, cols.select(columns, at)) for at in picks)]


def span_of(start: Cursor, offset: int, sizes: Array, workers: int, chunk: Chunk) -> Batches:
    rows = slice(offset, offset + int(sizes.sum()))
    owned = sharding.split(sizes, workers)
    return Batches(start, owned, chunk.ids[rows], cols.select(chunk.columns, rows))


def checksum(columns: Columns) -> int:
    """Of the values and their order, whatever blocks they came in. Checkpoints store it."""
    total = 0
    for name in sorted(columns):
        column: Any = columns[name]
        if isinstance(column, pa.Array):
            _, ends, data = column.buffers()
            offsets = np.frombuffer(ends, np.int64)[column.offset :][: len(column) + 1]
            column = Ragged(np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets)
        elif isinstance(column, np.ndarray) and column.ndim > 1:
            column = cols.as_ragged(column)
        if isinstance(column, Ragged):
            total = _add(total, column.lengths.astype(np.int64))
        total = _add(total, cols.flat(column))
    return total


def _add(total: int, value: object) -> int:
    if not isinstance(value, np.ndarray):
        return zlib.crc32(value if isinstance(value, bytes) else repr(value).encode(), total)
    if value.dtype != object:
        return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data, total)
    for item in value.ravel():
        total = _add(total, item)
    return total
