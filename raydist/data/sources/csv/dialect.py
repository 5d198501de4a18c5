"""Finds a CSV file's delimiter and header from its first lines."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence

from raydist.data import names
from raydist.data.csv import Csv, quote_of
from raydist.data.sources.csv import cells, header, notes, records
from raydist.data.sources.csv.records import MAX_ROW_CHARS, CsvRecord, Syntax
from raydist.data.sources.files import File
from raydist.errors import InputError

_DELIMITERS = ",;\t|"
_HEAD_LINES = 60
# A label, and then index:value for each feature that is not zero.
_LIBSVM = re.compile(r"[-+\d.,eE]+([ \t]+qid:\d+)?(?P<pair>[ \t]+\d+:[-+\d.eE]+)*\s*(#.*\n?)?")
_RULER = re.compile(r"\s*(?:[-=]{2,}\s+)*[-=]{2,}\s*")


@dataclasses.dataclass(frozen=True)
class Dialect:
    """A file's syntax, its columns and what its rows are like.

    Attributes:
        may_be_short: Whether a row that has too few cells lacks its last ones. Where spaces or
            unnamed columns align the cells, it may lack any.
        warning: It is about the header.
    """

    syntax: Syntax
    header: list[str]
    pattern: notes.Pattern
    may_be_short: bool = False
    warning: str | None = None


@dataclasses.dataclass(frozen=True)
class _Attempt:
    """The records that one syntax makes of a file's first lines.

    Attributes:
        at: Which of them is the header, or the first row if the file has none.
        width: How many cells most of the last ones have.
        known: How many of the header's names were sought.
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
    """`hints` are names that the user expects. `wanted` may come from a header, so prove nothing."""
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
    syntax, rows = best.syntax, best.rows
    if not rows:
        return Dialect(syntax, [], notes.Pattern(0))
    if any(row.lines[1:] for row in rows):
        with records.rows_of(file, syntax) as whole:
            for row in itertools.islice(whole, len(rows)):
                records.check_quotes(row, syntax, file.path, bool(options.quote))
    if options.names:
        return _without_header(best, options.names, file.path)
    return _with_header(best, keys, file.path)


def _without_header(found: _Attempt, given: Sequence[str], path: str) -> Dialect:
    rows = found.rows[found.at :]
    if list(map(names.key, rows[0].cells)) == list(map(names.key, given)):
        raise InputError(
            f"{path} has a header on line {rows[0].number}, and names is for files that have none. "
            "Leave names out."
        )
    syntax = dataclasses.replace(found.syntax, skipped=rows[0].number - 1 if found.at else 0)
    # If no row has a cell for each name, there are rather too many names.
    may_be_short = syntax.delimiter != " " and any(len(row.cells) == len(given) for row in rows)
    return Dialect(syntax, list(given), notes.pattern_of(rows, len(given)), may_be_short)


def _with_header(found: _Attempt, keys: set[str], path: str) -> Dialect:
    syntax = found.syntax
    (row, *below) = found.rows[found.at :]
    titles = [cell.strip().strip(syntax.quote or "") for cell in row.cells]
    # NumPy writes a header as a comment.
    uncommented = [title.removeprefix("# ") for title in titles]
    if header.known(uncommented, keys) > header.known(titles, keys):
        titles = uncommented
    has_ruler = syntax.is_aligned and below and _RULER.fullmatch(below[0].lines[0])
    last = below.pop(0) if has_ruler else row
    return Dialect(
        dataclasses.replace(syntax, skipped=last.number + len(last.lines) - 1),
        titles,
        notes.pattern_of(below, len(titles)),
        syntax.delimiter != " " and all(titles[1:-1]),
        header.check(row, below, keys, path),
    )


def too_long(file: File) -> InputError:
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
    def best(*syntaxes: Syntax) -> _Attempt:
        tried = (_read_as(lines, each, keys, options.names, is_verbatim) for each in syntaxes)
        return max(tried, key=lambda attempt: attempt.score)

    spaced = dataclasses.replace(stated, delimiter=" ")
    aligned = dataclasses.replace(spaced, is_aligned=True)
    delimiters = [each for each in options.delimiter or _DELIMITERS if each != stated.quote]
    # Those that the lines lack all give the same records, so only the first of them is tried.
    absent = [each for each in delimiters if not any(each in line for line in lines)]
    delimiters = [each for each in delimiters if each not in absent[1:]]
    found = best(*(dataclasses.replace(stated, delimiter=each) for each in delimiters))
    if is_verbatim or not found.rows:
        return found
    if options.delimiter == " ":
        # Two spaces stand for an empty cell, unless only their runs make a table of the lines.
        runs = best(aligned)
        return runs if runs.score[:-2] > found.score[:-2] else found
    if options.delimiter or found.known or found.width == len(options.names or ()):
        return found
    other = best(aligned, spaced)
    return other if _is_spaced_table(other, found, options.names) else found


def _is_spaced_table(spaced: _Attempt, rival: _Attempt, given: Sequence[str] | None) -> bool:
    """A single column of text has spaces too, so names or numbers must speak for them."""
    if given or spaced.width < 2:
        return spaced.width == len(given or ())
    titles, *below = spaced.rows[spaced.at :]
    rows = [row for row in below if len(row.cells) == spaced.width]
    if len(titles.cells) != spaced.width or len(rows) < len(below) / 2:
        return False
    numbers = len(notes.pattern_of(rows, spaced.width).numbers)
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
    with records.long_cells():
        rows = list(records.each(lines, syntax))
    if not rows:
        return _Attempt(syntax, rows)
    # The lines at the end are data, whatever stands above the header.
    widths = collections.Counter(len(row.cells) for row in reversed(rows[len(rows) // 2 :]))
    width = widths.most_common(1)[0][0]
    if syntax.delimiter == " " and not is_verbatim:
        rows = [_uncommented(row) if len(row.cells) == width + 1 else row for row in rows]
    agreeing = sum(len(row.lines) for row in rows if len(row.cells) == width)
    # Commas may also stand in the cells of every line, as in 0,5;1,5.
    last = [cell for row in rows[-5:] for cell in row.cells]
    fit = agreeing * (width > 1), sum(map(cells.is_number, last)) / max(len(last), 1), width
    if given:
        at = 0
        if not is_verbatim and any(map(cells.is_number, rows[-1].cells[:1])):
            at = next((at for at, row in enumerate(rows) if row.lines[0][0] != "#"), 0)
        return _Attempt(syntax, rows, at, width, 0, (width == len(given), *fit))
    at = header.find(rows, width, keys)
    titles = rows[at].cells
    # Only spaces must give each row all its cells, since they can't show which ones are empty.
    may_differ = syntax.delimiter != " " and any(row.cells[1:] for row in rows[at + 1 :])
    is_whole = len(titles) == width or (may_differ and len(titles) >= header.used_cells(rows[-1]))
    known = header.known(titles, keys)
    return _Attempt(syntax, rows, at, width, known, (known, is_whole and len(titles) > 1, *fit))


def _uncommented(row: CsvRecord) -> CsvRecord:
    """NumPy writes a header as a comment."""
    return dataclasses.replace(row, cells=row.cells[1:]) if row.cells[0] == "#" else row
