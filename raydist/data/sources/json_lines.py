"""JSON Lines, parsed by Arrow a few megabytes at a time."""

import json
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.json

from raydist.data import names
from raydist.data.decode import MAX_ROW_BYTES, MAX_ROW_MIB
from raydist.data.sources import text
from raydist.data.sources.files import File
from raydist.data.sources.reader import Header, Summary, TableReader, Types
from raydist.errors import InputError

_BLOCK_CHARS = 4 << 20
_ENCODING_FIX = "Save the file as UTF-8."


class JsonLinesReader(TableReader):
    """The reader of JSON Lines, whose rows each name their own columns."""

    def peek(self, file: File) -> Header:
        table, is_last, _ = next(_tables(file, ()), (pa.table({}), True, None))
        return Header(table.column_names, may_grow=True, is_whole=is_last)

    def parse(self, file: File, wanted: Sequence[str]) -> Iterator[tuple[pa.Table, Summary[Types]]]:
        for table, _, warning in _tables(file, wanted):
            yield self.select(table, wanted, file, encoding=warning)


def _tables(file: File, wanted: Sequence[str]) -> Iterator[tuple[pa.Table, bool, str | None]]:
    """Each with whether it is known to be the last, and any warning about the encoding."""
    lines = 0
    with file.reading("JSON Lines"), text.opened(file, None, _ENCODING_FIX) as (stream, decoded):
        while block := stream.read(_BLOCK_CHARS):
            rest = stream.readline(MAX_ROW_BYTES)
            if len(rest) >= MAX_ROW_BYTES:
                raise InputError(f"{file.path} has a line over the limit of {MAX_ROW_MIB} MiB.")
            block += rest
            if block.strip():
                yield _parse(block, file, lines, wanted), not rest, decoded.warning
            lines += block.count("\n")


def _parse(block: str, file: File, lines_before: int, wanted: Sequence[str]) -> pa.Table:
    data = block.encode()

    def read(schema: pa.Schema | None = None) -> pa.Table:
        whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        typed = pyarrow.json.ParseOptions(explicit_schema=schema)
        return pyarrow.json.read_json(pa.BufferReader(data), whole, typed)

    try:
        table = read()
    except pa.ArrowInvalid as error:
        return _parse_slowly(block, file, lines_before, wanted, error)
    # Arrow takes text that looks like a date for one.
    dates = {field.name: pa.string() for field in table.schema if pa.types.is_timestamp(field.type)}
    return read(pa.schema(dates)).select(table.column_names) if dates else table


def _parse_slowly(
    block: str, file: File, lines_before: int, wanted: Sequence[str], error: Exception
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
    used = set(names.match(wanted, keys, file.path).values())
    columns = dict.fromkeys(keys, pa.nulls(len(rows)))
    for key in filter(used.__contains__, keys):
        try:
            columns[key] = pa.array([row.get(key) for row in rows])
        except (pa.ArrowException, OverflowError):
            detail = "its values differ in type"
            if at := re.search(rf"/{re.escape(key)}\b.*(changed from .*) in row (\d+)", str(error)):
                detail = f"it {at[1]} near line {lines_before + int(at[2]) + 1}"
            raise InputError(f"{file.path}, column {key!r}: {detail}. Give it one type.") from None
    return pa.table(columns)
