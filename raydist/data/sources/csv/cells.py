"""Tells which cell types (whole numbers, decimals and so on) fit a CSV column, and converts it."""

import contextlib
import dataclasses
import re

import pyarrow as pa
import pyarrow.compute as pc

# The cell types. POINT and COMMA are decimal numbers with that decimal mark.
WHOLE = "whole"
POINT = "point"
COMMA = "comma"
BOOLEAN = "boolean"
TEXT = "text"
EMPTY = "empty"

_TYPES = {WHOLE: pa.int64(), BOOLEAN: pa.bool_(), TEXT: pa.large_string(), EMPTY: pa.null()}
_MISSING = ["na", "n/a", "#n/a", "nan", "null", "none"]
_DIGIT_GROUP_MARKS = "[ '’\u00a0\u202f]"  # noqa: RUF001
_SIGN = "[-+\u2212]?"


def _number(decimal: str, thousands: str) -> str:
    """Returns the regex for a number with this decimal mark and this thousands separator."""
    whole = rf"(\d+|[1-9]\d{{0,2}}(({thousands}|{_DIGIT_GROUP_MARKS})\d{{3}})+)"
    finite = rf"{_SIGN}({whole}({decimal}\d*)?|{decimal}\d+)([eE][-+]?\d+)?"
    return rf"^{finite}$|^[-+]?(?i:inf|infinity)$"


_PATTERNS = {
    WHOLE: rf"^{_SIGN}\d+$",
    POINT: _number(r"\.", ","),
    COMMA: _number(",", r"\."),
    BOOLEAN: "^(?i:true|false)$",
}
_ANY_NUMBER = re.compile(f"{_PATTERNS[POINT]}|{_PATTERNS[COMMA]}")


@dataclasses.dataclass(frozen=True)
class CellStats:
    """Holds statistics of some cells of one column.

    Attributes:
        could_be: The cell types that fit all the cells, or `None` if they are all missing.
        numbers: How many cells are numbers.
        others: How many cells are neither numbers nor missing.
        first_non_number: The row and the text of the first cell that is not a number.
        first_with_mark: The row and the text of the first number with a point or a comma.
        zero_padded: The first whole number with a leading zero, such as a postal code.
        is_binary: Whether all cells are 0 or 1.
        first_ambiguous: In a label, the row and the text of the first cell, such as `NA`, that may
            be either a class or a missing value.
    """

    could_be: frozenset[str] | None
    numbers: int = 0
    others: int = 0
    first_non_number: tuple[int, str] | None = None
    first_with_mark: tuple[int, str] | None = None
    zero_padded: str = ""
    is_binary: bool = False
    first_ambiguous: tuple[int, str] | None = None


def is_number(cell: str) -> bool:
    return bool(_ANY_NUMBER.match(cell.strip()))


def is_missing(cell: str) -> bool:
    """Returns whether a cell would mean a missing value in a column of numbers."""
    return cell.lower() in _MISSING


def is_word(cell: str) -> bool:
    """Returns whether a cell has letters, and is neither a number nor a mark for a missing one."""
    return any(map(str.isalpha, cell)) and not is_missing(cell) and not is_number(cell)


def inspect(column: pa.Array, decimal: str | None) -> CellStats:
    """Returns the statistics of a column of text. `decimal` is the decimal mark, if it is known."""
    marks = [POINT, COMMA]
    if decimal:
        marks = [COMMA if decimal == "," else POINT]
    if stats := _inspect_whole(column, marks):
        return stats
    column = _without_missing(column)
    if stats := _inspect_whole(column, marks):
        return stats
    matches = {
        name: pc.match_substring_regex(column, _PATTERNS[name]) for name in (WHOLE, *marks, BOOLEAN)
    }
    could_be = {name for name, matched in matches.items() if pc.all(matched).as_py()}
    if WHOLE in could_be and _as_whole(_plain_numbers(column, WHOLE)) is None:
        could_be = set()  # Ids beyond 64 bits stay exact only as text.
    are_numbers = pc.or_(matches[marks[0]], matches[marks[-1]])
    numbers = pc.sum(are_numbers).as_py()
    are_marked = pc.match_substring_regex(column, "[.,]") if numbers else are_numbers
    return CellStats(
        frozenset(could_be),
        numbers,
        len(column) - column.null_count - numbers,
        first(column, pc.invert(are_numbers)),
        first(column, pc.and_(are_numbers, are_marked)),
        _first_zero_padded(column.filter(matches[WHOLE])) if could_be else "",
    )


def _inspect_whole(column: pa.Array, marks: list[str]) -> CellStats | None:
    """Returns the statistics if all cells are whole numbers or null, and otherwise `None`.

    This is the fast path for the commonest kind of column.
    """
    if column.null_count == len(column):
        return CellStats(None)
    if (values := _as_whole(column)) is None:
        return None
    zero_padded = _first_zero_padded(column)
    # Arrow's cast takes hexadecimal too.
    if zero_padded and pc.any(pc.match_substring(column, "x", ignore_case=True)).as_py():
        return None
    is_binary = {*pc.min_max(values).as_py().values()} <= {0, 1}
    numbers = len(column) - column.null_count
    return CellStats(
        frozenset([WHOLE, *marks]), numbers, zero_padded=zero_padded, is_binary=is_binary
    )


def _first_zero_padded(column: pa.Array) -> str:
    found = first(column, pc.and_(pc.starts_with(column, "0"), pc.not_equal(column, "0")))
    return found[1] if found else ""


def type_of(cell_type: str) -> pa.DataType:
    """Returns the Arrow type that a cell type is converted to."""
    return _TYPES.get(cell_type, pa.float64())


def convert(column: pa.Array, cell_type: str) -> pa.Array:
    """Converts a column of text to the Arrow type of `cell_type`."""
    if cell_type == TEXT:
        return column
    if cell_type == EMPTY:
        return pa.nulls(len(column))
    kind = type_of(cell_type)
    if cell_type != COMMA:
        with contextlib.suppress(pa.ArrowInvalid):
            return column.cast(kind)
    return _plain_numbers(_without_missing(column), cell_type).cast(kind)


def _without_missing(column: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(pc.utf8_lower(column), value_set=pa.array(_MISSING)), None, column)


def _plain_numbers(column: pa.Array, cell_type: str) -> pa.Array:
    """Rewrites numbers for Arrow's casts: no thousands separators, and a decimal point."""
    thousands = r"\." if cell_type == COMMA else ","
    column = pc.replace_substring_regex(column, rf"^\+|{thousands}|{_DIGIT_GROUP_MARKS}", "")
    return pc.replace_substring(pc.replace_substring(column, "\u2212", "-"), ",", ".")


def _as_whole(column: pa.Array) -> pa.Array | None:
    """Returns the cells as int64, or `None` unless all of them are whole numbers that fit."""
    try:
        # Arrow tries every cell before it gives up, so a few are tried first.
        column.slice(0, 16).cast(pa.int64())
        return column.cast(pa.int64())
    except pa.ArrowInvalid:
        return None


def first(column: pa.Array, where: pa.Array) -> tuple[int, str] | None:
    """Returns the first row for which `where` is true, and its cell."""
    row = pc.index(where, True).as_py()
    return None if row < 0 else (row, column[row].as_py())
