"""Describes any opened source as counted pieces of rows, which can be read one by one."""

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
    """A piece is consecutive rows that can be read by themselves.

    Attributes:
        spans: Each origin of its rows, with the number of rows from there.
        read: `read(names, limit, *inputs)` returns the named columns that the piece has. With a
            `limit` it may stop after that many rows.
        inputs: The stored values that `read` needs, such as a Dataset's block.
        in_driver: Whether the rows are in the driver's memory, so that reading needs no task.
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
    """Holds a job's columns and classes, which guide a source's guesses. A new job's is empty.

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
    """Describes a column that is read as text for some `cause`, though it has numbers.

    `numbers` counts the cells that are numbers, and `others` the rest.
    """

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
    """Records the `columns` that are stored as text, so that their types had to be guessed.

    Attributes:
        mixed: The columns that were taken for text, though they have numbers.
        codes: The columns that were taken for numbers, each with a cell that loses leading zeros.
    """

    columns: frozenset[str] = frozenset()
    mixed: Mapping[str, MixedColumn] = dataclasses.field(default_factory=dict)
    codes: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Source:
    """Describes an opened source: its pieces, and the kinds of its columns.

    Attributes:
        where: The source's name in messages.
        files: The row count of each file, if there are files.
        left_out: The columns that are not read.
        places: The columns that only say where a row is stored, and so differ in a copy.
        warnings: Warnings about guesses, other than the guesses of types.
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
        """Returns the origin of a row of the whole source, with that row as its `first_row`."""
        origins, firsts = self._spans
        at = bisect.bisect_right(firsts, row) - 1
        return dataclasses.replace(origins[at], first_row=origins[at].first_row + row - firsts[at])

    @functools.cached_property
    def _spans(self) -> tuple[Sequence[Origin], list[int]]:
        origins, rows = zip(*(span for piece in self.pieces for span in piece.spans), strict=True)
        return origins, [0, *itertools.accumulate(rows)]


@dataclasses.dataclass(frozen=True)
class PieceRead:
    """Tells a task which `ranges` of a piece's rows to return, and how many `inputs` it takes."""

    read: Callable[..., Tables]
    inputs: int
    ranges: Sequence[tuple[int, int]]
    limit: int | None = None


def read_blocks(decoder: Decoder, reads: Sequence[PieceRead], *inputs: object) -> list[Columns]:
    """Reads and decodes a block for each range. `inputs` are all the pieces' inputs, in order."""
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
    """Returns the wanted columns that the table has, renamed to the names asked for."""
    found = names.match(wanted, table.column_names, where)
    return table.select(list(found.values())).rename_columns(list(found))


def pick_types(schema: pa.Schema, wanted: Sequence[str], where: str) -> dict[str, pa.DataType]:
    """Returns the types of the wanted columns that the schema has, by the names asked for."""
    found = names.match(wanted, schema.names, where)
    return {name: schema.field(stored).type for name, stored in found.items()}


def bundled(items: Iterable[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """Yields lists of consecutive items whose sizes add up to at most `most`, or of one item."""
    bundle: list[T] = []
    used = 0
    for item in items:
        if bundle and used + size(item) > most:
            yield bundle
            bundle = []
            used = 0
        bundle.append(item)
        used += size(item)
    if bundle:
        yield bundle


def cell_fix(name: str) -> str:
    """Returns the advice for a cell that should be a number."""
    return f"Fix the cell, or empty it and give a value for it: defaults={{{name!r}: ...}}."
