"""Defines the interface of a file format's reader. A new format needs only `TableReader.read`."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import pyarrow as pa

from raydist.data import names, options
from raydist.data.csv import Csv
from raydist.data.decode import Origin
from raydist.data.options import InputOptions
from raydist.data.source import Guesses, KnownSchema
from raydist.data.sources.files import File
from raydist.errors import InputError

Details = TypeVar("Details")
Types = Mapping[str, pa.DataType]
Convert = Callable[[pa.Table], pa.Table]


@dataclasses.dataclass(frozen=True)
class ReadRequest:
    """Says which files of an `Input` to read, all of one format.

    Attributes:
        keep: More columns to read, which `predict` passes on.
        known: The job's columns and classes, which guide a format that has to guess types.
    """

    input: InputOptions
    format: str
    files: Sequence[File]
    keep: Sequence[str]
    known: KnownSchema

    @property
    def stated_types(self) -> Mapping[str, str]:
        """Returns the types that the user gave as `Csv(types=...)`, by column."""
        return (isinstance(self.input.source, Csv) and self.input.source.types) or {}

    @property
    def expected_names(self) -> list[str]:
        """Returns the column names that the options mention or that the job has used."""
        return [*options.named(self.input), *self.stated_types, *self.known.types]

    def no_rows(self) -> InputError:
        """Returns the error for a source whose files are all empty."""
        others = ", nor have the other files" if self.files[1:] else ""
        return InputError(f"{self.files[0].path} has no rows{others}.")


@dataclasses.dataclass(frozen=True)
class Header:
    """Holds the column names that the start of a file shows.

    Attributes:
        may_grow: Whether rows name their own columns, so that later rows may have more.
        is_whole: Whether all the file's rows were read to find the names.
        is_sorted: Whether the columns have no stored order, and so are sorted by name.
        lists: The names that are a `SequenceExample`'s feature lists.
        advice: What to add to the error if the user names a column that is not there.
    """

    names: Sequence[str]
    may_grow: bool = False
    is_whole: bool = False
    is_sorted: bool = False
    lists: frozenset[str] = frozenset()
    advice: str = ""


@dataclasses.dataclass(frozen=True)
class Summary(Generic[Details]):
    """Describes one parsed table to the driver, while its rows stay in the object store.

    Attributes:
        columns: All columns that its rows have, whether or not they were read.
        details: Whatever `Reader.infer` needs to know.
        warnings: Warnings by topic. Only the source's first warning on each topic is shown.
    """

    origin: Origin
    rows: int
    columns: Sequence[str]
    details: Details
    warnings: Mapping[str, str | None] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Inferred:
    """Holds the column types that a reader has inferred from all files.

    Attributes:
        types: The types of the columns, by file or by part of a file.
        converters: By file, a function that gives a parsed table those types, if it lacks them.
        guesses: What was guessed about the columns that are stored as text.
    """

    types: Mapping[str, Types]
    converters: Mapping[str, Convert] = dataclasses.field(default_factory=dict)
    guesses: Guesses = dataclasses.field(default_factory=Guesses)


class Reader(abc.ABC, Generic[Details]):
    """Reads the files of one format from start to end.

    Every task gets a copy of the reader, so it should hold little.
    """

    def __init__(self, request: ReadRequest) -> None:
        self.format = request.format

    @abc.abstractmethod
    def peek(self, file: File) -> Header:
        """Returns the column names at the start of a file.

        It runs on the driver, so that a wrong name is reported before any task starts.
        """

    @abc.abstractmethod
    def parse(
        self, file: File, wanted: Sequence[str]
    ) -> Iterator[tuple[pa.Table, Summary[Details]]]:
        """Yields the `wanted` columns, a few megabytes at a time. It runs in a task."""

    @abc.abstractmethod
    def infer(self, summaries: Sequence[Summary[Details]]) -> Inferred:
        """Decides the columns' types. It runs on the driver, once all files are parsed."""


class TableReader(Reader[Types]):
    """Reads a format that stores its columns' types. A subclass defines `read`."""

    def read(self, file: File) -> Iterator[pa.Table]:
        """Yields the file's rows in order, with all their columns, a few megabytes at a time."""
        raise NotImplementedError

    def peek(self, file: File) -> Header:
        with file.reading(self.format, Exception):
            return Header(next((table.column_names for table in self.read(file)), []))

    def parse(self, file: File, wanted: Sequence[str]) -> Iterator[tuple[pa.Table, Summary[Types]]]:
        with file.reading(self.format, Exception):
            yield from (self.select(table, wanted, file) for table in self.read(file))

    def select(
        self, table: pa.Table, wanted: Sequence[str], file: File, **warnings: str | None
    ) -> tuple[pa.Table, Summary[Types]]:
        """Returns a table's `wanted` columns and its summary. A column that it lacks is all null."""
        found = names.match(wanted, table.column_names, file.path)
        nulls = pa.nulls(len(table))
        columns = {name: table[found[name]] if name in found else nulls for name in wanted}
        types = {name: column.type for name, column in columns.items()}
        origin = Origin(file.path, counting=" (from 0)")
        return pa.table(columns), Summary(origin, len(table), table.column_names, types, warnings)

    def infer(self, summaries: Sequence[Summary[Types]]) -> Inferred:
        def place(origin: Origin) -> str:
            return origin.where + (f" from row {origin.first_row}" if origin.first_row else "")

        return Inferred({place(summary.origin): summary.details for summary in summaries})
