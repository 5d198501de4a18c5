"""An opened `Input`: its rows are read when first needed, and then kept."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence

from raydist.data import columns as cols
from raydist.data.input import Input, build_layout
from raydist.data.order import Cursor, plan_order
from raydist.data.source import Source, read_blocks
from raydist.data.tasks import Handle, Tasks
from raydist.errors import InputError


class Feed:
    """Keeps rows in blocks no larger than a chunk, so that a window fetches only what it uses."""

    def __init__(
        self, input: Input, batch_size: int, source: Source, seed: int, tasks: Callable[[], Tasks]
    ) -> None:
        rows = source.rows
        self.layout = build_layout(input, cols.describe(source.sample))
        self.sample = source.sample
        self.epoch_rows = rows - rows % batch_size if input.drop_remainder else rows
        self.drop_remainder = input.drop_remainder
        if self.epoch_rows == 0:
            raise InputError(
                f"drop_remainder=True leaves nothing: batch_size is {batch_size}, and there are "
                f"only {rows} rows. Lower batch_size, or set drop_remainder=False."
            )
        row_bytes = cols.row_bytes(source.sample)
        order = plan_order(rows, row_bytes, batch_size, shuffle=input.shuffle, seed=seed)
        self.start = Cursor(order, batch_size)
        self._make_tasks = tasks
        self._pieces = source.pieces
        self._piece_firsts = [0, *itertools.accumulate(piece.rows for piece in source.pieces)]
        # A single window needs every row at once, so nothing is gained by cutting it up.
        chunks = range(0, rows, order.chunk_rows) if order.window_rows < rows else ()
        self._block_firsts = sorted({*self._piece_firsts, *chunks})
        self._blocks: dict[int, Handle] = {}

    @functools.cached_property
    def tasks(self) -> Tasks:
        return self._make_tasks()

    def epoch_end(self, cursor: Cursor) -> int:
        """The position at which the cursor's epoch ends."""
        rows = cursor.order.rows
        return rows - (rows - cursor.position) % cursor.batch_size if self.drop_remainder else rows

    def blocks(self, spans: Sequence[tuple[int, int]]) -> tuple[list[int], list[Handle]]:
        """The blocks that cover the ranges of rows, in rising order, and the first row of each."""
        firsts = sorted({first for span in spans for first in self._firsts_covering(*span)})
        for first in firsts:
            if first not in self._blocks:
                self._read(bisect.bisect_right(self._piece_firsts, first) - 1)
        return firsts, [self._blocks[first] for first in firsts]

    def _firsts_covering(self, start: int, stop: int) -> list[int]:
        firsts = self._block_firsts
        return firsts[bisect.bisect_right(firsts, start) - 1 : bisect.bisect_left(firsts, stop)]

    def _read(self, index: int) -> None:
        piece = self._pieces[index]
        start, stop = self._piece_firsts[index : index + 2]
        firsts = self._firsts_covering(start, stop)
        read = functools.partial(read_blocks, piece.read, [at - start for at in (*firsts, stop)])
        if piece.in_driver:
            handles = [self.tasks.put(block) for block in read()]
        else:
            handles = self.tasks.submit(read, piece.inputs, returns=len(firsts), queued=True)
        self._blocks.update(zip(firsts, handles, strict=True))
