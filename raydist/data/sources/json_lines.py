"""Reads JSON Lines and JSON arrays of records, which Arrow parses a few megabytes at a time."""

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
from raydist.data.sources import text
from raydist.data.sources.files import File
from raydist.data.sources.reader import Header, Inferred, ReadRequest, Summary, TableReader, Types
from raydist.errors import InputError

_BLOCK_CHARS = 4 << 20
_ENCODING_FIX = "Save the file as UTF-8."
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[][{}]')
_LEVELS = {"[": 1, "{": 1, "]": -1, "}": -1}
# Arrow's parser has this limit, which also keeps Python's recursion far from its own.
_MAX_DEPTH = 100
_TOO_DEEP = f"it is nested deeper than the limit of {_MAX_DEPTH} levels. Flatten it."
_SPACE = re.compile(r"[ \t\n]*")
_DECODER = json.JSONDecoder()


@dataclasses.dataclass(frozen=True)
class _Lines:
    """Holds a block of consecutive records, one on each line.

    Attributes:
        unit: What error messages count in the file: "line", or "record" in an array.
        before: How many lines or records come before the block.
        is_last: Whether the block is known to be the file's last.
    """

    text: str
    path: str
    unit: str
    before: int
    is_last: bool

    def place(self, line: int) -> str:
        """Returns the position in the file, such as "line 7", of the block's `line` (from 0)."""
        return f"{self.unit} {self.before + line + 1}"


class JsonLinesReader(TableReader):
    """Reads JSON records, each of which names its own columns.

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
            return Header(
                self._parse(block, ()).column_names, may_grow=True, is_whole=block.is_last
            )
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
        """Returns whether a column may have values of several types."""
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
        if self._limits_depth and _depth(table.schema.types) > _MAX_DEPTH:
            _records(block, limits_depth=True)  # It raises, and names the line.
        # Arrow turns text that looks like a date into a timestamp, but it must stay text.
        dates = {
            each.name: pa.string() for each in table.schema if pa.types.is_timestamp(each.type)
        }
        return read(pa.schema(dates)).select(table.column_names) if dates else table

    def _parse_slowly(self, block: _Lines, wanted: Sequence[str], error: Exception) -> pa.Table:
        """Parses a block that Arrow has refused, in Python, so that an error can name the line.

        Columns that are not wanted may have values of several types.
        """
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
    """Yields a file's blocks that have records, each with any warning about the encoding."""
    with file.reading("JSON"), text.opened(file, None, _ENCODING_FIX) as (stream, decoded):
        start = stream.read(_BLOCK_CHARS)
        before = 0
        is_array = bool(re.match(r"\s*\[", start))
        split = _array_blocks if is_array else _line_blocks
        unit = "record" if is_array else "line"
        for lines, is_last in split(start, stream, file.path):
            if not lines.isspace():
                yield _Lines(lines, file.path, unit, before, is_last), decoded.warning
            before += lines.count("\n")


def _line_blocks(block: str, stream: io.TextIOWrapper, path: str) -> Iterator[tuple[str, bool]]:
    """Yields blocks of whole lines, each with whether it is known to be the last."""
    while block:
        rest = stream.readline(MAX_ROW_BYTES)
        if len(rest) >= MAX_ROW_BYTES:
            raise InputError(f"{path} has a line over the limit of {MAX_ROW_MIB} MiB.")
        yield block + rest, not rest
        block = stream.read(_BLOCK_CHARS)


def _array_blocks(start: str, stream: io.TextIOWrapper, path: str) -> Iterator[tuple[str, bool]]:
    """Yields an array's records as blocks of lines, each with whether it is known to be the last."""
    for lines in bundled(_array_as_lines(start, stream, path, _BLOCK_CHARS), len, _BLOCK_CHARS):
        yield "".join(lines), len(start) < _BLOCK_CHARS


def _records(block: _Lines, *, limits_depth: bool) -> list[dict[str, Any]]:
    """Parses each line in Python. Raises an error that names the first line that is not a record."""
    rows = []
    for at, line in enumerate(block.text.split("\n")):
        if not line.strip():
            continue
        try:
            if limits_depth and _is_too_deep(line):
                raise RecursionError
            row = json.loads(line)
        except RecursionError:
            raise InputError(f"{block.path}, {block.place(at)}: {_TOO_DEEP}") from None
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
    if line.count("[") + line.count("{") <= _MAX_DEPTH:
        return False
    steps = (_LEVELS.get(token, 0) for token in _STRING_OR_BRACKET.findall(line))
    return max(itertools.accumulate(steps), default=0) > _MAX_DEPTH


def _depth(kinds: Sequence[pa.DataType]) -> int:
    """Returns the nesting depth of a record whose fields have these types."""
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
    """Turns the values of the `mixed` columns into JSON text."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, column in columns.items():
        if name in mixed and column.type != types.ANY_JSON:
            columns[name] = _as_json(column.to_pylist())
    return pa.table(columns)


def _array_as_lines(start: str, stream: io.TextIOWrapper, path: str, size: int) -> Iterator[str]:
    """Yields each record of a JSON array as one line, without holding the whole file in memory.

    `start` is the text that was already read from `stream`, with the opening `[`.
    """
    array = _ArrayParser(start, stream, path, size)
    array.take("[")
    if not array.take("]"):
        yield array.record()
        while array.take(","):
            yield array.record()
        if not array.take("]"):
            raise array.error("a comma or the array's closing ] is missing.")
    if array.peek():
        raise array.error("more follows the array. Save all records as one array.")


class _ArrayParser:
    """Parses a JSON array from a stream, and keeps only the unparsed text in memory."""

    def __init__(self, start: str, stream: io.TextIOWrapper, path: str, size: int) -> None:
        self._text = start
        self._stream = stream
        self._path = path
        self._size = size
        self._at = 0
        self._lines_before = 0

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._at = space.end()
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, char: str) -> bool:
        """Consumes the next character if it is `char`, and returns whether it was."""
        is_next = self.peek() == char
        self._at += is_next
        return is_next

    def record(self) -> str:
        """Consumes one object, and returns its text as one line."""
        if self.peek() != "{":
            raise self.error("it is not an object. A JSON array must hold a {...} for each row.")
        while True:
            try:
                _, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self.error(_TOO_DEEP) from None
            except ValueError as fault:
                if len(self._text) - self._at >= MAX_ROW_BYTES:
                    problem = f"the record is malformed, or over the limit of {MAX_ROW_MIB} MiB."
                    raise self.error(problem) from None
                if not self._read_more():
                    self._at = getattr(fault, "pos", self._at)
                    raise self.error(f"{getattr(fault, 'msg', fault)}.") from None
            else:
                record = self._text[self._at : end]
                self._at = end
                return record.replace("\n", " ") + "\n"

    def error(self, problem: str) -> InputError:
        line = self._lines_before + self._text.count("\n", 0, self._at) + 1
        rest = self._text[self._at : self._at + 60]
        shown = f"at {rest!r}" if rest else "where the file ends, as if it were cut off"
        return InputError(f"{self._path}, line {line}, {shown}: {problem}")

    def _read_more(self) -> bool:
        if more := self._stream.read(self._size):
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)
