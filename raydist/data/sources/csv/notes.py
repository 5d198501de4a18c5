"""Tells the notes below a table, such as its source or its totals, from its last rows."""

import contextlib
import dataclasses
import io
import math
import re
from collections.abc import Sequence

from raydist.data.sources.csv import cells, records
from raydist.data.sources.csv.records import CsvRecord, Syntax

# Notes are sought in this much of a file's end.
TAIL_CHARS, _TAIL_LINES = 16 << 10, 40
_MARKED = re.compile(r"(?i)# |(data )?(source|note|footnote)s?\s*(:|$)")
_TOTAL = re.compile(r"(?i)(grand )?(total|sum)s?:?")


@dataclasses.dataclass(frozen=True)
class Pattern:
    """What a table's first rows are like.

    Attributes:
        numbers: The columns that hold mostly numbers.
        has_gaps: Whether blank lines stand between rows.
        has_marks: Whether rows begin as notes do.
        is_padded: Whether a space follows each delimiter, as it does a comma in a sentence.
    """

    width: int
    numbers: frozenset[int] = frozenset()
    has_gaps: bool = False
    has_marks: bool = False
    is_padded: bool = False


def pattern_of(rows: Sequence[CsvRecord], width: int) -> Pattern:
    """Learns from the first half of the head's rows, since a short file's notes are among them."""
    rows = rows[: (len(rows) + 1) // 2]
    numbers = set()
    for at in range(width):
        found = (row.cells[at].strip() for row in rows if at < len(row.cells))
        filled = [cell for cell in found if cell and not cells.is_missing(cell)]
        if sum(map(cells.is_number, filled)) > len(filled) / 2:
            numbers.add(at)
    return Pattern(
        width,
        frozenset(numbers),
        bool(rows) and rows[-1].number - rows[0].number > sum(len(row.lines) for row in rows[:-1]),
        any(_MARKED.match(cell) for row in rows for cell in row.cells[:1]),
        any(row.cells[1:] and _is_sentence(row.cells) for row in rows),
    )


def find(text: str, syntax: Syntax, pattern: Pattern, *, keeps_full_rows: bool) -> int:
    """Returns where the notes begin in `text`, which ends a file, or its length if it has none.

    With `keeps_full_rows`, no line that has as many cells as the table is a note.
    """
    lines = list(io.StringIO(text[-TAIL_CHARS:]))[-_TAIL_LINES:]
    start = at = len(text) - sum(map(len, lines))
    found, is_after_gap = None, False
    above: list[Sequence[str]] = []
    for line in lines:
        row = next(records.each([line], syntax), None)
        if row is None:
            is_after_gap = not pattern.has_gaps
        elif (
            # The first line may be a part of one, and a table needs a row.
            at > start
            and row.cells
            and not (syntax.quote and line.count(syntax.quote) % 2)
            and not (keeps_full_rows and len(row.cells) == pattern.width)
            and (
                _is_note(row.cells, syntax, pattern, is_after_gap, may_be_cut=line[-1] != "\n")
                or _adds_up(row.cells, above[1:], pattern)
            )
        ):
            found = found or at
        else:
            found, is_after_gap = None, False
            above.append(row.cells)
        at += len(line)
    return found or len(text)


def _is_note(
    row: Sequence[str], syntax: Syntax, pattern: Pattern, is_after_gap: bool, *, may_be_cut: bool
) -> bool:
    first = row[0].strip()
    words = " ".join(row) if syntax.delimiter == " " else first
    is_marked = bool(_MARKED.match(words)) and not pattern.has_marks
    # Neither a row nor what is left of a cut one has a word where the table has numbers.
    is_no_row = 0 in pattern.numbers and (cells.is_word(first) or first.startswith(("#", "*")))
    if pattern.width == 1:
        return is_after_gap and (is_no_row or is_marked)
    if _TOTAL.fullmatch(first):
        return is_no_row or (is_after_gap and not may_be_cut)
    if syntax.delimiter == " " or pattern.is_padded:
        has_numbers = all(
            at < len(row) and cells.is_number(row[at]) for at in pattern.numbers - {0}
        )
        is_prose = len(row) != pattern.width or not has_numbers
    else:
        is_prose = _is_sentence(row)
    if not is_prose:
        return False
    if is_no_row:
        return is_after_gap or is_marked or " " in words
    if is_after_gap:
        return is_marked or (cells.is_word(words) and " " in words and not may_be_cut)
    return is_marked and not may_be_cut


def _adds_up(row: Sequence[str], above: Sequence[Sequence[str]], pattern: Pattern) -> bool:
    """Whether a row that is called a total is one: it has at least the sum of the last rows."""
    if len(above) < 2 or len(row) != pattern.width or not _TOTAL.fullmatch(row[0].strip()):
        return False
    for at in pattern.numbers:
        with contextlib.suppress(ValueError, IndexError):
            total, *parts = (float(each[at].replace(",", ".") or 0) for each in (row, *above))
            if total >= math.fsum(parts) > max(parts) > 0:
                return True
    return False


def _is_sentence(row: Sequence[str]) -> bool:
    """Whether it is one cell, apart from a spreadsheet's padding and the commas of a sentence."""
    return all(cell.startswith(" ") for cell in row[1:] if cell)
