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
TAIL_CHARS = 16 << 10
_TAIL_LINES = 40
_MARKED = re.compile(r"(?i)# |(data )?(source|note|footnote)s?\s*(:|$)")
_TOTAL = re.compile(r"(?i)(grand )?(total|sum)s?:?")


@dataclasses.dataclass(frozen=True)
class TableProfile:
    """Describes a table's first rows, with which its last lines are compared.

    Attributes:
        numbers: The indices of the columns that hold mostly numbers.
        has_gaps: Whether there are blank lines between rows.
        has_marks: Whether any row begins as a note does, with "Source:" or the like.
        is_padded: Whether a space follows each delimiter, as it follows a comma in a sentence.
    """

    width: int
    numbers: frozenset[int] = frozenset()
    has_gaps: bool = False
    has_marks: bool = False
    is_padded: bool = False


def profile_of(rows: Sequence[CsvRecord], width: int) -> TableProfile:
    """Returns the profile of the first half of `rows`, since a short file's notes are among them."""
    rows = rows[: (len(rows) + 1) // 2]
    numbers = set()
    for at in range(width):
        found = (row.cells[at].strip() for row in rows if at < len(row.cells))
        filled = [cell for cell in found if cell and not cells.is_missing(cell)]
        if sum(map(cells.is_number, filled)) > len(filled) / 2:
            numbers.add(at)
    lines_in_rows = sum(len(row.lines) for row in rows[:-1])
    return TableProfile(
        width,
        frozenset(numbers),
        has_gaps=bool(rows) and rows[-1].number - rows[0].number > lines_in_rows,
        has_marks=any(_MARKED.match(cell) for row in rows for cell in row.cells[:1]),
        is_padded=any(row.cells[1:] and _is_sentence(row.cells) for row in rows),
    )


def find(text: str, syntax: Syntax, profile: TableProfile, *, keeps_full_rows: bool) -> int:
    """Returns where the notes begin in `text`, which ends a file, or its length if it has none.

    With `keeps_full_rows`, no line that has as many cells as the table is a note.
    """
    lines = list(io.StringIO(text[-TAIL_CHARS:]))[-_TAIL_LINES:]
    start = len(text) - sum(map(len, lines))
    at = start
    found = None
    is_after_gap = False
    above: list[Sequence[str]] = []
    for line in lines:
        row = next(records.parse([line], syntax), None)
        if row is None:
            is_after_gap = not profile.has_gaps
        elif (
            # The first line may be incomplete, and a table needs at least one row.
            at > start
            and row.cells
            and not (syntax.quote and line.count(syntax.quote) % 2)
            and not (keeps_full_rows and len(row.cells) == profile.width)
            and (
                _is_note(row.cells, syntax, profile, is_after_gap, may_be_cut=line[-1] != "\n")
                or _adds_up(row.cells, above[1:], profile)
            )
        ):
            found = found or at
        else:
            found = None
            is_after_gap = False
            above.append(row.cells)
        at += len(line)
    return found or len(text)


def _is_note(
    row: Sequence[str],
    syntax: Syntax,
    profile: TableProfile,
    is_after_gap: bool,
    *,
    may_be_cut: bool,
) -> bool:
    """Returns whether a line is a note. `may_be_cut` says that it may be a truncated last row."""
    first = row[0].strip()
    words = " ".join(row) if syntax.delimiter == " " else first
    is_marked = bool(_MARKED.match(words)) and not profile.has_marks
    # No row, not even a truncated one, has a word where the table has numbers.
    is_no_row = 0 in profile.numbers and (cells.is_word(first) or first.startswith(("#", "*")))
    if profile.width == 1:
        return is_after_gap and (is_no_row or is_marked)
    if _TOTAL.fullmatch(first):
        return is_no_row or (is_after_gap and not may_be_cut)
    if syntax.delimiter == " " or profile.is_padded:
        has_numbers = all(
            at < len(row) and cells.is_number(row[at]) for at in profile.numbers - {0}
        )
        is_prose = len(row) != profile.width or not has_numbers
    else:
        is_prose = _is_sentence(row)
    if not is_prose:
        return False
    if is_no_row:
        return is_after_gap or is_marked or " " in words
    if is_after_gap:
        return is_marked or (cells.is_word(words) and " " in words and not may_be_cut)
    return is_marked and not may_be_cut


def _adds_up(row: Sequence[str], above: Sequence[Sequence[str]], profile: TableProfile) -> bool:
    """Returns whether a row is a total: it is called one, and is at least the sum of those above."""
    if len(above) < 2 or len(row) != profile.width or not _TOTAL.fullmatch(row[0].strip()):
        return False
    for at in profile.numbers:
        with contextlib.suppress(ValueError, IndexError):
            total, *parts = (float(each[at].replace(",", ".") or 0) for each in (row, *above))
            if total >= math.fsum(parts) > max(parts) > 0:
                return True
    return False


def _is_sentence(row: Sequence[str]) -> bool:
    """Returns whether a row is one sentence, split only by its commas or a spreadsheet's padding."""
    return all(cell.startswith(" ") for cell in row[1:] if cell)
