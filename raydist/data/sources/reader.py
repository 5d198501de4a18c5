"""The interface of a file format's reader. A new format needs `TableReader.read` alone."""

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
    """The files of an `Input`, all of one `format`. `keep` names more columns, for `predict`."""

    input: InputOptions
    format: str
    files: Sequence[File]
    keep: Sequence[str]
    known: KnownSchema

    @property
    def stated_types(self) -> Mapping[str, str]:
        return (isinstance(self.input.source, Csv) and self.input.source.types) or {}

    @property
    def expected_names(self) -> list[str]:
        return [*options.named(self.input), *self.stated_types, *self.known.types]

    def no_rows(self) -> InputError:
        others = ", nor have the other files" if self.files[1:] else ""
        return InputError(f"{self.files[0].path} has no rows{others}.")


@dataclasses.dataclass(frozen=True)
class Header:
    """The column names that the start of a file shows.

    Attributes:
        may_grow: Whether rows name their own columns, so that later ones may have others.
        is_whole: Whether all the file's rows were read.
        is_sorted: Whether columns have no order but that of their names.
        lists: The names that are a `SequenceExample`'s lists.
        advice: For a user who names a column that is not there.
    """

    names: Sequence[str]
    may_grow: bool = False
    is_whole: bool = False
    is_sorted: bool = False
    lists: frozenset[str] = frozenset()
    advice: str = ""


@dataclasses.dataclass(frozen=True)
class Summary(Generic[Details]):
    """What the driver is told of one parsed table, whose rows stay in the object store.

    Attributes:
        columns: All that its rows have, read or not.
        details: Whatever `Reader.infer` needs.
        warnings: By topic. Only the source's first on each topic is shown.
    """

    origin: Origin
    rows: int
    columns: Sequence[str]
    details: Details
    warnings: Mapping[str, str | None] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Inferred:
    """By file, the types of its columns, and how to convert its tables if they lack those types."""

    types: Mapping[str, Types]
    converters: Mapping[str, Convert] = dataclasses.field(default_factory=dict)
    guesses: Guesses = dataclasses.field(default_factory=Guesses)


class Reader(abc.ABC, Generic[Details]):
    """A reader of files from start to end. Every task gets a copy, so it should hold little."""

    def __init__(self, request: ReadRequest) -> None:
        self.format = request.format

    @abc.abstractmethod
    def peek(self, file: File) -> Header:
        """Runs on the driver, so that a wrong name is reported before anything starts."""

    @abc.abstractmethod
    def parse(
        self, file: File, wanted: Sequence[str]
    ) -> Iterator[tuple[pa.Table, Summary[Details]]]:
        """Runs in a task, and yields the `wanted` columns a few megabytes at a time."""

    @abc.abstractmethod
    def infer(self, summaries: Sequence[Summary[Details]]) -> Inferred:
        """Runs on the driver, once all files are parsed."""


class TableReader(Reader[Types]):
    """A reader of a format that stores its columns' types. A subclass defines `read`."""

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
        """The `wanted` columns. One that the table lacks is null in each row."""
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
