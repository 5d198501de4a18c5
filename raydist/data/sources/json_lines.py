"""JSON Lines and JSON arrays of records, parsed by Arrow a few megabytes at a time."""

import dataclasses
import functools
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.json

from raydist.data import names, types
from raydist.data.decode import MAX_ROW_BYTES, MAX_ROW_MIB
from raydist.data.source import bundled
from raydist.data.sources import json_array, text
from raydist.data.sources.files import File
from raydist.data.sources.json_array import MAX_DEPTH, TOO_DEEP
from raydist.data.sources.reader import Header, Inferred, ReadRequest, Summary, TableReader, Types
from raydist.errors import InputError

_BLOCK_CHARS = 4 << 20
_ENCODING_FIX = "Save the file as UTF-8."
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[][{}]')
_LEVELS = {"[": 1, "{": 1, "]": -1, "}": -1}


@dataclasses.dataclass(frozen=True)
class _Lines:
    """Consecutive records, one on each line.

    Attributes:
        unit: What messages count in the file: "line", or "record" in an array.
        before: How many of those stand before the block.
        is_last: Whether it is known to be the file's last.
    """

    text: str
    path: str
    unit: str
    before: int
    is_last: bool

    def place(self, line: int) -> str:
        """Names the place of one of its lines, which are counted from 0."""
        return f"{self.unit} {self.before + line + 1}"


class JsonLinesReader(TableReader):
    """The reader of JSON records, which each name their own columns.

    A transform is given a column whose values differ in type as Python objects, so that a field
    that it doesn't use can't stop a job.
    """

    def __init__(self, request: ReadRequest) -> None:
        super().__init__(request)
        self._has_transform = bool(request.input.transform)
        self._need_a_type = {*request.keep, *(request.input.defaults or ())}
        self._limits_depth = not request.known.reads_verbatim

    def peek(self, file: File) -> Header:
        for block, _ in _blocks(file):
            return Header(self._parse(block, ()).column_names, True, block.is_last)
        return Header([])

    def parse(self, file: File, wanted: Sequence[str]) -> Iterator[tuple[pa.Table, Summary[Types]]]:
        for block, warning in _blocks(file):
            with file.reading(self.format):
                table = self._parse(block, wanted)
            yield self.select(table, wanted, file, encoding=warning)

    def infer(self, summaries: Sequence[Summary[Types]]) -> Inferred:
        inferred = super().infer(summaries)
        mixed = {
            name
            for name in summaries[0].details
            if self._may_mix(name)
            and not types.can_unify({summary.details[name] for summary in summaries})
        }
        if not mixed:
            return inferred
        as_json = dict.fromkeys(mixed, types.ANY_JSON)
        paths = (summary.origin.where for summary in summaries)
        return Inferred(
            {place: {**found, **as_json} for place, found in inferred.types.items()},
            dict.fromkeys(paths, functools.partial(_convert, mixed)),
        )

    def _may_mix(self, name: str) -> bool:
        return self._has_transform and name not in self._need_a_type

    def _parse(self, block: _Lines, wanted: Sequence[str]) -> pa.Table:
        data = block.text.encode()

        def read(schema: pa.Schema | None = None) -> pa.Table:
            whole = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
            typed = pyarrow.json.ParseOptions(explicit_schema=schema)
            return pyarrow.json.read_json(pa.BufferReader(data), whole, typed)

        try:
            table = read()
        except pa.ArrowInvalid as error:
            return self._parse_slowly(block, wanted, error)
        if self._limits_depth and _depth(table.schema.types) > MAX_DEPTH:
            _records(block, limits_depth=True)
        # Arrow takes text that looks like a date for one.
        dates = {
            each.name: pa.string() for each in table.schema if pa.types.is_timestamp(each.type)
        }
        return read(pa.schema(dates)).select(table.column_names) if dates else table

    def _parse_slowly(self, block: _Lines, wanted: Sequence[str], error: Exception) -> pa.Table:
        """Finds the line at fault. Keys that are not in use may change type as they like."""
        rows = _records(block, limits_depth=self._limits_depth)
        keys = list(dict.fromkeys(key for row in rows for key in row))
        columns = dict.fromkeys(keys, pa.nulls(len(rows)))
        for name, key in names.match(wanted, keys, block.path).items():
            values = [row.get(key) for row in rows]
            try:
                columns[key] = pa.array(values)
            except (pa.ArrowException, OverflowError):
                if not self._may_mix(name):
                    raise _mixed_types(block, key, error) from None
                columns[key] = _as_json(values)
        return pa.table(columns)


def _blocks(file: File) -> Iterator[tuple[_Lines, str | None]]:
    """Yields the blocks that have records, each with any warning about the encoding."""
    with file.reading("JSON"), text.opened(file, None, _ENCODING_FIX) as (stream, decoded):
        start = stream.read(_BLOCK_CHARS)
        before = 0
        is_array = bool(re.match(r"\s*\[", start))
        for lines, is_last in (_of_array if is_array else _of_lines)(start, stream, file.path):
            if not lines.isspace():
                unit = "record" if is_array else "line"
                yield _Lines(lines, file.path, unit, before, is_last), decoded.warning
            before += lines.count("\n")


def _of_lines(block: str, stream: io.TextIOWrapper, path: str) -> Iterator[tuple[str, bool]]:
    while block:
        rest = stream.readline(MAX_ROW_BYTES)
        if len(rest) >= MAX_ROW_BYTES:
            raise InputError(f"{path} has a line over the limit of {MAX_ROW_MIB} MiB.")
        yield block + rest, not rest
        block = stream.read(_BLOCK_CHARS)


def _of_array(start: str, stream: io.TextIOWrapper, path: str) -> Iterator[tuple[str, bool]]:
    for lines in bundled(json_array.lines(start, stream, path, _BLOCK_CHARS), len, _BLOCK_CHARS):
        yield "".join(lines), len(start) < _BLOCK_CHARS


def _records(block: _Lines, *, limits_depth: bool) -> list[dict[str, Any]]:
    rows = []
    for at, line in enumerate(block.text.split("\n")):
        if not line.strip():
            continue
        try:
            if limits_depth and _is_too_deep(line):
                raise RecursionError
            row = json.loads(line)
        except RecursionError:
            raise InputError(f"{block.path}, {block.place(at)}: {TOO_DEEP}") from None
        except ValueError as fault:
            row = fault
        if not isinstance(row, dict):
            cause = row.msg if isinstance(row, json.JSONDecodeError) else "it is not an object"
            raise InputError(
                f"{block.path}, {block.place(at)}: {cause}: {line.strip()!r:.80}. JSON Lines has "
                "one whole {...} object on each line."
            )
        rows.append(row)
    return rows


def _is_too_deep(line: str) -> bool:
    if line.count("[") + line.count("{") <= MAX_DEPTH:
        return False
    steps = (_LEVELS.get(token, 0) for token in _STRING_OR_BRACKET.findall(line))
    return max(itertools.accumulate(steps), default=0) > MAX_DEPTH


def _depth(kinds: Sequence[pa.DataType]) -> int:
    """Counts the levels of a record whose fields have these types."""
    depth = 0
    while kinds:
        depth += 1
        kinds = [kind.field(at).type for kind in kinds for at in range(kind.num_fields)]
    return depth


def _mixed_types(block: _Lines, key: str, error: Exception) -> InputError:
    detail = "its values differ in type"
    if at := re.search(rf"/{re.escape(key)}\b.*(changed from .*) in row (\d+)", str(error)):
        detail = f"it {at[1]} near {block.place(int(at[2]))}"
    return InputError(
        f"{block.path}, column {key!r}: {detail}. Give it one type, or leave it out by listing "
        "the others in features=[...]."
    )


def _as_json(values: Sequence[Any]) -> pa.Array:
    texts = [None if value is None else json.dumps(value, default=str) for value in values]
    return pa.array(texts, types.ANY_JSON)


def _convert(mixed: Collection[str], table: pa.Table) -> pa.Table:
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, column in columns.items():
        if name in mixed and column.type != types.ANY_JSON:
            columns[name] = _as_json(column.to_pylist())
    return pa.table(columns)
