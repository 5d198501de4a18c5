"""Computes checksums of a source's rows, as training reads them or in a separate pass."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

from raydist.data import names
from raydist.data.columns import Columns
from raydist.data.decode import Decoder
from raydist.data.options import InputOptions
from raydist.data.source import PieceRead, Source, bundled, read_blocks
from raydist.data.tasks import Handle, SmallResult, Tasks, result_of
from raydist.recipe import rows
from raydist.recipe.rows import Checksum, Ranges

_PIECES_IN_TASK = 8
# A block's first row, and the ranges of it that the checksum is to cover.
_WantedRows = tuple[int, Ranges]


@dataclasses.dataclass(frozen=True)
class _TaskResult(SmallResult):
    """Carries the checksum that a task has computed back to the driver."""

    checksum: Checksum


class RunningChecksum:
    """Accumulates the checksum of the rows read so far, from the tasks that read them."""

    def __init__(self, source: Source, known: Checksum) -> None:
        self._path_columns = source.places
        self._known = known
        self._total = known
        self._claimed_starts: set[int] = set()
        self._results: list[Handle] = []
        self._deferred: list[Callable[[], Checksum]] = []

    def submit(
        self,
        tasks: Tasks,
        read: Callable[..., list[Columns]],
        inputs: Sequence[Handle],
        spans: Ranges,
    ) -> list[Handle]:
        """Starts a task that reads a block for each span, and returns the blocks' handles.

        The task also computes the checksum of those rows that are not yet covered.
        """
        wanted = self._claim(spans)
        if not any(ranges for _, ranges in wanted):
            return tasks.submit(read, inputs, returns=len(spans))
        summing = functools.partial(_read_and_sum, read, self._path_columns, wanted)
        *blocks, result = tasks.submit(summing, inputs, returns=len(spans) + 1)
        self._results.append(result)
        return blocks

    def add_later(self, spans: Ranges, blocks: Sequence[Columns]) -> None:
        """Adds blocks that are in this process.

        Their checksum is computed by `total`, so that the first step doesn't wait for it.
        """
        self._deferred.append(
            functools.partial(_sum, self._path_columns, self._claim(spans), blocks)
        )

    def total(self) -> Checksum:
        """Returns the checksum of the finished reads, which covers every row that a step has used."""
        while self._deferred:
            self._total += self._deferred.pop()()
        for result in list(self._results):
            # A task that fails is reported by the step that needs its rows.
            with contextlib.suppress(Exception):
                if result.wait(0):
                    self._total += result.get().checksum
                    self._results.remove(result)
        return self._total

    def _claim(self, spans: Ranges) -> list[_WantedRows]:
        """Returns the ranges of each span that still need a checksum, and marks the spans as done.

        A block that doesn't stay in memory is read again in each epoch, but must count once.
        """
        wanted: list[_WantedRows] = [
            (start, [] if start in self._claimed_starts else self._known.missing(start, stop))
            for start, stop in spans
        ]
        self._claimed_starts.update(start for start, _ in spans)
        return wanted


def read_again(input: InputOptions, source: Source, tasks: Tasks, old: Checksum) -> Checksum:
    """Reads the ranges of rows that `old` covers, and returns the checksum that they have now."""
    decoder = Decoder(source.kinds, dict(input.defaults or {}), to_transform=bool(input.transform))
    edges = [0, *itertools.accumulate(piece.rows for piece in source.pieces)]
    needed = []
    for piece, (start, stop) in zip(source.pieces, itertools.pairwise(edges), strict=True):
        if ranges := old.covered(start, stop):
            needed.append((piece, (start, ranges)))
    total = Checksum()
    results = []
    for group in bundled(needed, lambda _: 1, _PIECES_IN_TASK):
        reads = [(PieceRead(x.read, len(x.inputs), [(0, x.rows)]), wanted) for x, wanted in group]
        compute = functools.partial(_sum_pieces, decoder, source.places, reads)
        if group[0][0].in_driver:
            total += compute()[0].checksum
        else:
            inputs = [handle for piece, _ in group for handle in piece.inputs]
            results += tasks.submit(compute, inputs, returns=1)
    what = f"{source.where} to be compared with the rows that the job has read"
    return sum((result_of(result, what).checksum for result in results), total)


def _sum(
    path_columns: Sequence[str], wanted: Sequence[_WantedRows], blocks: Sequence[Columns]
) -> Checksum:
    """Returns the checksum of the wanted rows.

    Columns of file paths are left out unless there are no others, since they differ in a copy of
    the data.
    """
    total = Checksum()
    for (first, ranges), block in zip(wanted, blocks, strict=True):
        if ranges:
            kept = [name for name in block if name not in path_columns] or list(block)
            total += rows.checksum([(names.key(name), block[name]) for name in kept], first, ranges)
    return total


def _read_and_sum(
    read: Callable[..., list[Columns]],
    path_columns: Sequence[str],
    wanted: Sequence[_WantedRows],
    *inputs: object,
) -> list[object]:
    blocks = read(*inputs)
    return [*blocks, _TaskResult(_sum(path_columns, wanted, blocks))]


def _sum_pieces(
    decoder: Decoder,
    path_columns: Sequence[str],
    reads: Sequence[tuple[PieceRead, _WantedRows]],
    *inputs: object,
) -> list[_TaskResult]:
    """Reads pieces and returns their checksum, with only one piece in memory at a time."""
    total = Checksum()
    pending = iter(inputs)
    for read, wanted in reads:
        blocks = read_blocks(decoder, [read], *itertools.islice(pending, read.inputs))
        total += _sum(path_columns, [wanted], blocks)
    return [_TaskResult(total)]
