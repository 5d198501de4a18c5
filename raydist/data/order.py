"""The one global order of rows, as pure functions.

The row at each position of an epoch depends on the `Order` and the epoch alone. Checkpoints store
an `Order` and a position in it, so what these functions return must never change.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

WINDOW_BYTES = 256 << 20
WINDOW_ROWS = 1 << 21
# Enough for a window of data that is sorted by label to hold all labels in fair shares.
CHUNKS_IN_WINDOW = 256


@dataclass(frozen=True)
class Order:
    """With `shuffle`, chunks of rows are permuted, and then the rows of each window are."""

    rows: int
    shuffle: bool
    seed: int
    chunk_rows: int
    window_rows: int

    def window_end(self, position: int) -> int:
        return min((position // self.window_rows + 1) * self.window_rows, self.rows)

    def row_ids(self, epoch: int, start: int, stop: int) -> NDArray[Any]:
        """The rows at positions `start` to `stop` of an epoch."""
        if not self.shuffle:
            return np.arange(start, stop)
        first = start // self.window_rows * self.window_rows
        shuffled = [
            at
            + _permutation(self.window_end(at) - at, self.seed, epoch, 1 + at // self.window_rows)
            for at in range(first, stop, self.window_rows)
        ]
        places = np.concatenate(shuffled)[start - first : stop - first]
        sources, bounds = self._chunks(epoch)
        chunk = np.searchsorted(bounds, places, side="right") - 1
        return np.asarray(sources[chunk] + places - bounds[chunk])

    def spans(self, epoch: int, start: int, stop: int) -> list[tuple[int, int]]:
        """Ranges of rows that hold all of `row_ids(epoch, start, stop)`, without listing those."""
        if not self.shuffle:
            return [(start, stop)]
        start, stop = start // self.window_rows * self.window_rows, self.window_end(stop - 1)
        sources, bounds = self._chunks(epoch)
        first, last = np.searchsorted(bounds, [start, stop - 1], side="right") - 1
        return [
            (int(sources[i]), int(sources[i] + bounds[i + 1] - bounds[i]))
            for i in range(first, last + 1)
        ]

    def _chunks(self, epoch: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Each chunk's first row, in this epoch's order, and the places between the chunks."""
        # One window mixes all rows by itself, and then the chunk size makes no difference.
        size = self.rows if self.window_rows >= self.rows else self.chunk_rows
        sources = size * _permutation(-(-self.rows // size), self.seed, epoch, 0)
        return sources, np.concatenate([[0], np.cumsum(np.minimum(size, self.rows - sources))])


@dataclass(frozen=True)
class Cursor:
    """The next row to use: `position` rows of epoch number `epoch` are done."""

    order: Order
    batch_size: int
    epoch: int = 0
    position: int = 0


def plan_order(rows: int, row_bytes: int, batch_size: int, *, shuffle: bool, seed: int) -> Order:
    """Windows of about equal size that fit `WINDOW_BYTES` and end where a batch does."""
    most = max(min(WINDOW_BYTES // max(row_bytes, 1), WINDOW_ROWS), 1)
    windows = -(-rows // most)
    window_rows = -(-rows // (windows * batch_size)) * batch_size
    return Order(rows, shuffle, seed, max(most // CHUNKS_IN_WINDOW, 1), window_rows)


def _permutation(count: int, seed: int, epoch: int, stream: int) -> NDArray[Any]:
    # NumPy keeps a bit generator's raw output stable across versions, but not its shuffles.
    keys = np.random.PCG64([seed, epoch, stream]).random_raw(count)
    return np.argsort(keys, kind="stable")
