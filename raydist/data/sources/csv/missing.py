"""The words that stand for a missing value among text, where `NA` may also be a word."""

from collections.abc import Mapping

from raydist.data import options
from raydist.data.csv import Csv
from raydist.data.decode import Origin
from raydist.data.sources.reader import ReadRequest
from raydist.errors import InputError

# As R, databases, spreadsheets and pandas write them. "None" and "Na" are more often meant as words.
_WORDS = ("NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "nan")
Words = Mapping[str, list[str]]


def words_by_column(request: ReadRequest, stated: Csv) -> tuple[Words, Words]:
    """Returns the words that take a column's default, and those that a label must not have.

    They count only with no quotes around them. A class that is given or stored is no such word.
    """
    input, known = request.input, request.known
    if stated.missing is not None or known.reads_verbatim:
        return {}, {}
    defaults = input.defaults or {}
    filled = {name: list(_WORDS) for name in defaults if isinstance(defaults[name], str | bytes)}
    refused = {}
    for target in options.targets(input):
        classes = target.classes or known.classes.get(target.output or "", ())
        for name in target.label:
            words = [word for word in _WORDS if word not in classes]
            if name in filled:
                filled[name] = words
            # A transform may mend a label, unless its classes are taken from the file.
            elif not (input.transform and classes):
                refused[name] = words
    return filled, refused


def label_error(origin: Origin, name: str, row: int, word: str) -> InputError:
    return origin.error(
        name,
        f"the label is {word!r}, which may be a class or stand for a missing value. If it is a "
        f"class, say that no word means missing: Csv(path, missing=[]). Else remove such rows, or "
        f"use Csv(path, missing=[{word!r}]) with a class for them: defaults={{{name!r}: ...}}.",
        row,
    )
