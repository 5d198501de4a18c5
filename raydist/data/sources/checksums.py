"""Checksums of a source's rows: those that training reads anyway, or some in a pass of their own."""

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
from raydist.data.tasks import Handle, Note, Tasks, result_of
from raydist.recipe import rows
from raydist.recipe.rows import Checksum, Ranges

_PIECES_IN_TASK = 8
# A block's first row, and the ranges of it that are to be summed up.
_WantedRows = tuple[int, Ranges]


@dataclasses.dataclass(frozen=True)
class _TaskResult(Note):
    checksum: Checksum


class RunningChecksum:
    """The checksum of the rows that were read so far. The tasks that read them compute it."""

    def __init__(self, source: Source, known: Checksum) -> None:
        self._places = source.places
        self._known = known
        self._total = known
        self._asked: set[int] = set()
        self._results: list[Handle] = []
        self._later: list[Callable[[], Checksum]] = []

    def submit(
        self,
        tasks: Tasks,
        read: Callable[..., list[Columns]],
        inputs: Sequence[Handle],
        spans: Ranges,
    ) -> list[Handle]:
        """Starts a task that reads a block for each span, and returns those blocks."""
        wanted = self._take(spans)
        if not any(ranges for _, ranges in wanted):
            return tasks.submit(read, inputs, returns=len(spans))
        summing = functools.partial(_read_and_sum, read, self._places, wanted)
        *blocks, result = tasks.submit(summing, inputs, returns=len(spans) + 1)
        self._results.append(result)
        return blocks

    def add_later(self, spans: Ranges, blocks: Sequence[Columns]) -> None:
        """Takes blocks of this process. They are summed up on demand, so no first step waits."""
        self._later.append(functools.partial(_sum, self._places, self._take(spans), blocks))

    def total(self) -> Checksum:
        """Returns what is ready, which includes every row that a step has used."""
        while self._later:
            self._total += self._later.pop()()
        for result in list(self._results):
            # A task that fails is reported by the step that needs its rows.
            with contextlib.suppress(Exception):
                if result.wait(0):
                    self._total += result.get().checksum
                    self._results.remove(result)
        return self._total

    def _take(self, spans: Ranges) -> list[_WantedRows]:
        """A block that doesn't stay in memory is read in each epoch, and must count once."""
        wanted: list[_WantedRows] = [
            (start, [] if start in self._asked else self._known.missing(start, stop))
            for start, stop in spans
        ]
        self._asked.update(start for start, _ in spans)
        return wanted


def read_again(input: InputOptions, source: Source, tasks: Tasks, old: Checksum) -> Checksum:
    """Returns the checksum that the source has now, over the same ranges as `old`."""
    decoder = Decoder(source.kinds, dict(input.defaults or {}), to_transform=bool(input.transform))
    edges = [0, *itertools.accumulate(piece.rows for piece in source.pieces)]
    pairs = zip(source.pieces, itertools.pairwise(edges), strict=True)
    needed = [(piece, (span[0], old.covered(*span))) for piece, span in pairs if old.covered(*span)]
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
    places: Sequence[str], wanted: Sequence[_WantedRows], blocks: Sequence[Columns]
) -> Checksum:
    total = Checksum()
    for (first, ranges), block in zip(wanted, blocks, strict=True):
        if ranges:
            kept = [name for name in block if name not in places] or list(block)
            total += rows.checksum([(names.key(name), block[name]) for name in kept], first, ranges)
    return total


def _read_and_sum(
    read: Callable[..., list[Columns]],
    places: Sequence[str],
    wanted: Sequence[_WantedRows],
    *inputs: object,
) -> list[object]:
    blocks = read(*inputs)
    return [*blocks, _TaskResult(_sum(places, wanted, blocks))]


def _sum_pieces(
    decoder: Decoder,
    places: Sequence[str],
    reads: Sequence[tuple[PieceRead, _WantedRows]],
    *inputs: object,
) -> list[_TaskResult]:
    """Holds only one piece at a time."""
    total = Checksum()
    pending = iter(inputs)
    for read, wanted in reads:
        blocks = read_blocks(decoder, [read], *itertools.islice(pending, read.inputs))
        total += _sum(places, [wanted], blocks)
    return [_TaskResult(total)]
