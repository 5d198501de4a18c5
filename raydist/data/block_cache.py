"""Caches a source's decoded rows, in blocks that are read when they are first needed."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence

from raydist.data.decode import Decoder
from raydist.data.sharding import Span
from raydist.data.source import TASK_BYTES, PieceRead, Source, bundled, read_blocks
from raydist.data.sources.checksums import RunningChecksum
from raydist.data.tasks import Handle, Tasks
from raydist.recipe.rows import Checksum

# Data up to this share of the object store is read once and kept. Larger data streams.
KEEP_SHARE = 0.3


class BlockCache:
    """Reads and decodes a source's blocks on demand, and caches their handles.

    A block is no larger than a chunk of the order, so a window fetches only what it uses.

    Attributes:
        keeps: Whether the whole source fits in the cache. If not, blocks are evicted after use.
        running: The checksum of the rows that were read, once `watch` has been called.
    """

    def __init__(
        self, source: Source, decoder: Decoder, tasks: Tasks, *, row_bytes: int, block_rows: int
    ) -> None:
        self._source = source
        self._pieces = source.pieces
        self._decoder = dataclasses.replace(decoder, packs_text=True)
        self._tasks = tasks
        self._task_rows = TASK_BYTES // row_bytes
        self.keeps = source.rows * row_bytes <= KEEP_SHARE * tasks.memory
        self._piece_firsts = [0, *itertools.accumulate(piece.rows for piece in source.pieces)]
        self._firsts = sorted({*self._piece_firsts, *range(0, source.rows, block_rows)})
        self._cached: dict[int, Handle] = {}
        self.running: RunningChecksum | None = None

    def watch(self, known: Checksum) -> None:
        """Starts to add rows to the checksum `known` as they are read, unless it covers them.

        Cached blocks that it doesn't cover are evicted, so that they are read again.
        """
        self.running = RunningChecksum(self._source, known)
        ends = dict(itertools.pairwise([*self._firsts, self._source.rows]))
        self._cached = {
            first: block
            for first, block in self._cached.items()
            if not known.missing(first, ends[first])
        }

    def fetch(self, spans: Sequence[Span], soon: Sequence[Span]) -> tuple[list[int], list[Handle]]:
        """Returns the first rows and the handles of the blocks that cover `spans`, in rising order.

        If the source doesn't fit in the cache, only the blocks that cover `soon` are kept or read.
        """
        return self._fetch(spans, None if self.keeps else self._covering(soon))

    def take(self, start: int, stop: int) -> list[Handle]:
        """Returns the handles of the blocks from `start` to `stop`, for a single pass in order.

        It keeps only the rest of the last piece, so that no piece is read twice.
        """
        piece_end = self._piece_firsts[bisect.bisect_left(self._piece_firsts, stop)]
        return self._fetch([(start, stop)], self._covering([(start, piece_end)]))[1]

    def _fetch(
        self, spans: Sequence[Span], wanted: set[int] | None
    ) -> tuple[list[int], list[Handle]]:
        """Implements `fetch`. It keeps and reads only the `wanted` blocks, or all with `None`."""
        needed = sorted(self._covering(spans))
        if wanted is not None:
            self._cached = {
                first: block for first, block in self._cached.items() if first in wanted
            }
        missing = set(needed) - self._cached.keys()
        pieces = sorted({bisect.bisect_right(self._piece_firsts, first) - 1 for first in missing})
        for indices in bundled(pieces, lambda index: self._pieces[index].rows, self._task_rows):
            self._read(indices, wanted)
        return needed, [self._cached[first] for first in needed]

    def _covering(self, spans: Sequence[Span]) -> set[int]:
        """Returns the first row of each block that overlaps one of the spans."""
        firsts = self._firsts
        found = set[int]()
        for start, stop in spans:
            low = bisect.bisect_right(firsts, start) - 1
            high = bisect.bisect_left(firsts, stop)
            found.update(firsts[low:high])
        return found

    def _read(self, indices: Sequence[int], wanted: set[int] | None) -> None:
        """Starts to read these pieces, and caches their `wanted` blocks, or all with `None`."""
        pieces = [self._pieces[index] for index in indices]
        reads = []
        spans = []
        for index, piece in zip(indices, pieces, strict=True):
            start, stop = self._piece_firsts[index : index + 2]
            bounds = [*sorted(self._covering([(start, stop)])), stop]
            ranges = [
                (low - start, high - start)
                for low, high in itertools.pairwise(bounds)
                if low not in self._cached and (wanted is None or low in wanted)
            ]
            reads.append(PieceRead(piece.read, len(piece.inputs), ranges))
            spans += [(start + low, start + high) for low, high in ranges]
        read = functools.partial(read_blocks, self._decoder, reads)
        if pieces[0].in_driver:
            blocks = read()
            handles = list(map(self._tasks.put, blocks))
            if self.running:
                self.running.add_later(spans, blocks)
        else:
            inputs = [handle for piece in pieces for handle in piece.inputs]
            if self.running:
                handles = self.running.submit(self._tasks, read, inputs, spans)
            else:
                handles = self._tasks.submit(read, inputs, returns=len(spans))
        self._cached.update(zip((first for first, _ in spans), handles, strict=True))
