"""JSON Lines, parsed by Arrow a few megabytes at a time."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.json

from raydist.data import names, source
from raydist.data.decode import MAX_ROW_BYTES, Origin
from raydist.data.sources import text
from raydist.data.sources.files import File
from raydist.data.sources.staged import Look, Parsed, Settled
from raydist.errors import InputError

_BLOCK_CHARS = 4 << 20
_ENCODING_FIX = "Save the file as UTF-8."


class Reader:
    def look(self, file: File, hints: Sequence[str]) -> Look:
        table, is_last, _ = next(_tables(file, None), (pa.table({}), True, None))
        return Look(table.column_names, may_grow=True, is_whole=is_last)

    def parse(
        self, file: File, wanted: Sequence[str], hints: Sequence[str]
    ) -> Iterator[tuple[pa.Table, Parsed]]:
        origin = Origin(file.path, counting=" (from 0)")
        for table, _, doubt in _tables(file, wanted):
            own = source.pick(table, wanted, file.path)
            # A key that no line of this block has is a null in each.
            columns = {
                name: own[name] if name in own.column_names else pa.nulls(len(table))
                for name in wanted
            }
            types = {name: column.type for name, column in columns.items()}
            parsed = Parsed(origin, len(table), table.column_names, types, {"encoding": doubt})
            yield pa.table(columns), parsed

    def settle(self, parsed: Sequence[Parsed]) -> Settled:
        def place(origin: Origin) -> str:
            return origin.where + (f" from row {origin.first_row}" if origin.first_row else "")

        return Settled({place(each.origin): each.findings for each in parsed}, {})

    def finish(self, table: pa.Table, how: Any) -> pa.Table:
        return table


def _tables(
    file: File, wanted: Sequence[str] | None
) -> Iterator[tuple[pa.Table, bool, str | None]]:
    """Each with whether it is known to be the last, and any warning about the encoding."""
    lines = 0
    with file.reading("JSON Lines"), text.opened(file, None, _ENCODING_FIX) as (stream, decoded):
        while block := stream.read(_BLOCK_CHARS):
            rest = stream.readline(MAX_ROW_BYTES)
            if len(rest) >= MAX_ROW_BYTES:
                raise InputError(
                    f"{file.path} has a line over the limit of {MAX_ROW_BYTES >> 20} MiB."
                )
            block += rest
            if block.strip():
                yield _parse(block, file, lines, wanted), not rest, decoded.doubt
            lines += block.count("\n")


def _parse(block: str, file: File, lines_before: int, wanted: Sequence[str] | None) -> pa.Table:
    data = block.encode()

    def read(**options: Any) -> pa.Table:
        whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        return pyarrow.json.read_json(
            pa.BufferReader(data), whole, pyarrow.json.ParseOptions(**options)
        )

    try:
        table = read()
    except pa.ArrowInvalid as error:
        return _parse_slowly(block, file, lines_before, wanted, error)
    # Arrow takes text that looks like a date for one.
    dates = {field.name: pa.string() for field in table.schema if pa.types.is_timestamp(field.type)}
    return read(explicit_schema=pa.schema(dates)).select(table.column_names) if dates else table


def _parse_slowly(
    block: str, file: File, lines_before: int, wanted: Sequence[str] | None, error: Exception
) -> pa.Table:
    """Finds the line at fault. Keys that are not in use may change type as they like."""
    rows = []
    for number, line in enumerate(block.split("\n"), lines_before + 1):
        try:
            row = json.loads(line) if line.strip() else None
        except ValueError as fault:
            row = fault
        if isinstance(row, dict):
            rows.append(row)
        elif line.strip():
            cause = row.msg if isinstance(row, json.JSONDecodeError) else "it is not an object"
            raise InputError(
                f"{file.path}, line {number}: {cause}: {line.strip()!r:.80}. JSON Lines has one "
                "whole {...} object on each line, with no array around them."
            )
    keys = list(dict.fromkeys(key for row in rows for key in row))
    used = set(names.match(wanted or (), keys, file.path).values())
    columns = {}
    for key in keys:
        try:
            columns[key] = (
                pa.array([row.get(key) for row in rows]) if key in used else pa.nulls(len(rows))
            )
        except (pa.ArrowException, OverflowError):
            at = re.search(rf"/{re.escape(key)}\b.*(changed from .*) in row (\d+)", str(error))
            detail = (
                f"it {at[1]} near line {lines_before + int(at[2]) + 1}"
                if at
                else "its values differ in type"
            )
            raise InputError(f"{file.path}, column {key!r}: {detail}. Give it one type.") from None
    return pa.table(columns)
