"""One epoch of a stream: the Dataset's blocks, regrouped into windows by their row counts alone."""

import collections
import dataclasses
import functools
import weakref
import zlib
from collections.abc import Sequence

from raydist.data.decode import Decoder
from raydist.data.executor.blocks import DatasetBlock, DatasetRun
from raydist.data.order import WINDOW_BATCHES, Cursor
from raydist.data.split import SEGMENT_BYTES
from raydist.data.streams import tasks as stream_tasks
from raydist.data.tasks import Handle, Tasks, result_of
from raydist.errors import InputError


class WindowChecksums:
    """Of an epoch's rows, up to the end of each window."""

    def __init__(self) -> None:
        self.totals: list[int] = []
        self.coming: collections.deque[Handle] = collections.deque()

    def through(self, index: int) -> int:
        while len(self.totals) <= index:
            check = result_of(self.coming[0], "the Dataset's rows to be checked")
            before = self.totals[-1] if self.totals else 0
            self.totals.append(zlib.crc32(check.checksum.to_bytes(4, "little"), before))
            self.coming.popleft()
        return self.totals[index]


@dataclasses.dataclass(frozen=True)
class Window:
    """The positions from `start` to `stop`, as chunks with their own first and last positions."""

    start: Cursor
    stop: int
    index: int
    is_last: bool
    chunks: Sequence[tuple[int, int, Handle]]
    checksums: WindowChecksums


class PendingBlocks:
    """A run of the Dataset, and those of its blocks that have come and are not used up."""

    def __init__(self, run: DatasetRun) -> None:
        self.run = run
        self.rows = 0
        self.held: collections.deque[tuple[int, DatasetBlock]] = collections.deque()
        weakref.finalize(self, run.close, wait=False)

    def reach(self, rows: int, seconds: float) -> bool:
        """Whether there are so many rows now, or all that there will be."""
        while self.rows < rows and (block := self.run.take(seconds)):
            self.held.append((self.rows, block))
            self.rows = self.rows + block[1]
            seconds = 0
        return self.rows >= rows or self.run.is_used_up


@dataclasses.dataclass
class Epoch:
    """Cuts one window after another. Those before `start` are only checked."""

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
        """The next one, if its rows come in time."""
        first = self.position
        batch = self.start.batch_size
        blocks = self.blocks
        end = first + self.start.order.stream_window_rows(self.index)
        # It must be known whether another step follows, since the last one ends the epoch.
        beyond = end + (batch if self.drop_remainder else 1)
        if not blocks.reach(beyond, seconds):
            return None
        is_last = blocks.rows < beyond
        end = blocks.rows if is_last else end
        stop = end - end % batch * self.drop_remainder
        if stop == 0:
            raise too_few(end, batch)
        each = max(SEGMENT_BYTES // (self.row_bytes * batch), WINDOW_BATCHES) * batch
        cuts = [(at, min(at + each, stop)) for at in range(first, stop, each)]
        cuts = [(low, high) for low, high in cuts if high > self.start.position]
        used = [(begin, block) for begin, block in blocks.held if begin < end]
        start = dataclasses.replace(self.start, position=first)
        places = [(begin, rows) for begin, (_, rows) in used]
        make = functools.partial(
            stream_tasks.make_window, self.decoder, start, self.index, end - first, places, cuts
        )
        inputs = [stored for _, (stored, _) in used]
        check, *handles = self.tasks.submit(make, inputs, returns=1 + len(cuts))
        self.checksums.coming.append(check)
        while blocks.held and blocks.held[0][0] + blocks.held[0][1][1] <= end:
            blocks.held.popleft()
        chunks = [(*bounds, handle) for bounds, handle in zip(cuts, handles, strict=True)]
        window = Window(start, stop, self.index, is_last, chunks, self.checksums)
        self.position = end
        self.index = self.index + 1
        self.is_over = is_last
        return window


def too_few(rows: int, batch_size: int) -> InputError:
    if not rows:
        return InputError("The Dataset has no rows.")
    return InputError(
        f"drop_remainder=True leaves nothing: batch_size is {batch_size}, and there are only "
        f"{rows} rows. Lower batch_size, or set drop_remainder=False."
    )
