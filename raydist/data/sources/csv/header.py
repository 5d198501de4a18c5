"""Tells a CSV file's header from the titles above it and the rows below it."""

import re
from collections.abc import Sequence

from raydist.data import names
from raydist.data.sources.csv import cells
from raydist.data.sources.csv.records import CsvRecord
from raydist.errors import InputError

FIX = "If the file has no header, name its columns: Csv(path, names=[...])."


def find(rows: Sequence[CsvRecord], width: int, keys: set[str]) -> int:
    """Returns which row is the header, if most have `width` cells. `keys` are names that are sought."""
    fullest = max(_filled(row.cells) for row in rows)

    def is_full(row: Sequence[str]) -> bool:
        # A title fills one cell or two, though a spreadsheet pads it to the table's width.
        # pandas leaves its index's name empty.
        return _filled(row) > min(fullest, width) / 2 or 0 < _filled(row[1:]) == width - 1

    def score(at: int) -> tuple[int, bool]:
        row = rows[at].cells
        return known(row, keys), len(row) == width and is_full(row)

    at = max(range(len(rows)), key=score)
    first = [cell.strip() for cell in rows[at].cells]
    if at == 0 or known(first, keys):
        return at
    columns = _columns(rows[at + 1 :], len(first))
    if _heads_numbers(first, columns):
        return at
    # Where rows leave off empty cells, or end with a delimiter, the header has another width.
    others = [
        above
        for above, row in enumerate(rows[:at])
        if is_full(row.cells) and len(row.cells) > 1
        if len(row.cells) > width or len(row.cells) >= max(map(used_cells, rows[above:]))
    ]
    widest = max(others, key=lambda above: len(rows[above].cells), default=None)
    if widest is None:
        return at
    has_like_rows = any(len(row.cells) > width for row in rows[widest + 1 :])
    return widest if has_like_rows or (width > 1 and _looks_like_row(first, columns)) else at


def _columns(rows: Sequence[CsvRecord], width: int) -> list[list[str]]:
    return [
        [row.cells[at].strip() for row in rows if len(row.cells) == width] for at in range(width)
    ]


def check(header: CsvRecord, below: Sequence[CsvRecord], keys: set[str], path: str) -> str | None:
    """Refuses a header that looks like a row, or warns of it if something speaks for it."""
    titles = [cell.strip() for cell in header.cells]
    columns = _columns(below, len(titles))
    if not _looks_like_row(titles, columns):
        return None
    what = f"{path}, line {header.number} looks like data, not a header: {header.lines[0].strip()!r:.80}."
    # Years and the like rise from column to column, as data seldom does.
    whole = [int(cell) for cell in titles if re.fullmatch(r"[0-9]{1,9}", cell)]
    is_series = len(whole) == sum(map(cells.is_number, titles)) > 1 and whole == sorted(set(whole))
    is_known = known(titles, keys) > 0
    if is_series and is_known:
        return None
    is_years = is_series and all(map(_is_year, map(str, whole)))
    # Below a header of years, or of pandas' numbers, stand other values than its own.
    is_own = all(
        title in column or (is_years and column and all(map(_is_year, column)))
        for title, column in zip(titles, columns, strict=True)
        if cells.is_number(title)
    )
    if is_known or ((is_years or titles == ["0", "1"]) and not is_own):
        return f"{what} It is taken as the header. {FIX}"
    raise InputError(
        f"{what} {FIX} If it is the header, name one of its columns: "
        f"Csv(path, types={{{titles[-1]!r}: ...}})."
    )


def _looks_like_row(header: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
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
    """Whether a word stands above a column of numbers."""
    return any(
        cells.is_word(name) and sum(map(cells.is_number, column)) > len(column) / 2
        for name, column in zip(header, columns, strict=True)
    )


def _is_year(cell: str) -> bool:
    return bool(re.fullmatch(r"19\d\d|20\d\d|2100", cell))


def used_cells(row: CsvRecord) -> int:
    """Counts a row's cells up to the last that is not empty."""
    return max((at + 1 for at, cell in enumerate(row.cells) if cell.strip()), default=0)


def known(row: Sequence[str], keys: set[str]) -> int:
    """Counts the sought names that are among a row's cells."""
    return len(keys & {names.key(cell) for cell in row if cell.strip()})


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
