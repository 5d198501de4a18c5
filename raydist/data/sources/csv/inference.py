"""Infers each CSV column's type (whole numbers, decimals, booleans or text) and missing values.

Nothing is decided until every cell is parsed, so a late `0.5` or `1,5` misreads no early one.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import pyarrow as pa

from raydist.data import names, options
from raydist.data.csv import Csv
from raydist.data.decode import Origin
from raydist.data.schema import STRING
from raydist.data.source import Guesses, MixedColumn, cell_fix
from raydist.data.sources.csv import cells
from raydist.data.sources.csv.cells import BOOLEAN, COMMA, EMPTY, POINT, TEXT, WHOLE, CellStats
from raydist.data.sources.reader import Inferred, ReadRequest, Summary
from raydist.errors import InputError

# An expected type: any type but text.
NUMBER = "number"
# An expected type: whatever fits, but text if numbers would lose leading zeros.
AS_TYPED = "as typed"
_MIXED_MARKS = "its numbers mix decimal points and decimal commas"
# One table's delimiter, and its statistics by column.
TableStats = tuple[str, Mapping[str, CellStats]]
# One column's statistics, table by table.
_Chunks = list[tuple[Origin, CellStats]]
# The cell types that fit a column, or `None` if all its cells are missing.
_Candidates = frozenset[str] | None
# The marks for a missing value that R, databases, spreadsheets and pandas write in a column of text.
# "None" and "Na" are more often meant as words.
_MISSING_WORDS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "nan")
Words = Mapping[str, list[str]]


@dataclasses.dataclass(frozen=True)
class Expected:
    """Holds the type that a column must have.

    Attributes:
        why: The reason, for error messages.
        is_exact: Whether the user has stated this very type, in `Csv(types=...)`.
    """

    dtype: str
    why: str = ""
    is_exact: bool = False


def expectations(request: ReadRequest) -> dict[str, Expected]:
    """Returns the types that columns must have, by name.

    Types that the user states rank first, then those of the stored job, then those that options
    imply.
    """
    input = request.input
    known = request.known
    only_kept = set(request.keep) - set(options.named(input)) if options.has_chosen(input) else ()
    found = dict.fromkeys(only_kept, Expected(AS_TYPED))
    for name, value in (input.defaults or {}).items():
        dtype = STRING if isinstance(value, str | bytes) else NUMBER
        found[name] = Expected(dtype, "its default is a number")
    targets = () if input.transform else options.targets(input)
    for target in targets:
        if target.weight:
            found[target.weight] = Expected(NUMBER, "weights are numbers")
        classes = target.classes or known.classes.get(target.output or "", ())
        if classes and target.label and not isinstance(classes[0], str):
            found[target.label[0]] = Expected(NUMBER, "the classes are numbers")
        # Under classes such as "cat", a column of numbers holds their indices.
        elif target.label and any(cells.is_number(str(label)) for label in classes):
            found[target.label[0]] = Expected(STRING)
    for name, stored in known.types.items():
        if stored:
            number = "float64" if "float" in stored else NUMBER
            dtype = STRING if stored == STRING else number
            found[name] = Expected(dtype, "this job began with numbers there")
    for name, dtype in request.stated_types.items():
        found[name] = Expected(dtype, f"types says {dtype!r}", is_exact=True)
    return found


def infer(summaries: Sequence[Summary[TableStats]], expected: Mapping[str, Expected]) -> Inferred:
    """Chooses each column's type from the statistics of all tables.

    Each file may write numbers in its own way, but a column that is text in one file is text in
    all.
    """
    by_file: dict[str, dict[str, _Chunks]] = {}
    by_name: dict[str, _Chunks] = {}
    delimiters = {}
    codes = {}  # By column, a number with a leading zero.
    for summary in summaries:
        path = summary.origin.where
        delimiters[path], by_column = summary.details
        for name, stats in by_column.items():
            by_file.setdefault(path, {}).setdefault(name, []).append((summary.origin, stats))
            by_name.setdefault(name, []).append((summary.origin, stats))
    for name, chunks in by_name.items():
        if code := next((stats.zero_padded for _, stats in chunks if stats.zero_padded), ""):
            codes[name] = code
    # `types` may spell a name otherwise than the other options do.
    stated = [name for name, want in expected.items() if want.is_exact]
    respelled = names.match(stated, list(by_name), "The Input")
    expected = {**expected, **{column: expected[name] for name, column in respelled.items()}}
    unconstrained = by_name.keys() - expected.keys()
    texts = {
        name
        for name, want in expected.items()
        if want.dtype == STRING or (want.dtype == AS_TYPED and name in codes)
    }
    expected = {name: want for name, want in expected.items() if want.dtype != AS_TYPED}
    could_be: dict[str, dict[str, _Candidates]] = {path: {} for path in by_file}
    for path, columns in by_file.items():
        for name, chunks in columns.items():
            fitting = _common(chunks)
            could_be[path][name] = fitting
            if name in expected and name not in texts:
                could_be[path][name] = _as_expected(name, fitting, chunks, expected[name])
            elif fitting == frozenset():
                texts.add(name)
    for name in sorted(texts & by_name.keys()):
        for origin, stats in by_name[name]:
            if stats.first_ambiguous:
                raise _ambiguous_label_error(origin, name, *stats.first_ambiguous)
    types = {}
    converters = {}
    for path, columns in by_file.items():
        chosen = {
            name: TEXT if name in texts else _choose(name, could_be[path], chunks, delimiters[path])
            for name, chunks in columns.items()
        }
        types[path] = {name: _arrow_type(chosen[name], expected.get(name)) for name in chosen}
        converters[path] = functools.partial(_convert, chosen)
    guesses = Guesses(
        frozenset(by_name) - {name for name, want in expected.items() if want.is_exact},
        {
            name: why
            for name in sorted(unconstrained & texts)
            if (why := _mixed(name, by_name[name]))
        },
        {name: code for name, code in codes.items() if name in unconstrained and name not in texts},
    )
    return Inferred(types, converters, guesses)


def _convert(chosen: Mapping[str, str], table: pa.Table) -> pa.Table:
    return pa.table({name: cells.convert(table[name], chosen[name]) for name in table.column_names})


def _common(chunks: _Chunks) -> _Candidates:
    """Returns the cell types that fit every chunk of a column."""
    candidates = [stats.could_be for _, stats in chunks if stats.could_be is not None]
    return frozenset.intersection(*candidates) if candidates else None


def _as_expected(name: str, fitting: _Candidates, chunks: _Chunks, want: Expected) -> _Candidates:
    """Returns the cell types that fit a column that must not be text, and raises if none does."""
    if fitting is None:
        return None
    is_bool = want.dtype == "bool"
    file = Origin(chunks[0][0].where)
    if want.is_exact:
        fitting = fitting & {BOOLEAN, WHOLE} if is_bool else fitting - {BOOLEAN}
    if is_bool and fitting == {WHOLE} and not all(stats.is_binary for _, stats in chunks):
        fitting = frozenset()
    if fitting:
        return fitting
    if is_bool:
        problem = "its cells are not all true or false, nor all 0 or 1"
        raise file.error(name, f"{want.why}, but {problem}.")
    if non_number := _first_non_number(chunks):
        origin, row, problem = non_number
        raise origin.error(name, f"{problem}, but {want.why}. {cell_fix(name)}", row)
    if any(stats.first_with_mark for _, stats in chunks):
        raise file.error(name, f"{want.why}, but {_MIXED_MARKS}.")
    if "float" not in want.dtype:
        raise file.error(name, f"{want.why}, but its numbers don't fit in 64 bits.")
    return frozenset([POINT])


def _choose(name: str, in_file: Mapping[str, _Candidates], chunks: _Chunks, delimiter: str) -> str:
    """Picks one of the cell types that fit a column in one file, with whole numbers first."""
    fitting = in_file[name]
    if fitting is None:
        return EMPTY
    if WHOLE in fitting or len(fitting) == 1:
        return WHOLE if WHOLE in fitting else next(iter(fitting))
    marked = [(origin, *stats.first_with_mark) for origin, stats in chunks if stats.first_with_mark]
    if not marked:
        return POINT
    # Every cell is like 1.234 or 1,234. The file's other columns may show which mark is decimal.
    shown = [mark for mark in (POINT, COMMA) if frozenset([mark]) in in_file.values()]
    if len(shown) == 1:
        return shown[0]
    origin, row, cell = marked[0]
    if ("," in cell) == (delimiter == ";"):
        return COMMA if "," in cell else POINT
    raise origin.error(
        name,
        f"{cell!r} could have a decimal mark or a thousands separator, and no other cell tells "
        "which. Give the decimal mark: Csv(path, decimal='.') or Csv(path, decimal=',').",
        row,
    )


def _arrow_type(cell_type: str, want: Expected | None) -> pa.DataType:
    if want and want.dtype not in (NUMBER, STRING):
        return pa.type_for_alias(want.dtype)
    return cells.type_of(cell_type)


def _mixed(name: str, chunks: _Chunks) -> MixedColumn | None:
    """Returns why a text column is not numeric although it has numbers, or else `None`."""
    numbers = sum(stats.numbers for _, stats in chunks)
    others = sum(stats.others for _, stats in chunks)
    if numbers and (non_number := _first_non_number(chunks)):
        return MixedColumn(name, *non_number, numbers, others)
    if numbers and any(stats.first_with_mark for _, stats in chunks):
        return MixedColumn(name, chunks[0][0], None, _MIXED_MARKS, numbers, others)
    return None  # It has none, or ids beyond 64 bits, which stay exact only as text.


def _first_non_number(chunks: _Chunks) -> tuple[Origin, int, str] | None:
    """Returns the origin and row of the first cell that is no number, and a phrase that says so."""
    for origin, stats in chunks:
        if stats.first_non_number:
            return (
                origin,
                stats.first_non_number[0],
                f"{stats.first_non_number[1]!r:.60} is not a number",
            )
    return None


def missing_words(request: ReadRequest, stated: Csv) -> tuple[Words, Words]:
    """Returns two mappings from a column's name to words such as `NA`.

    In the first, the words are missing values and take the column's default. In the second, they
    are errors, since the column is a label. A word counts only if it has no quotes around it, and
    not if it is a given or stored class.
    """
    input = request.input
    known = request.known
    if stated.missing is not None or known.reads_verbatim:
        return {}, {}
    defaults = input.defaults or {}
    filled = {
        name: list(_MISSING_WORDS) for name in defaults if isinstance(defaults[name], str | bytes)
    }
    refused = {}
    for target in options.targets(input):
        classes = target.classes or known.classes.get(target.output or "", ())
        for name in target.label:
            words = [word for word in _MISSING_WORDS if word not in classes]
            if name in filled:
                filled[name] = words
            # A transform may mend a label, unless its classes are taken from the file.
            elif not (input.transform and classes):
                refused[name] = words
    return filled, refused


def _ambiguous_label_error(origin: Origin, name: str, row: int, word: str) -> InputError:
    return origin.error(
        name,
        f"the label is {word!r}, which may be a class or stand for a missing value. If it is a "
        f"class, say that no word means missing: Csv(path, missing=[]). Else remove such rows, or "
        f"use Csv(path, missing=[{word!r}]) with a class for them: defaults={{{name!r}: ...}}.",
        row,
    )
