"""Parses CSV record by record with Python's `csv`, which unlike Arrow tells each row's line."""

import _csv
import contextlib
import csv
import dataclasses
import io
import itertools
import re
import threading
from collections.abc import Collection, Iterable, Iterator

from raydist.data.sources import text
from raydist.data.sources.csv import cells
from raydist.data.sources.files import File
from raydist.errors import InputError

MAX_ROW_CHARS = 4 << 20
ENCODING_FIX = "To settle it, use Csv(path, encoding='{}'), or save the file as UTF-8."
BLANK = ' \t"\x1a'
_MANY_LINES = 12
_limit_lock = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Syntax:
    """Holds the rules that split a file into cells.

    Attributes:
        skipped: How many lines come before the first row of data.
        is_aligned: Whether any run of spaces and tabs is one delimiter.
    """

    delimiter: str
    quote: str | None
    encoding: str | None
    skipped: int = 0
    is_aligned: bool = False


# One is made for each row, and a frozen class is slower to make.
@dataclasses.dataclass(slots=True)
class CsvRecord:
    """Holds one row's cells, the lines that it spans, and the number of its first line."""

    cells: list[str]
    lines: list[str]
    number: int
    is_blank: bool = False


def parse(
    lines: Iterable[str], syntax: Syntax, first: int = 1, *, with_blanks: bool = False
) -> Iterator[CsvRecord]:
    """Yields the records in `lines`, whose first has the number `first`.

    A record with a cell over the size limit is yielded with no cells, and is the last.
    """
    parsed, kept = itertools.tee(line.removesuffix("\n") + "\n" for line in lines)
    reader = _reader(parsed, syntax)
    done = 0
    try:
        for found in reader:
            taken = list(itertools.islice(kept, reader.line_num - done))
            is_blank = not (taken[1:] or any(cell.strip(BLANK) for cell in found))
            if with_blanks or not is_blank:
                yield CsvRecord(found, taken, first + done, is_blank)
            done = reader.line_num
    except csv.Error:
        yield CsvRecord([], list(itertools.islice(kept, reader.line_num - done)), first + done)


@contextlib.contextmanager
def long_cells() -> Iterator[None]:
    """Lifts the `csv` module's limit on a cell's size, and restores it, as it is process-wide."""
    with _limit_lock:
        limit = csv.field_size_limit(MAX_ROW_CHARS)
        try:
            yield
        finally:
            csv.field_size_limit(limit)


@contextlib.contextmanager
def below_header(file: File, syntax: Syntax) -> Iterator[tuple[io.TextIOWrapper, text.Utf8Stream]]:
    """Opens a file as text, after the lines that `syntax` skips."""
    with file.reading("CSV"), text.opened(file, syntax.encoding, ENCODING_FIX) as (stream, decoded):
        for _ in range(syntax.skipped):
            stream.readline()
        yield stream, decoded


@contextlib.contextmanager
def rows_of(file: File, syntax: Syntax) -> Iterator[Iterator[CsvRecord]]:
    """Opens a file as an iterator of the records after the lines that `syntax` skips."""
    with below_header(file, syntax) as (stream, _), long_cells():
        yield parse(stream, syntax, syntax.skipped + 1)


def line_of(file: File, syntax: Syntax, row: int) -> int | None:
    """Returns the number of a row's line, for a message, or `None` if the file can't be read."""
    with contextlib.suppress(InputError), rows_of(file, syntax) as rows:
        return next((record.number for record in itertools.islice(rows, row, None)), None)
    return None


def check_quotes(
    record: CsvRecord, syntax: Syntax, path: str, is_stated: bool, numbers: Collection[int] = ()
) -> str | None:
    """Raises if a quote in a record swallows rows, and returns a warning if it may.

    With `is_stated`, the user has named the quote character, so balanced quotes are trusted.
    `numbers` are the table's numeric columns, which help to tell swallowed rows from prose.
    """
    if not syntax.quote or not (record.lines[1:] or "\n" in "".join(record.cells[-1:])):
        return None
    start = f"{path}, line {record.number}: a quote"
    shown = f"{record.lines[0].strip()!r:.80}"
    fix = "Close it, or if quotes are plain text in this file, use Csv(path, quote=False)."
    blanks = " \t".replace(syntax.delimiter, "")
    spaced = rf"(?<={re.escape(syntax.quote)})[{blanks}]+(?={re.escape(syntax.delimiter)}|$)"
    try:
        next(_reader([re.sub(spaced, "", line) for line in record.lines], syntax, strict=True))
    except csv.Error:
        raise InputError(
            f"{start} is not closed, so it would swallow the rows below: {shown}. {fix}"
        ) from None
    rows = [line.split(syntax.delimiter) for line in record.lines if line.strip()]
    if is_stated or len(rows) < 2 or any(len(row) != len(record.cells) for row in rows):
        return None
    numbers = [at for at in numbers if at < len(record.cells)]
    warning = (
        f"{start} runs on to line {record.number + len(record.lines) - 1}, over what look like "
        f"rows of their own: {shown}. {fix} If they are one cell, say so with "
        f"Csv(path, quote={syntax.quote!r})."
    )
    found = [row[at].strip().strip(syntax.quote) for row in rows for at in numbers]
    if _are_a_table(rows, syntax.delimiter) or (found and all(map(cells.is_number, found))):
        raise InputError(warning)
    is_prose = any(map(cells.is_word, found))
    return None if is_prose else warning


def _are_a_table(rows: list[list[str]], delimiter: str) -> bool:
    """Returns whether the lines of a quoted cell look like rows of a table.

    Prose has commas too, but seldom tabs, a column of numbers, or as many commas on many lines.
    """
    if len(rows[0]) == 1 or len(rows) < 3:
        return False
    has_numbers = any(all(map(cells.is_number, column)) for column in zip(*rows, strict=True))
    return delimiter == "\t" or has_numbers or len(rows) >= _MANY_LINES


def _reader(lines: Iterable[str], syntax: Syntax, *, strict: bool = False) -> "_csv.Reader":
    if syntax.is_aligned:
        lines = (line.replace("\t", " ").strip(" \n") + "\n" for line in lines)
    return csv.reader(
        lines,
        skipinitialspace=syntax.is_aligned,
        delimiter=syntax.delimiter,
        quotechar=syntax.quote,
        quoting=csv.QUOTE_MINIMAL if syntax.quote else csv.QUOTE_NONE,
        strict=strict,
    )
