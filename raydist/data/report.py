"""Says which columns a source gave, and what was guessed about them."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from raydist.data.decode import Origin
from raydist.data.schema import Schema
from raydist.data.source import Source, cell_fix
from raydist.errors import InputError
from raydist.util import checks

_MOST_SHOWN = 30
_MOST_FILES = 5
_MOST_RANGES = 8
# A label with more distinct numbers than this, and hardly any other value, is a quantity.
_MANY_NUMBERS, _FEW_WORDS = 20, 3
_SYMBOL_LENGTH, _VOCABULARY = 2, 100
_LIST_CLASSES = "Else list the classes: classes=[...]."
_AMOUNT = re.compile(r"-?[$€£¥] ?-?[\d.,]+|-?[\d.,]+\s?[$€£¥%]")


def columns(source: Source, schema: Schema, features: Sequence[str]) -> str:
    """Returns a log line that lists the features that the model takes, the labels and the rest."""
    shown = map(schema.column, features[:_MOST_SHOWN])
    typed = (f"{column.name!r} ({column.dtype}{'[]' * len(column.shape)})" for column in shown)
    line = f"features: {', '.join(typed)}"
    if more := features[_MOST_SHOWN:]:
        line += f" and {len(more)} more"
    if labels := [name for target in schema.targets for name in target.label]:
        line += f"; label: {checks.listed(labels)}"
    used = {*features, *labels, *(target.weight for target in schema.targets)}
    unused = [column.name for column in schema.columns if column.name not in used]
    if left_out := [*unused, *source.left_out]:
        line += f"; left out: {checks.listed(left_out, _MOST_SHOWN)}"
    return line


def rows(origins: Iterable[Origin]) -> str:
    """Returns a sentence that lists the files and the row ranges of `origins`, which are sorted."""
    ranges: dict[str, list[list[int]]] = {}
    for origin in origins:
        found = ranges.setdefault(origin.where, [])
        row = origin.first_row
        if found and row - found[-1][1] <= 1:
            found[-1][1] = row
        else:
            found.append([row, row])
    places = []
    for where, found in list(ranges.items())[:_MOST_FILES]:
        shown = [f"{low} to {high}" if high > low else str(low) for low, high in found]
        noun = "row" if len(found) == 1 and found[0][0] == found[0][1] else "rows"
        more = " and more" if len(shown) > _MOST_RANGES else ""
        places.append(f"{where}, {noun} {', '.join(shown[:_MOST_RANGES])}{more}")
    if len(ranges) > _MOST_FILES:
        places.append(f"and {len(ranges) - _MOST_FILES} more files")
    return f" It was given, counting from 0: {'; '.join(places)}." if places else ""


def warnings(source: Source, unused: Collection[str] = ()) -> list[str]:
    """Returns warnings about guesses that may be wrong, except for the `unused` columns."""
    found = list(source.warnings)
    used = [column for name, column in source.guesses.mixed.items() if name not in unused]
    if mixed := [column for column in used if column.numbers > column.others]:
        more = [column.name for column in mixed[1:]]
        others = f" So are {checks.listed(more)}." if more else ""
        found.append(
            f"{mixed[0]}, so the column is read as text, though it is mostly numbers.{others} If "
            f"that is right, say so: {as_text(mixed[0].name)}."
        )
    codes = [name for name in source.guesses.codes if name not in unused and name in source.kinds]
    if codes:
        found.append(
            f"{checks.listed(codes)} of {source.where} is read as numbers, so "
            f"{source.guesses.codes[codes[0]]!r} loses its leading zeros. A model's string input gets it as "
            f"it is typed. In a CSV file its type can be given: {as_text(codes[0])}, or 'int64'."
        )
    return found


def check_classes(source: Source, name: str, values: Sequence[str]) -> str | None:
    """Refuses a text label whose values don't look like classes. Returns a warning if in doubt."""
    label = f"the label {name!r} of {source.where}"
    words = [text for text in values if not re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", text)]
    is_quantity = len(values) - len(words) > _MANY_NUMBERS and 0 < len(words) <= _FEW_WORDS
    if mixed := source.guesses.mixed.get(name):
        is_stray = mixed.numbers > mixed.others and mixed.others <= max(mixed.numbers // 20, 1)
        if is_stray or is_quantity:
            raise InputError(
                f"{mixed}, which would turn this label of numbers into {len(values)} classes. "
                f"{cell_fix(name)} If they are classes, say so: {as_text(name)}."
            )
    elif is_quantity:
        raise _not_classes(
            f"{label} is text, so its {len(values)} values would be classes, though all but "
            f"{checks.listed(words)} are numbers. If it is a quantity, store it as numbers."
        )
    amounts = [value for value in values if _AMOUNT.fullmatch(value)]
    if len(amounts) > max(_MANY_NUMBERS, len(values) / 2):
        raise _not_classes(
            f"{label} has values such as {amounts[0]!r}, which are text, so they would become "
            f"{len(values)} classes. If it is a quantity, store it as plain numbers."
        )
    return _check_spellings(label, values) or _check_booleans(label, values)


def _check_spellings(label: str, values: Sequence[str]) -> str | None:
    """Refuses, or returns a warning about, classes that differ only in case or spelling details."""
    spellings: dict[str, str] = {}
    warning = None
    for value in values:
        key = unicodedata.normalize("NFKC", value).casefold().strip().rstrip(".")
        if (first := spellings.setdefault(key, value)) != value:
            problem = (
                f"{label} has both {first!a} and {value!a}, which are two classes. If they are "
                "one, spell them alike."
            )
            # Case is meant in letters, in symbols such as Co and CO, and in a vocabulary.
            if len(key) > _SYMBOL_LENGTH and len(values) < _VOCABULARY:
                raise _not_classes(problem)
            warning = warning or f"{problem} {_LIST_CLASSES}"
    return warning


def _check_booleans(label: str, values: Sequence[str]) -> str | None:
    """Refuses, or returns a warning about, a label that has other values beside true and false."""
    others = [value for value in values if value.casefold() not in ("true", "false")]
    if not others or len(values) - len(others) != 2:
        return None
    problem = (
        f"{label} has {checks.listed(others)} beside true and false, so it has {len(values)} "
        "classes. If it should have two, correct those cells."
    )
    # A word, such as "unproven", may well be a third class. A sign or a digit is not.
    if not all(any(map(str.isalpha, value)) for value in others):
        raise _not_classes(problem)
    return f"{problem} {_LIST_CLASSES}"


def _not_classes(problem: str) -> InputError:
    return InputError(f"{problem[0].upper()}{problem[1:]} {_LIST_CLASSES}")


def as_text(name: str) -> str:
    """Returns the code that has a CSV column read as text, for use in a message."""
    return f"Csv(path, types={{{name!r}: 'string'}})"
