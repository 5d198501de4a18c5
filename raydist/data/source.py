"""What every kind of source comes down to: counted pieces of rows that can be read one by one."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import pyarrow as pa

from raydist.data import columns as cols
from raydist.data import names
from raydist.data.columns import Columns
from raydist.data.decode import Decoder, Origin
from raydist.data.schema import Label
from raydist.data.tasks import Handle
from raydist.data.types import Kind

T = TypeVar("T")
Tables = list[tuple[Origin, pa.Table]]

# Small row groups and files are put together up to this size, since each object has a fixed cost.
PIECE_BYTES = 1 << 20
# What one task reads, at most, unless a single piece is larger.
TASK_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class FilePart:
    """Consecutive rows that can be read by themselves. `in_driver` rows need no task.

    Attributes:
        spans: Where its rows come from, and how many come from there.
        read: `read(names, limit, *inputs)` returns those of the columns that it has. With a `limit`
            it may stop after that many rows.
    """

    spans: Sequence[tuple[Origin, int]]
    read: Callable[..., Tables]
    inputs: Sequence[Handle] = ()
    in_driver: bool = False

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.spans)


@dataclasses.dataclass(frozen=True)
class KnownSchema:
    """A job's columns and classes, which a source that has to guess follows. Empty for a new job.

    Attributes:
        types: The job's columns, with their types where those are known.
        classes: By output, the labels in the order of their indices.
        reads_verbatim: Whether the job began under a release that took `NA` in text for a word, a
            note with a row's width for a row, and only an extension for a sign of an image. It
            goes on so, since it must keep its rows.
    """

    types: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    classes: Mapping[str, Sequence[Label]] = dataclasses.field(default_factory=dict)
    reads_verbatim: bool = False


@dataclasses.dataclass(frozen=True)
class MixedColumn:
    """A column that is text for some `cause`, with how many cells are numbers and how many not."""

    name: str
    origin: Origin
    row: int | None
    cause: str
    numbers: int
    others: int

    def __str__(self) -> str:
        return f"{self.origin.place(self.name, self.row)}: {self.cause}"


@dataclasses.dataclass(frozen=True)
class Guesses:
    """The `columns` that are stored as text, so that their types had to be guessed.

    Attributes:
        mixed: Those that were taken for text, though they have numbers.
        codes: Those that were taken for numbers, with a cell that so loses its leading zeros.
    """

    columns: frozenset[str] = frozenset()
    mixed: Mapping[str, MixedColumn] = dataclasses.field(default_factory=dict)
    codes: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Source:
    """An opened source.

    Attributes:
        files: The rows in each file, if there are files.
        left_out: The columns that are not read.
        places: The columns that only say where a row is stored, and so differ in a copy.
        warnings: About guesses other than those of types.
    """

    pieces: Sequence[FilePart]
    kinds: Mapping[str, Kind]
    where: str
    files: Sequence[int] | None = None
    guesses: Guesses = dataclasses.field(default_factory=Guesses)
    left_out: Sequence[str] = ()
    warnings: Sequence[str] = ()
    places: Sequence[str] = ()

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def locate(self, row: int) -> Origin:
        """The origin whose first row is `row` of the whole source."""
        origins, firsts = self._spans
        at = bisect.bisect_right(firsts, row) - 1
        return dataclasses.replace(origins[at], first_row=origins[at].first_row + row - firsts[at])

    @functools.cached_property
    def _spans(self) -> tuple[Sequence[Origin], list[int]]:
        origins, rows = zip(*(span for piece in self.pieces for span in piece.spans), strict=True)
        return origins, [0, *itertools.accumulate(rows)]


@dataclasses.dataclass(frozen=True)
class PieceRead:
    """A task's share of a piece: the `ranges` of rows to return, from so many `inputs`."""

    read: Callable[..., Tables]
    inputs: int
    ranges: Sequence[tuple[int, int]]
    limit: int | None = None


def read_blocks(decoder: Decoder, reads: Sequence[PieceRead], *inputs: object) -> list[Columns]:
    """A block for each range. `inputs` are those of all the pieces, end to end."""
    blocks = []
    pending = iter(inputs)
    for piece in reads:
        given = itertools.islice(pending, piece.inputs)
        columns = decoder(_head(piece.read(list(decoder.kinds), piece.limit, *given), piece.limit))
        blocks += [cols.select(columns, slice(*rows)) for rows in piece.ranges]
    return blocks


def _head(tables: Tables, limit: int | None) -> Tables:
    if limit is None:
        return tables
    kept = []
    for origin, table in tables:
        if limit > 0:
            kept.append((origin, table.slice(0, limit)))
        limit -= len(table)
    return kept


def pick(table: pa.Table, wanted: Sequence[str], where: str) -> pa.Table:
    """Those of the columns that the table has, under the names asked for."""
    found = names.match(wanted, table.column_names, where)
    return table.select(list(found.values())).rename_columns(list(found))


def pick_types(schema: pa.Schema, wanted: Sequence[str], where: str) -> dict[str, pa.DataType]:
    found = names.match(wanted, schema.names, where)
    return {name: schema.field(stored).type for name, stored in found.items()}


def bundled(items: Iterable[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Consecutive items, as many at a time as fit in `most`, and at least one."""
    bundle: list[T] = []
    used = 0
    for item in items:
        if bundle and used + size(item) > most:
            yield bundle
            bundle, used = [], 0
        bundle.append(item)
        used += size(item)
    if bundle:
        yield bundle


def cell_fix(name: str) -> str:
    """For a cell that should be a number."""
    return f"Fix the cell, or empty it and give a value for it: defaults={{{name!r}: ...}}."
