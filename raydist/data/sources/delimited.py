"""CSV and TSV. This finds the dialect and the header, and Arrow parses the cells, as text."""

import collections
import csv
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raydist.data import names
from raydist.data.sources import cells, text
from raydist.data.sources.files import File
from raydist.data.sources.staged import Parsed, Settled
from raydist.errors import InputError

_DELIMITERS = ",;\t|"
_HEAD_LINES = 60
# `text.Utf8` fills about a quarter of a block, and a row must fit in what it fills.
MAX_LINE_CHARS = 4 << 20


@dataclasses.dataclass(frozen=True)
class _Dialect:
    """`lines` is how many lines the header and all above it take."""

    delimiter: str
    lines: int
    header: list[str]


class Reader:
    counting = " (from 0, below the header)"

    def names(self, file: File, hints: Sequence[str]) -> list[str]:
        return _dialect(file, hints).header

    def parse(
        self, file: File, wanted: Sequence[str], hints: Sequence[str]
    ) -> Iterator[tuple[pa.Table, Any]]:
        dialect = _dialect(file, [*hints, *wanted])
        found = names.match(wanted, dialect.header, file.path)
        if dialect.header and not found:
            names.require("The Input", wanted, dialect.header, file.path)
        places = {name: at for at, name in enumerate(dialect.header)}
        for batch in _batches(file, dialect):
            table = pa.table(
                {name: _cleaned(batch.column(places[own])) for name, own in found.items()}
            )
            if all(column.null_count for column in table.columns):
                # A row of empty cells is a spreadsheet's blank line.
                filled = [_cleaned(column).is_valid() for column in batch.columns]
                table = table.filter(functools.reduce(pc.or_, filled))
            yield table, (dialect.delimiter, {name: cells.inspect(table[name]) for name in found})

    def settle(self, parsed: Sequence[Parsed]) -> Settled:
        return cells.settle(parsed, self.counting)

    def finish(self, table: pa.Table, how: Any) -> pa.Table:
        return pa.table(
            {name: cells.convert(table[name], how[name]) for name in table.column_names}
        )


def _cleaned(column: pa.Array) -> pa.Array:
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(column, ""), None, column)


def _batches(file: File, dialect: _Dialect) -> Iterator[pa.RecordBatch]:
    columns = [str(at) for at in range(len(dialect.header))]
    uneven: list[Any] = []

    def on_uneven(row: Any) -> str:
        if not row.text.strip(f' \t"\x1a{dialect.delimiter}'):
            return "skip"
        uneven.append(row)
        return "error"

    with file.reading("CSV"), text.opened(file) as stream:
        collections.deque(itertools.islice(stream, dialect.lines), maxlen=0)
        try:
            yield from pyarrow.csv.open_csv(
                text.Utf8(stream),
                pyarrow.csv.ReadOptions(
                    column_names=columns, block_size=4 * MAX_LINE_CHARS, use_threads=False
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    newlines_in_values=True,
                    invalid_row_handler=on_uneven,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.large_string())),
            )
        except pa.ArrowInvalid as error:
            if uneven:
                row = uneven[0]
                raise InputError(
                    f"{file.path}, row {row.number - 1}{Reader.counting}: it has {row.actual_columns} "
                    f"cells, but the header has {row.expected_columns}: {row.text!r:.120}. Check for a "
                    "cut-off line, a note below the table or a stray quote."
                ) from None
            if "straddl" in str(error):
                raise _too_long(file) from None
            if "Empty CSV" not in str(error):
                raise


def _too_long(file: File) -> InputError:
    return InputError(
        f"{file.path} has a row over the limit of {MAX_LINE_CHARS:,} characters. Check for a quote "
        "that is never closed, or store such rows as Parquet."
    )


def _dialect(file: File, hints: Sequence[str]) -> _Dialect:
    with file.reading("CSV"), text.opened(file) as stream:
        lines = list(
            itertools.islice(iter(lambda: stream.readline(MAX_LINE_CHARS), ""), _HEAD_LINES)
        )
    if any(len(line) >= MAX_LINE_CHARS for line in lines):
        raise _too_long(file)
    if text.is_binary("".join(lines[:3])):
        raise InputError(f"{file.path} is not a text file. If it is a spreadsheet, save it as CSV.")
    keys = {names.key(hint) for hint in hints}
    return max(
        (_read_as(lines, delimiter, keys) for delimiter in _DELIMITERS), key=lambda each: each[0]
    )[1]


def _read_as(
    lines: Sequence[str], delimiter: str, keys: set[str]
) -> tuple[tuple[Any, ...], _Dialect]:
    """The dialect if `delimiter` is the right one, after a score for how likely that is."""
    limit = csv.field_size_limit(_HEAD_LINES * MAX_LINE_CHARS)
    try:
        reader = csv.reader(lines, delimiter=delimiter)
        rows = [(row, reader.line_num) for row in reader if any(cell.strip() for cell in row)]
    finally:
        csv.field_size_limit(limit)
    if not rows:
        return (), _Dialect(delimiter, len(lines), [])
    # The lines at the end are data, whatever stands above the header.
    widths = collections.Counter(len(row) for row, _ in reversed(rows[len(rows) // 2 :]))
    width, agreeing = widths.most_common(1)[0]
    fullest = max(_filled(row) for row, _ in rows)

    def score(row: Sequence[str]) -> tuple[int, bool]:
        known = len(keys & {names.key(cell) for cell in row if cell.strip()})
        # A title fills one cell or two, though a spreadsheet pads it to the table's width.
        return known, len(row) == width and _filled(row) > min(fullest, width) / 2

    header, line = max(rows, key=lambda each: score(each[0]))
    likely = (
        score(header)[0],
        len(header) > 1 and len(header) == width,
        agreeing * (width > 1),
        width,
    )
    return likely, _Dialect(delimiter, line, [cell.strip().strip('"') for cell in header])


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
