"""Decides what the cells of a CSV column mean: whole numbers, decimals, booleans or text.

Nothing is decided until every cell has been seen, so a late `0.5` or `1,5` misreads no early one.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raydist.data.decode import Origin
from raydist.data.sources.staged import Parsed, Settled

WHOLE, POINT, COMMA, BOOLEAN, TEXT, EMPTY = "whole", "point", "comma", "boolean", "text", "empty"

_TYPES = {WHOLE: pa.int64(), BOOLEAN: pa.bool_(), TEXT: pa.large_string(), EMPTY: pa.null()}
_MISSING = pa.array(["na", "n/a", "#n/a", "nan", "null", "none"], pa.large_string())
_GROUPS = "[ '’\u00a0\u202f]"  # noqa: RUF001


def _number(decimal: str, thousands: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}(({thousands}|{_GROUPS})\d{{3}})+)"
    return rf"^[-+\x{{2212}}]?({whole}({decimal}\d*)?|{decimal}\d+)([eE][-+]?\d+)?$|^[-+]?(?i:inf|infinity)$"


_PATTERNS = {
    WHOLE: r"^[-+\x{2212}]?\d+$",
    POINT: _number(r"\.", ","),
    COMMA: _number(",", r"\."),
    BOOLEAN: "^(?i:true|false)$",
}


@dataclasses.dataclass(frozen=True)
class Finding:
    """What some cells of a column could be, or `None` if they are all missing.

    Attributes:
        odd: The first cell that is no number, and its row.
        marked: The first number with a point or a comma, and its row.
    """

    could_be: frozenset[str] | None
    numbers: int = 0
    odd: tuple[int, str] | None = None
    marked: tuple[int, str] | None = None


def inspect(column: Any) -> Finding:
    if (
        _casts(column, pa.int64())
        and not pc.any(pc.match_substring(column, "x", ignore_case=True)).as_py()
    ):
        is_empty = column.null_count == len(column)
        return Finding(None if is_empty else frozenset([WHOLE, POINT, COMMA]), len(column))
    column = _without_missing(column)
    if column.null_count == len(column):
        return Finding(None)
    matches = {
        name: pc.match_substring_regex(column, pattern) for name, pattern in _PATTERNS.items()
    }
    could_be = {name for name, matched in matches.items() if pc.all(matched).as_py()}
    if WHOLE in could_be and not _casts(_digits(column, WHOLE), pa.int64()):
        return Finding(frozenset())  # Ids beyond 64 bits stay exact only as text.
    is_number = pc.or_(matches[POINT], matches[COMMA])
    return Finding(
        frozenset(could_be),
        pc.sum(is_number).as_py(),
        _first(column, pc.invert(is_number)),
        _first(column, pc.and_(is_number, pc.match_substring_regex(column, "[.,]"))),
    )


def convert(column: Any, meaning: str) -> Any:
    if meaning == TEXT:
        return column
    if meaning == EMPTY:
        return pa.nulls(len(column))
    kind = _TYPES.get(meaning, pa.float64())
    if meaning != COMMA:
        try:
            return column.cast(kind)
        except pa.ArrowInvalid:
            pass
    return _digits(_without_missing(column), meaning).cast(kind)


def settle(parsed: Sequence[Parsed], counting: str) -> Settled:
    """Each file may spell numbers its own way, but a column that is text in one is text in all."""
    by_file: dict[str, dict[str, list[tuple[Origin, Finding]]]] = {}
    delimiters, rows = {}, dict.fromkeys((each.path for each in parsed), 0)
    for each in parsed:
        delimiters[each.path], findings = each.findings
        for name, finding in findings.items():
            origin = Origin(each.path, rows[each.path], counting)
            by_file.setdefault(each.path, {}).setdefault(name, []).append((origin, finding))
        rows[each.path] += each.rows
    could_be = {
        path: {name: _common(seen) for name, seen in own.items()} for path, own in by_file.items()
    }
    texts = {
        name for own in could_be.values() for name, options in own.items() if options == frozenset()
    }
    how = {
        path: {
            name: TEXT
            if name in texts
            else _meaning(name, own, by_file[path][name], delimiters[path])
            for name in own
        }
        for path, own in could_be.items()
    }
    types = {
        path: {name: _TYPES.get(each, pa.float64()) for name, each in own.items()}
        for path, own in how.items()
    }
    notes = {
        name: _note(name, [each for own in by_file.values() for each in own.get(name, ())])
        for name in texts
    }
    return Settled(types, how, {name: note for name, note in notes.items() if note})


def _common(seen: Sequence[tuple[Origin, Finding]]) -> frozenset[str] | None:
    options = [finding.could_be for _, finding in seen if finding.could_be is not None]
    return frozenset.intersection(*options) if options else None


def _meaning(
    name: str,
    in_file: Mapping[str, frozenset[str] | None],
    seen: Sequence[tuple[Origin, Finding]],
    delimiter: str,
) -> str:
    options = in_file[name]
    if options is None:
        return EMPTY
    if WHOLE in options or len(options) == 1:
        return WHOLE if WHOLE in options else next(iter(options))
    marked = [(origin, *finding.marked) for origin, finding in seen if finding.marked]
    if not marked:
        return POINT
    # Every cell is like 1.234 or 1,234. The file's other columns may show which mark is decimal.
    shown = {next(iter(each)) for each in in_file.values() if each and len(each) == 1} & {
        POINT,
        COMMA,
    }
    if len(shown) == 1:
        return shown.pop()
    origin, row, cell = marked[0]
    if ("," in cell) == (delimiter == ";"):
        return COMMA if "," in cell else POINT
    raise origin.error(
        name,
        f"{cell!r} could have a decimal mark or a thousands separator, and no other cell tells "
        "which. Save the file without thousands separators, with commas between the cells.",
        row,
    )


def _note(name: str, seen: Sequence[tuple[Origin, Finding]]) -> str | None:
    if not any(finding.numbers for _, finding in seen):
        return None
    for origin, finding in seen:
        if finding.odd:
            row, cell = finding.odd
            return f"It was read as text because of {cell!r:.60} in {origin.place(name, row)}."
    return "It was read as text because its numbers mix decimal points and decimal commas."


def _without_missing(column: Any) -> Any:
    return pc.if_else(pc.is_in(pc.utf8_lower(column), value_set=_MISSING), None, column)


def _digits(column: Any, meaning: str) -> Any:
    """The cells as Arrow's casts take them."""
    thousands = r"\." if meaning == COMMA else ","
    column = pc.replace_substring_regex(column, rf"^\+|{thousands}|{_GROUPS}", "")
    return pc.replace_substring(pc.replace_substring(column, "\u2212", "-"), ",", ".")


def _casts(column: Any, kind: pa.DataType) -> bool:
    try:
        # Arrow tries every cell before it gives up, so a few are tried first.
        column.slice(0, 16).cast(kind)
        column.cast(kind)
    except pa.ArrowInvalid:
        return False
    return True


def _first(column: Any, where: Any) -> tuple[int, str] | None:
    row = pc.index(where, True).as_py()
    return None if row < 0 else (row, column[row].as_py())
