"""Finds a CSV file's delimiter and header from its first lines."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence

from raydist.data import names
from raydist.data.csv import Csv, quote_of
from raydist.data.sources.csv import cells, records
from raydist.data.sources.csv.records import MAX_ROW_CHARS, Record, Syntax
from raydist.data.sources.files import File
from raydist.errors import InputError

HEADER_FIX = "If the file has no header, name its columns: Csv(path, names=[...])."
_DELIMITERS = ",;\t|"
_HEAD_LINES = 60


@dataclasses.dataclass(frozen=True)
class Dialect:
    """A file's syntax and its columns. The `warning` is about the header."""

    syntax: Syntax
    header: list[str]
    warning: str | None = None


def find(file: File, options: Csv, hints: Sequence[str], wanted: Sequence[str] = ()) -> Dialect:
    """`hints` are names that the user expects. `wanted` may come from a header, so prove nothing."""
    stated = Syntax("", quote_of(options), options.encoding)
    with records.below_header(file, stated) as (stream, _):
        lines = [line for _ in range(_HEAD_LINES) if (line := stream.readline(MAX_ROW_CHARS))]
    if any(len(line) >= MAX_ROW_CHARS for line in lines):
        raise too_long(file)
    if re.search(r"[\x00-\x08]", "".join(lines[:3]).replace(options.delimiter or ",", "")):
        raise InputError(f"{file.path} is not a text file. If it is a spreadsheet, save it as CSV.")
    keys = {names.key(hint) for hint in hints}
    sought = keys | set(map(names.key, wanted))
    tried = (
        _read_as(lines, dataclasses.replace(stated, delimiter=delimiter), sought, options.names)
        for delimiter in options.delimiter or _DELIMITERS
        if delimiter != stated.quote
    )
    _, syntax, rows, at = max(tried, key=lambda attempt: attempt[0])
    if not rows:
        return Dialect(syntax, [])
    if any(row.lines[1:] for row in rows):
        with records.rows_of(file, syntax) as whole:
            for row in itertools.islice(whole, len(rows)):
                records.check_quotes(row, syntax, file.path, is_stated=bool(options.quote))
    if options.names:
        if list(map(names.key, rows[0].cells)) == list(map(names.key, options.names)):
            raise InputError(
                f"{file.path} has a header on line {rows[0].number}, and names is for files that "
                "have none. Leave names out."
            )
        return Dialect(syntax, list(options.names))
    header = [cell.strip().strip(syntax.quote or "") for cell in rows[at].cells]
    syntax = dataclasses.replace(syntax, skipped=rows[at].number + len(rows[at].lines) - 1)
    return Dialect(syntax, header, _check_header(rows[at], rows[at + 1 :], keys, file.path))


def too_long(file: File) -> InputError:
    return InputError(
        f"{file.path} has a row over the limit of {MAX_ROW_CHARS:,} characters. Store such rows "
        "as Parquet."
    )


def _read_as(
    lines: Sequence[str], syntax: Syntax, keys: set[str], given: Sequence[str] | None
) -> tuple[tuple[float, ...], Syntax, list[Record], int]:
    """How likely the delimiter is, and if it is right, the records and which one is the header."""
    with records.split(lines, syntax) as found:
        rows = list(found)
    if not rows:
        return (), syntax, rows, 0
    # The lines at the end are data, whatever stands above the header.
    widths = collections.Counter(len(row.cells) for row in reversed(rows[len(rows) // 2 :]))
    width = widths.most_common(1)[0][0]
    agreeing = sum(len(row.lines) for row in rows if len(row.cells) == width)
    # Commas may also stand in the cells of every line, as in 0,5;1,5.
    last = [cell for row in rows[-5:] for cell in row.cells]
    fit = agreeing * (width > 1), sum(map(cells.is_number, last)) / max(len(last), 1), width
    if given:
        return (width == len(given), *fit), syntax, rows, 0
    fullest = max(_filled(row.cells) for row in rows)

    def score(row: Sequence[str]) -> tuple[int, bool]:
        # A title fills one cell or two, though a spreadsheet pads it to the table's width.
        # pandas leaves its index's name empty.
        is_full = _filled(row) > min(fullest, width) / 2 or 0 < _filled(row[1:]) == width - 1
        return _known(row, keys), len(row) == width and is_full

    at = max(range(len(rows)), key=lambda index: score(rows[index].cells))
    header = rows[at].cells
    is_whole = len(header) > 1 and len(header) == width
    return (_known(header, keys), is_whole, *fit), syntax, rows, at


def _check_header(header: Record, below: Sequence[Record], keys: set[str], path: str) -> str | None:
    """Refuses a header that looks like a row, or warns of it if something speaks for it."""
    titles = [cell.strip() for cell in header.cells]
    rows = [row.cells for row in below if len(row.cells) == len(titles)]
    columns = [[cell.strip() for cell in column] for column in zip(*rows, strict=True)]
    if not _looks_like_row(titles, columns or [[] for _ in titles]):
        return None
    what = f"{path}, line {header.number} looks like data, not a header: {header.lines[0].strip()!r:.80}."
    # Years and the like rise from column to column, as data seldom does.
    whole = [int(cell) for cell in titles if re.fullmatch(r"[0-9]{1,9}", cell)]
    is_series = len(whole) == sum(map(cells.is_number, titles)) > 1 and whole == sorted(set(whole))
    is_known = _known(titles, keys) > 0
    if is_series and is_known:
        return None
    if is_known or titles == ["0", "1"] or (is_series and whole[0] >= 1900 and whole[-1] <= 2100):
        return f"{what} It is taken as the header. {HEADER_FIX}"
    raise InputError(
        f"{what} {HEADER_FIX} If it is the header, name one of its columns: "
        f"Csv(path, types={{{titles[-1]!r}: ...}})."
    )


def _looks_like_row(header: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    numbers = [cell for cell in header if cells.is_number(cell)]
    # pandas numbers columns that have no names.
    if len(numbers) > 2 and numbers == [str(at) for at in range(len(numbers))]:
        return False
    pairs = list(zip(header, columns, strict=True))
    for name, column in pairs:
        if cells.is_word(name) and sum(map(cells.is_number, column)) > len(column) / 2:
            return False
    repeated = sum(bool(name) and name in column for name, column in pairs)
    return bool(numbers) or repeated >= len(pairs) / 2


def _known(row: Sequence[str], keys: set[str]) -> int:
    return len(keys & {names.key(cell) for cell in row if cell.strip()})


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
