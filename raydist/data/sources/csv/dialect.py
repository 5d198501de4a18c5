"""Finds a CSV file's delimiter and header from its first lines."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence

from raydist.data import names
from raydist.data.csv import Csv, quote_of
from raydist.data.sources.csv import cells, notes, records
from raydist.data.sources.csv.records import MAX_ROW_CHARS, CsvRecord, Syntax
from raydist.data.sources.files import File
from raydist.errors import InputError

_DELIMITERS = ",;\t|"
_HEAD_LINES = 60
# A label, and then index:value for each feature that is not zero.
_LIBSVM = re.compile(r"[-+\d.,eE]+([ \t]+qid:\d+)?(?P<pair>[ \t]+\d+:[-+\d.eE]+)*\s*(#.*\n?)?")
_RULER = re.compile(r"\s*(?:[-=]{2,}\s+)*[-=]{2,}\s*")
NO_HEADER_FIX = "If the file has no header, name its columns: Csv(path, names=[...])."


@dataclasses.dataclass(frozen=True)
class Dialect:
    """Describes a CSV file: its syntax, its column names and what its rows look like.

    Attributes:
        may_be_short: Whether a row with too few cells can be padded at its end. It can't if spaces
            or unnamed columns align the cells, since any cell may then be the missing one.
        warning: A warning that the header may be a row of data.
    """

    syntax: Syntax
    header: list[str]
    profile: notes.TableProfile
    may_be_short: bool = False
    warning: str | None = None


@dataclasses.dataclass(frozen=True)
class _Attempt:
    """Holds the result of parsing a file's first lines with one candidate syntax.

    Attributes:
        at: The index in `rows` of the header, or of the first row if the file has no header.
        width: The most common number of cells in the second half of the rows.
        known: How many of the sought names are in the header.
        score: The higher it is, the likelier is the syntax.
    """

    syntax: Syntax
    rows: list[CsvRecord]
    at: int = 0
    width: int = 0
    known: int = 0
    score: tuple[float, ...] = ()


def find(
    file: File, options: Csv, hints: Sequence[str], wanted: Sequence[str], is_verbatim: bool
) -> Dialect:
    """Detects a file's dialect from its first lines.

    `hints` are the column names that the user expects. The `wanted` names also help to find the
    header, but may come from a file, and so don't prove that a line is one. `is_verbatim` keeps the
    rules that an older job began with (see `KnownSchema.reads_verbatim`).
    """
    stated = Syntax("", quote_of(options), options.encoding)
    with records.below_header(file, stated) as (stream, _):
        lines = [line for _ in range(_HEAD_LINES) if (line := stream.readline(MAX_ROW_CHARS))]
    if any(len(line) >= MAX_ROW_CHARS for line in lines):
        raise too_long(file)
    if re.search(r"[\x00-\x08]", "".join(lines[:3]).replace(options.delimiter or ",", "")):
        raise InputError(f"{file.path} is not a text file. If it is a spreadsheet, save it as CSV.")
    if not (is_verbatim or options.delimiter or len(options.names or ()) == 1):
        _refuse_libsvm(lines, file.path)
    keys = {names.key(hint) for hint in hints}
    best = _best_attempt(lines, stated, keys | set(map(names.key, wanted)), options, is_verbatim)
    syntax = best.syntax
    rows = best.rows
    if not rows:
        return Dialect(syntax, [], notes.TableProfile(0))
    if any(row.lines[1:] for row in rows):
        with records.rows_of(file, syntax) as whole:
            for row in itertools.islice(whole, len(rows)):
                records.check_quotes(row, syntax, file.path, bool(options.quote))
    if options.names:
        return _without_header(best, options.names, file.path)
    return _with_header(best, keys, file.path)


def _without_header(found: _Attempt, given: Sequence[str], path: str) -> Dialect:
    """Returns the dialect of a file whose column names are `given` by the user."""
    rows = found.rows[found.at :]
    if list(map(names.key, rows[0].cells)) == list(map(names.key, given)):
        raise InputError(
            f"{path} has a header on line {rows[0].number}, and names is for files that have none. "
            "Leave names out."
        )
    syntax = dataclasses.replace(found.syntax, skipped=rows[0].number - 1 if found.at else 0)
    # If no row has a cell for each name, it is likelier that there are too many names.
    may_be_short = syntax.delimiter != " " and any(len(row.cells) == len(given) for row in rows)
    return Dialect(syntax, list(given), notes.profile_of(rows, len(given)), may_be_short)


def _with_header(found: _Attempt, keys: set[str], path: str) -> Dialect:
    """Returns the dialect of a file that names its own columns."""
    syntax = found.syntax
    (row, *below) = found.rows[found.at :]
    titles = [cell.strip().strip(syntax.quote or "") for cell in row.cells]
    # NumPy writes a header as a comment.
    uncommented = [title.removeprefix("# ") for title in titles]
    if _count_sought(uncommented, keys) > _count_sought(titles, keys):
        titles = uncommented
    has_ruler = syntax.is_aligned and below and _RULER.fullmatch(below[0].lines[0])
    last = below.pop(0) if has_ruler else row
    return Dialect(
        dataclasses.replace(syntax, skipped=last.number + len(last.lines) - 1),
        titles,
        notes.profile_of(below, len(titles)),
        syntax.delimiter != " " and all(titles[1:-1]),
        _check_header(row, below, keys, path),
    )


def too_long(file: File) -> InputError:
    """Returns the error for a row over the size limit."""
    return InputError(
        f"{file.path} has a row over the limit of {MAX_ROW_CHARS:,} characters. Store such rows "
        "as Parquet."
    )


def _refuse_libsvm(lines: Sequence[str], path: str) -> None:
    found = [_LIBSVM.fullmatch(line) for line in lines if line.strip() and line[0] != "#"]
    if all(found) and any(match and match["pair"] for match in found):
        raise InputError(
            f"{path} is in the libsvm (svmlight) format, which raydist doesn't read. Load it with "
            "sklearn.datasets.load_svmlight_file, and give the Input its arrays: "
            "{'x': x.toarray(), 'y': y}."
        )


def _best_attempt(
    lines: Sequence[str], stated: Syntax, keys: set[str], options: Csv, is_verbatim: bool
) -> _Attempt:
    """Tries each candidate delimiter, then spaces, and returns the likeliest attempt."""

    def best(*syntaxes: Syntax) -> _Attempt:
        tried = (_read_as(lines, each, keys, options.names, is_verbatim) for each in syntaxes)
        return max(tried, key=lambda attempt: attempt.score)

    spaced = dataclasses.replace(stated, delimiter=" ")
    aligned = dataclasses.replace(spaced, is_aligned=True)
    delimiters = [each for each in options.delimiter or _DELIMITERS if each != stated.quote]
    # Delimiters that the lines lack all give the same records, so only the first is tried.
    absent = [each for each in delimiters if not any(each in line for line in lines)]
    delimiters = [each for each in delimiters if each not in absent[1:]]
    found = best(*(dataclasses.replace(stated, delimiter=each) for each in delimiters))
    if is_verbatim or not found.rows:
        return found
    if options.delimiter == " ":
        # Two spaces enclose an empty cell, unless taking runs of spaces as one fits better.
        runs = best(aligned)
        return runs if runs.score[:-2] > found.score[:-2] else found
    if options.delimiter or found.known or found.width == len(options.names or ()):
        return found
    other = best(aligned, spaced)
    return other if _is_spaced_table(other, found, options.names) else found


def _is_spaced_table(spaced: _Attempt, rival: _Attempt, given: Sequence[str] | None) -> bool:
    """Returns whether spaces separate a file's columns, where `rival` has another delimiter.

    A single column of text has spaces too, so sought names or numbers must support that.
    """
    if given or spaced.width < 2:
        return spaced.width == len(given or ())
    titles, *below = spaced.rows[spaced.at :]
    rows = [row for row in below if len(row.cells) == spaced.width]
    if len(titles.cells) != spaced.width or len(rows) < len(below) / 2:
        return False
    numbers = len(notes.profile_of(rows, spaced.width).numbers)
    if spaced.known:
        return spaced.known > 1 or numbers > 0
    has_thousands = all(cells.is_number(row.lines[0]) for row in rows)
    return rival.width == 1 and numbers > spaced.width / 2 and not has_thousands


def _read_as(
    lines: Sequence[str],
    syntax: Syntax,
    keys: set[str],
    given: Sequence[str] | None,
    is_verbatim: bool,
) -> _Attempt:
    """Parses the lines with one syntax, finds the header, and scores the result."""
    with records.long_cells():
        rows = list(records.parse(lines, syntax))
    if not rows:
        return _Attempt(syntax, rows)
    # The lines at the end are data, whatever stands above the header.
    widths = collections.Counter(len(row.cells) for row in reversed(rows[len(rows) // 2 :]))
    width = widths.most_common(1)[0][0]
    if syntax.delimiter == " " and not is_verbatim:
        rows = [_uncommented(row) if len(row.cells) == width + 1 else row for row in rows]
    agreeing = sum(len(row.lines) for row in rows if len(row.cells) == width)
    # Commas may also occur in the cells of every line, as in 0,5;1,5.
    last = [cell for row in rows[-5:] for cell in row.cells]
    share_of_numbers = sum(map(cells.is_number, last)) / max(len(last), 1)
    fit = (agreeing if width > 1 else 0), share_of_numbers, width
    if given:
        at = 0
        if not is_verbatim and any(map(cells.is_number, rows[-1].cells[:1])):
            at = next((at for at, row in enumerate(rows) if row.lines[0][0] != "#"), 0)
        return _Attempt(syntax, rows, at, width, 0, (width == len(given), *fit))
    at = _find_header(rows, width, keys)
    titles = rows[at].cells
    # Only spaces must give each row all its cells, since they can't show which ones are empty.
    may_differ = syntax.delimiter != " " and any(row.cells[1:] for row in rows[at + 1 :])
    is_whole = len(titles) == width or (may_differ and len(titles) >= _used_cells(rows[-1]))
    known = _count_sought(titles, keys)
    return _Attempt(syntax, rows, at, width, known, (known, is_whole and len(titles) > 1, *fit))


def _uncommented(row: CsvRecord) -> CsvRecord:
    """Drops a first cell of "#", since NumPy writes a header as a comment."""
    return dataclasses.replace(row, cells=row.cells[1:]) if row.cells[0] == "#" else row


def _find_header(rows: Sequence[CsvRecord], width: int, keys: set[str]) -> int:
    """Returns the index of the header among `rows`, most of which have `width` cells.

    `keys` are the normalized names of the columns that are sought.
    """
    fullest = max(_filled(row.cells) for row in rows)

    def is_full(row: Sequence[str]) -> bool:
        # A title fills one cell or two, though a spreadsheet pads it to the table's width.
        # pandas leaves its index's name empty.
        return _filled(row) > min(fullest, width) / 2 or 0 < _filled(row[1:]) == width - 1

    def score(at: int) -> tuple[int, bool]:
        row = rows[at].cells
        return _count_sought(row, keys), len(row) == width and is_full(row)

    at = max(range(len(rows)), key=score)
    first = [cell.strip() for cell in rows[at].cells]
    if at == 0 or _count_sought(first, keys):
        return at
    columns = _columns(rows[at + 1 :], len(first))
    if _heads_numbers(first, columns):
        return at
    # Where rows leave off empty cells, or end with a delimiter, the header has another width.
    others = [
        above
        for above, row in enumerate(rows[:at])
        if is_full(row.cells) and len(row.cells) > 1
        if len(row.cells) > width or len(row.cells) >= max(map(_used_cells, rows[above:]))
    ]
    widest = max(others, key=lambda above: len(rows[above].cells), default=None)
    if widest is None:
        return at
    has_like_rows = any(len(row.cells) > width for row in rows[widest + 1 :])
    return widest if has_like_rows or (width > 1 and _looks_like_row(first, columns)) else at


def _columns(rows: Sequence[CsvRecord], width: int) -> list[list[str]]:
    """Returns the cells column by column, of the rows that have `width` cells."""
    return [
        [row.cells[at].strip() for row in rows if len(row.cells) == width] for at in range(width)
    ]


def _check_header(
    header: CsvRecord, below: Sequence[CsvRecord], keys: set[str], path: str
) -> str | None:
    """Raises if the header looks like data, or returns a warning if it may still be a header."""
    titles = [cell.strip() for cell in header.cells]
    columns = _columns(below, len(titles))
    if not _looks_like_row(titles, columns):
        return None
    what = f"{path}, line {header.number} looks like data, not a header: {header.lines[0].strip()!r:.80}."
    # Years and the like rise from column to column, as data seldom does.
    whole = [int(cell) for cell in titles if re.fullmatch(r"[0-9]{1,9}", cell)]
    is_series = len(whole) == sum(map(cells.is_number, titles)) > 1 and whole == sorted(set(whole))
    is_known = _count_sought(titles, keys) > 0
    if is_series and is_known:
        return None
    is_years = is_series and all(map(_is_year, map(str, whole)))
    # A real header of years, or of pandas' column numbers, differs from the values below it.
    is_like_values = all(
        title in column or (is_years and column and all(map(_is_year, column)))
        for title, column in zip(titles, columns, strict=True)
        if cells.is_number(title)
    )
    if is_known or ((is_years or titles == ["0", "1"]) and not is_like_values):
        return f"{what} It is taken as the header. {NO_HEADER_FIX}"
    raise InputError(
        f"{what} {NO_HEADER_FIX} If it is the header, name one of its columns: "
        f"Csv(path, types={{{titles[-1]!r}: ...}})."
    )


def _looks_like_row(header: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    """Returns whether a header looks like data: it has numbers, or repeats its columns' values."""
    numbers = [cell for cell in header if cells.is_number(cell)]
    # pandas numbers columns that have no names.
    if len(numbers) > 2 and numbers == [str(at) for at in range(len(numbers))]:
        return False
    if _heads_numbers(header, columns):
        return False
    pairs = list(zip(header, columns, strict=True))
    repeated = sum(bool(name) and name in column for name, column in pairs)
    return bool(numbers) or repeated >= len(pairs) / 2


def _heads_numbers(header: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    """Returns whether a word stands above a column of numbers."""
    return any(
        cells.is_word(name) and sum(map(cells.is_number, column)) > len(column) / 2
        for name, column in zip(header, columns, strict=True)
    )


def _is_year(cell: str) -> bool:
    return bool(re.fullmatch(r"19\d\d|20\d\d|2100", cell))


def _used_cells(row: CsvRecord) -> int:
    """Counts a row's cells up to the last that is not empty."""
    return max((at + 1 for at, cell in enumerate(row.cells) if cell.strip()), default=0)


def _count_sought(row: Sequence[str], keys: set[str]) -> int:
    """Counts the sought names that are among a row's cells."""
    return len(keys & {names.key(cell) for cell in row if cell.strip()})


def _filled(row: Sequence[str]) -> int:
    """Counts the cells that are not empty."""
    return sum(bool(cell.strip()) for cell in row)
