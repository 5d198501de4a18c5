"""Regroups the blocks of a stream's epoch into windows, and decodes and shuffles each in a task.

The windows depend only on row counts, and not on where the Dataset's blocks end.
"""

import collections
import dataclasses
import functools
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydist.data import columns as cols
from raydist.data import sharding
from raydist.data.columns import Array, Columns, Ragged
from raydist.data.dataset import no_full_batch
from raydist.data.decode import Decoder
from raydist.data.executor.dataset_run import DatasetBlock, DatasetRun, nondeterminism_error
from raydist.data.order import WINDOW_BATCHES, Cursor
from raydist.data.sources.dataset import read_block
from raydist.data.split import SEGMENT_BYTES, Batches
from raydist.data.tasks import Handle, SmallResult, Tasks, result_of
from raydist.errors import InputError


@dataclasses.dataclass(frozen=True)
class _WindowChecksum(SmallResult):
    """Carries the checksum of one window's rows to the driver."""

    checksum: int


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Holds some batches of a window, in training order. `ids` number the epoch's rows."""

    ids: Array
    columns: Columns


def make_window(
    decoder: Decoder,
    start: Cursor,
    index: int,
    rows: int,
    places: Sequence[tuple[int, int]],
    ranges: Sequence[tuple[int, int]],
    *blocks: Any,
) -> list[_WindowChecksum | Chunk]:
    """Decodes the window of `rows` rows from `start`, and puts them in order, as a task.

    Returns their checksum, and a chunk for each of the `ranges` of positions. `places` has each
    block's first row and its row count.
    """
    first = start.position
    names = list(decoder.kinds)
    tables = []
    for block, (begin, count) in zip(blocks, places, strict=True):
        if len(block) != count:
            raise nondeterminism_error()
        tables += read_block(block, begin, max(first - begin, 0), first + rows - begin, names)
    columns = decoder(tables)
    check = _WindowChecksum(checksum(columns))
    order = start.order.in_window(start.epoch, index, rows)
    picks = (order[low - first : high - first] for low, high in ranges)
    return [check, *(Chunk(first + at, cols.select(columns, at)) for at in picks)]


def batches_of(start: Cursor, offset: int, sizes: Array, workers: int, chunk: Chunk) -> Batches:
    """Returns batches of the given `sizes`, from row `offset` of a chunk."""
    rows = slice(offset, offset + int(sizes.sum()))
    owned = sharding.split(sizes, workers)
    return Batches(start, owned, chunk.ids[rows], cols.select(chunk.columns, rows))


def checksum(columns: Columns) -> int:
    """Returns a checksum of the values and their order, whatever blocks they came in.

    Checkpoints store it, so it must never change.
    """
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


class WindowChecksums:
    """Keeps the running checksum of an epoch's rows, as of the end of each window."""

    def __init__(self) -> None:
        self.totals: list[int] = []
        self.coming: collections.deque[Handle] = collections.deque()

    def through(self, index: int) -> int:
        """Waits for the windows up to and including `index`, and returns their checksum."""
        while len(self.totals) <= index:
            check = result_of(self.coming[0], "the Dataset's rows to be checked")
            before = self.totals[-1] if self.totals else 0
            self.totals.append(zlib.crc32(check.checksum.to_bytes(4, "little"), before))
            self.coming.popleft()
        return self.totals[index]


@dataclasses.dataclass(frozen=True)
class Window:
    """Covers the positions from `start` to `stop`, in chunks of `(start, stop, handle)`."""

    start: Cursor
    stop: int
    index: int
    is_last: bool
    chunks: Sequence[tuple[int, int, Handle]]
    checksums: WindowChecksums


class PendingBlocks:
    """Holds a run of the Dataset, and the blocks that have arrived and are not used up yet.

    Attributes:
        rows: How many rows have arrived in all.
        queue: The blocks, each paired with the number of its first row.
    """

    def __init__(self, run: DatasetRun) -> None:
        self.run = run
        self.rows = 0
        self.queue: collections.deque[tuple[int, DatasetBlock]] = collections.deque()
        weakref.finalize(self, run.close, wait=False)

    def wait_for_rows(self, rows: int, seconds: float) -> bool:
        """Waits up to `seconds`. Returns whether so many rows have arrived, or all there are."""
        while self.rows < rows and (block := self.run.take(seconds)):
            self.queue.append((self.rows, block))
            self.rows += block[1]
            seconds = 0
        return self.rows >= rows or self.run.is_used_up

    def drop_before(self, row: int) -> None:
        """Drops the blocks whose rows all come before this one."""
        while self.queue:
            first, (_, rows) = self.queue[0]
            if first + rows > row:
                break
            self.queue.popleft()


@dataclasses.dataclass
class Epoch:
    """Cuts an epoch into one window after another. Those before `start` only get a checksum."""

    blocks: PendingBlocks
    start: Cursor
    decoder: Decoder
    tasks: Tasks
    row_bytes: int
    drop_remainder: bool
    position: int = 0
    index: int = 0
    is_over: bool = False
    checksums: WindowChecksums = dataclasses.field(default_factory=WindowChecksums)

    def cut(self, seconds: float) -> Window | None:
        """Starts the next window's task and returns the window, or `None` if its rows are late."""
        first = self.position
        batch = self.start.batch_size
        blocks = self.blocks
        end = first + self.start.order.stream_window_rows(self.index)
        # It must be known whether another step follows, since the last one ends the epoch.
        beyond = end + (batch if self.drop_remainder else 1)
        if not blocks.wait_for_rows(beyond, seconds):
            return None
        is_last = blocks.rows < beyond
        end = blocks.rows if is_last else end
        stop = end - end % batch if self.drop_remainder else end
        if stop == 0:
            raise no_full_batch(end, batch) if end else InputError("The Dataset has no rows.")
        each = max(SEGMENT_BYTES // (self.row_bytes * batch), WINDOW_BATCHES) * batch
        ranges = [(at, min(at + each, stop)) for at in range(first, stop, each)]
        ranges = [(low, high) for low, high in ranges if high > self.start.position]
        used = [(begin, block) for begin, block in blocks.queue if begin < end]
        start = dataclasses.replace(self.start, position=first)
        places = [(begin, rows) for begin, (_, rows) in used]
        make = functools.partial(
            make_window, self.decoder, start, self.index, end - first, places, ranges
        )
        inputs = [stored for _, (stored, _) in used]
        check, *handles = self.tasks.submit(make, inputs, returns=1 + len(ranges))
        self.checksums.coming.append(check)
        blocks.drop_before(end)
        chunks = [(*bounds, handle) for bounds, handle in zip(ranges, handles, strict=True)]
        window = Window(start, stop, self.index, is_last, chunks, self.checksums)
        self.position = end
        self.index += 1
        self.is_over = is_last
        return window
