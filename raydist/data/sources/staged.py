"""Files that can only be read from start to end. Tasks parse them once, into the object store."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import pyarrow as pa

from raydist.data import names, roles, types
from raydist.data.decode import Origin
from raydist.data.input import Input
from raydist.data.source import PIECE_BYTES, TASK_BYTES, Piece, Source, Tables, bundled
from raydist.data.sources.files import File
from raydist.data.tasks import Tasks
from raydist.errors import InputError


@dataclasses.dataclass(frozen=True)
class Parsed:
    """What the driver learns of one table: its file, its rows and the reader's own findings."""

    path: str
    rows: int
    findings: Any


@dataclasses.dataclass(frozen=True)
class Settled:
    """What can be told only from all the tables.

    Attributes:
        types: By file, the types that `finish` gives its columns.
        how: By file, what `finish` needs to know.
    """

    types: Mapping[str, Mapping[str, pa.DataType]]
    how: Mapping[str, Any]
    notes: Mapping[str, str] = dataclasses.field(default_factory=dict)


class Reader(Protocol):
    """One format."""

    counting: str

    def names(self, file: File, hints: Sequence[str]) -> list[str]:
        """The file's columns. `hints` are names that the user expects."""

    def parse(
        self, file: File, wanted: Sequence[str], hints: Sequence[str]
    ) -> Iterator[tuple[pa.Table, Any]]:
        """Tables of those columns that the file has, each with findings for `settle`."""

    def settle(self, parsed: Sequence[Parsed]) -> Settled: ...

    def finish(self, table: pa.Table, how: Any) -> pa.Table: ...


def survey(
    input: Input,
    files: Sequence[File],
    reader: Reader,
    tasks: Callable[[], Tasks],
    keep: Sequence[str],
) -> Callable[[], Source]:
    """Checks the first file's names now, and returns the way to read all files."""
    hints = roles.named(input)
    looks = ((file.path, reader.names(file, hints)) for file in [f for f in files if f.size][:100])
    where, available = next((each for each in looks if each[1]), ("", []))
    if not available:
        raise no_rows(files)
    wanted = roles.columns_to_read(input, available, where)
    names.require("keep", keep, available, where)
    return functools.partial(_open, input, files, reader, tasks, wanted, keep, hints)


def no_rows(files: Sequence[File]) -> InputError:
    return InputError(
        f"{files[0].path} has no rows" + (", nor have the other files." if files[1:] else ".")
    )


def _open(
    input: Input,
    files: Sequence[File],
    reader: Reader,
    tasks: Callable[[], Tasks],
    wanted: Sequence[str],
    keep: Sequence[str],
    hints: Sequence[str],
) -> Source:
    read = list(dict.fromkeys([*wanted, *keep]))
    groups = bundled([file for file in files if file.size], lambda file: file.size, TASK_BYTES)
    blocks = list(
        tasks().produce([functools.partial(_stage, reader, each, read, hints) for each in groups])
    )
    if not blocks:
        raise no_rows(files)
    settled = reader.settle([each for _, parsed in blocks for each in parsed])
    rows_in: collections.Counter[str] = collections.Counter()
    pieces = []
    for handle, parsed in blocks:
        spans = []
        for each in parsed:
            spans.append((Origin(each.path, rows_in[each.path], reader.counting), each.rows))
            rows_in[each.path] += each.rows
        hows = [(origin, settled.how.get(origin.where)) for origin, _ in spans]
        pieces.append(Piece(spans, functools.partial(_read, reader, hows), [handle]))
    everywhere = [("", dict.fromkeys(wanted, pa.null()))]
    everywhere += [
        (where, {name: own[name] for name in wanted if name in own})
        for where, own in settled.types.items()
    ]
    kinds = types.unify(everywhere, input.defaults or {})
    return Source(
        pieces, kinds, files[0].path, [rows_in[file.path] for file in files], settled.notes
    )


def _stage(
    reader: Reader, files: Sequence[File], wanted: Sequence[str], hints: Sequence[str]
) -> Iterator[tuple[list[pa.Table], list[Parsed]]]:
    def tables() -> Iterator[tuple[pa.Table, Parsed]]:
        for file in files:
            for table, findings in reader.parse(file, wanted, hints):
                if len(table):
                    yield table, Parsed(file.path, len(table), findings)

    for bundle in bundled(tables(), lambda each: each[0].nbytes, PIECE_BYTES):
        yield [table for table, _ in bundle], [parsed for _, parsed in bundle]


def _read(
    reader: Reader,
    hows: Sequence[tuple[Origin, Any]],
    wanted: Sequence[str],
    limit: int | None,
    tables: Sequence[pa.Table],
) -> Tables:
    chosen = set(wanted)
    return [
        (
            origin,
            reader.finish(
                table.select([n for n in table.column_names if n in chosen]).slice(0, limit), how
            ),
        )
        for (origin, how), table in zip(hows, tables, strict=True)
    ]
