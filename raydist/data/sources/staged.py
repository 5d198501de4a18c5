"""Files that can only be read from start to end. Tasks parse them once, into the object store."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import pyarrow as pa

from raydist.data import names, roles, types
from raydist.data.csv import Csv
from raydist.data.decode import Origin
from raydist.data.options import InputOptions
from raydist.data.source import (
    PIECE_BYTES,
    TASK_BYTES,
    KnownSchema,
    Mixed,
    Piece,
    Source,
    Tables,
    bundled,
)
from raydist.data.sources import seen
from raydist.data.sources.files import File
from raydist.data.tasks import Handle, Tasks
from raydist.errors import InputError


@dataclasses.dataclass(frozen=True)
class Look:
    """What the start of a file shows.

    Attributes:
        may_grow: Whether rows name their own columns, so that later ones may have others.
        is_whole: Whether all the file's rows were seen.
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
class Parsed:
    """What the driver learns of one table.

    Attributes:
        columns: All that its rows have, read or not.
        findings: The reader's own.
        doubts: Warnings by their topic. Only the source's first on each topic is shown.
    """

    origin: Origin
    rows: int
    columns: Sequence[str]
    findings: Any
    doubts: Mapping[str, str | None] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Settled:
    """What can be told only from all the tables. `Source` explains the last three.

    Attributes:
        types: By file, the types of its columns.
        how: By file, what `finish` needs to know.
    """

    types: Mapping[str, Mapping[str, pa.DataType]]
    how: Mapping[str, Any]
    guessed: frozenset[str] = frozenset()
    mixed: Mapping[str, Mixed] = dataclasses.field(default_factory=dict)
    codes: Mapping[str, str] = dataclasses.field(default_factory=dict)


class Reader(Protocol):
    """One format. `hints` are names that the user expects."""

    def look(self, file: File, hints: Sequence[str]) -> Look: ...

    def parse(
        self, file: File, wanted: Sequence[str], hints: Sequence[str]
    ) -> Iterator[tuple[pa.Table, Parsed]]:
        """Tables of those columns that the file has."""

    def settle(self, parsed: Sequence[Parsed]) -> Settled: ...

    def finish(self, table: pa.Table, how: Any) -> pa.Table: ...


def survey(
    input: InputOptions,
    files: Sequence[File],
    reader: Reader,
    tasks: Callable[[], Tasks],
    keep: Sequence[str],
    known: KnownSchema,
) -> Callable[[], Source]:
    """Checks the first file's names now, and returns the way to read all files."""
    typed = list(input.source.types or ()) if isinstance(input.source, Csv) else []
    hints = [*roles.named(input), *typed, *known.types]
    filled = [file for file in files if file.size]
    looks = ((file.path, reader.look(file, hints)) for file in filled[:100])
    where, look = next((each for each in looks if each[1].names), ("", Look([])))
    if not look.names:
        raise no_rows(files)
    # A list that a stored job did not begin with would change the order of its rows.
    unused = look.lists - {*names.match(hints, look.names, where).values()} if known.types else ()
    available = [name for name in look.names if name not in unused]
    awaited = []
    if look.may_grow and (filled[1:] or not look.is_whole):
        asked = dict.fromkeys(
            name for group in (*roles.required(input).values(), keep) for name in group
        )
        found = names.match(asked, look.names, where)
        awaited = [name for name in asked if name not in found]
        available = (sorted if look.is_sorted else list)([*available, *awaited])
    wanted = roles.columns_to_read(input, available, where, look.advice)
    names.require("keep", keep, [*look.names, *awaited], where, look.advice)
    names.require("types", typed, look.names, where, look.advice)

    def read() -> Source:
        blocks = _stage_all(filled, reader, tasks(), list(dict.fromkeys([*wanted, *keep])), hints)
        places = [(each.origin.where, each.columns) for _, some in blocks for each in some]
        if not places:
            raise no_rows(files)
        if awaited:
            everywhere = list(dict.fromkeys(name for _, columns in places for name in columns))
            names.require("The Input", awaited, everywhere, where)
        source = _source(input, files, reader, blocks, wanted)
        return seen.accounted(source, input, [(where, look.names), *places])

    return read


def no_rows(files: Sequence[File]) -> InputError:
    return InputError(
        f"{files[0].path} has no rows" + (", nor have the other files." if files[1:] else ".")
    )


def _stage_all(
    files: Sequence[File], reader: Reader, tasks: Tasks, read: Sequence[str], hints: Sequence[str]
) -> list[tuple[Handle, list[Parsed]]]:
    groups = bundled(files, lambda file: file.size, TASK_BYTES)
    return list(
        tasks.produce([functools.partial(_stage, reader, each, read, hints) for each in groups])
    )


def _source(
    input: InputOptions,
    files: Sequence[File],
    reader: Reader,
    blocks: Sequence[tuple[Handle, Sequence[Parsed]]],
    wanted: Sequence[str],
) -> Source:
    parsed = [each for _, some in blocks for each in some]
    settled = reader.settle(parsed)
    pieces = []
    for handle, some in blocks:
        hows = [(each.origin, settled.how.get(each.origin.where)) for each in some]
        spans = [(each.origin, each.rows) for each in some]
        pieces.append(Piece(spans, functools.partial(_read, reader, hows), [handle]))
    everywhere = [("", dict.fromkeys(wanted, pa.null()))]
    everywhere += [
        (where, {name: own[name] for name in wanted if name in own})
        for where, own in settled.types.items()
    ]
    rows_in = {each.origin.where: each.origin.first_row + each.rows for each in parsed}
    doubts = {topic: text for each in parsed[::-1] for topic, text in each.doubts.items() if text}
    return Source(
        pieces,
        types.unify(everywhere, input.defaults or {}),
        files[0].path,
        [rows_in.get(file.path, 0) for file in files],
        settled.guessed,
        settled.mixed,
        settled.codes,
        doubts=list(doubts.values()),
    )


def _stage(
    reader: Reader, files: Sequence[File], wanted: Sequence[str], hints: Sequence[str]
) -> Iterator[tuple[list[pa.Table], list[Parsed]]]:
    def tables() -> Iterator[tuple[pa.Table, Parsed]]:
        for file in files:
            done = 0
            for table, parsed in reader.parse(file, wanted, hints):
                if parsed.rows:
                    origin = dataclasses.replace(parsed.origin, first_row=done)
                    yield table, dataclasses.replace(parsed, origin=origin)
                done += parsed.rows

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
