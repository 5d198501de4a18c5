"""Computes the one global order of rows, in pure functions.

The row at each position of an epoch depends on the `Order` and the epoch alone. Checkpoints store
an `Order` and a position in it, so what these functions return must never change.
"""

import functools
from dataclasses import dataclass

import numpy as np

from raydist.data.columns import Array

WINDOW_BYTES = 64 << 20
WINDOW_ROWS = 1 << 20
WINDOW_BATCHES = 4
# Enough for a window of data that is sorted by label to hold all labels in fair shares.
CHUNKS_IN_WINDOW = 64
STRETCHES_IN_REGION = 32
# A stream's first step waits for a whole window, however slowly its rows come.
STREAM_WINDOW_ROWS = 1 << 18


@dataclass(frozen=True)
class Order:
    """Defines an order of `rows` rows. With `shuffle`, they are mixed at three scales.

    Stretches of `stretch_chunks` chunks are permuted, and taken `region_stretches` at a time as
    regions. The chunks of each region are permuted. Then the rows of each window are. So a window
    draws on a whole region, and only a region has to be in memory, however large the data is.

    A stream has no `rows`. Its first window has `chunk_rows`, and they grow up to `window_rows`.
    """

    rows: int
    shuffle: bool
    seed: int
    chunk_rows: int
    window_rows: int
    stretch_chunks: int = CHUNKS_IN_WINDOW
    region_stretches: int = STRETCHES_IN_REGION

    @property
    def is_stream(self) -> bool:
        return not self.rows and self.window_rows > 1

    def stream_window_rows(self, index: int) -> int:
        """Returns the size of a stream's window. Each is four times the last, up to the limit."""
        return min(self.chunk_rows << 2 * min(index, 32), self.window_rows)

    def in_window(self, epoch: int, index: int, rows: int) -> Array:
        """Returns the permutation of the `rows` rows of window number `index`."""
        return _permutation(rows, self.seed, epoch, 2 + index) if self.shuffle else np.arange(rows)

    def window_end(self, position: int) -> int:
        """Returns the position at which the window that contains `position` ends."""
        return min((position // self.window_rows + 1) * self.window_rows, self.rows)

    def region_end(self, epoch: int, position: int) -> int:
        """Returns the end of the last region that the window of `position` reaches into."""
        if not self.shuffle:
            size = self.chunk_rows * self.stretch_chunks * self.region_stretches
            return min(self.window_end(position) + size, self.rows)
        ends = _chunks(self, epoch)[2]
        return int(ends[np.searchsorted(ends, self.window_end(position))])

    def row_ids(self, epoch: int, start: int, stop: int) -> Array:
        """Returns the source's row numbers at the positions `start` to `stop` of an epoch."""
        if not self.shuffle or start >= stop:
            return np.arange(start, stop)
        size = self.window_rows
        first = start // size * size
        shuffled = [
            at + self.in_window(epoch, at // size, self.window_end(at) - at)
            for at in range(first, stop, size)
        ]
        places = np.concatenate(shuffled)[start - first : stop - first]
        sources, bounds, _ = _chunks(self, epoch)
        chunk = np.searchsorted(bounds, places, side="right") - 1
        return np.asarray(sources[chunk] + places - bounds[chunk])

    def spans(self, epoch: int, start: int, stop: int) -> list[tuple[int, int]]:
        """Returns ranges of rows that cover `row_ids(epoch, start, stop)`, without computing it."""
        if start >= stop:
            return []
        if not self.shuffle:
            return [(start, stop)]
        start = start // self.window_rows * self.window_rows
        stop = self.window_end(stop - 1)
        sources, bounds, _ = _chunks(self, epoch)
        first, last = np.searchsorted(bounds, [start, stop - 1], side="right") - 1
        return [
            (int(sources[i]), int(sources[i] + bounds[i + 1] - bounds[i]))
            for i in range(first, last + 1)
        ]


@dataclass(frozen=True)
class Cursor:
    """Marks the place of the next step: `position` rows of epoch number `epoch` are done.

    Where the order depends on the group, `workers` and `devices` say which group it was, and
    `position` moves by `batch_size` for each step. An `input_fn` has an order of no rows.

    Attributes:
        fingerprint: A checksum of the source's first rows, by which changed data is noticed.
            For a source that is read again to begin mid-epoch, it is of the epoch's rows so far.
    """

    order: Order
    batch_size: int
    epoch: int = 0
    position: int = 0
    shard: str = "data"
    workers: int = 0
    devices: int = 0
    fingerprint: int = 0


def plan_order(rows: int, row_bytes: int, batch_size: int, *, shuffle: bool, seed: int) -> Order:
    """Returns an order whose windows have about equal sizes and end where a batch does.

    A window fits `WINDOW_BYTES`, unless `WINDOW_BATCHES` batches are larger than that.
    """
    most = max(min(WINDOW_BYTES // row_bytes, WINDOW_ROWS), WINDOW_BATCHES * batch_size)
    windows = -(-rows // most)
    window_rows = -(-rows // (windows * batch_size)) * batch_size
    chunk_rows = max(most // CHUNKS_IN_WINDOW, 1)
    return Order(
        rows, shuffle, seed, chunk_rows, window_rows, CHUNKS_IN_WINDOW, STRETCHES_IN_REGION
    )


def plan_stream(row_bytes: int, batch_size: int, *, shuffle: bool, seed: int) -> Order:
    """Returns the order of a stream, in windows of whole batches.

    Without `shuffle` the first windows are short, so that training starts soon.
    """
    batches = max(min(WINDOW_BYTES // row_bytes, STREAM_WINDOW_ROWS) // batch_size, WINDOW_BATCHES)
    first = batches if shuffle else WINDOW_BATCHES
    return Order(0, shuffle, seed, first * batch_size, batches * batch_size)


@functools.lru_cache(maxsize=4)
def _chunks(order: Order, epoch: int) -> tuple[Array, Array, Array]:
    """Puts the chunks in this epoch's order.

    Returns each chunk's first row in the source, the positions of the boundaries between chunks,
    and the positions at which regions end.
    """
    # One window mixes all rows by itself, and then the chunk size makes no difference.
    size = order.rows if order.window_rows >= order.rows else order.chunk_rows
    chunks = _permutation(-(-order.rows // size), order.seed, epoch, 0)
    stretches = -(-len(chunks) // order.stretch_chunks)
    regions = -(-stretches // order.region_stretches)
    region_of = _permutation(stretches, order.seed, epoch, 1) % regions
    region = region_of[chunks // order.stretch_chunks]
    sources = size * chunks[np.argsort(region, kind="stable")]
    bounds = np.concatenate([[0], np.cumsum(np.minimum(size, order.rows - sources))])
    return sources, bounds, bounds[np.cumsum(np.bincount(region))]


def _permutation(count: int, seed: int, epoch: int, stream: int) -> Array:
    # NumPy keeps a bit generator's raw output stable across versions, but not its shuffles.
    keys = np.random.PCG64([seed, epoch, stream]).random_raw(count)
    return np.argsort(keys, kind="stable")
