"""Defines `Csv`, a source whose format options are stated and not guessed."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from raydist.data.schema import STRING
from raydist.errors import ConfigError
from raydist.util import checks, paths

Location = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, repr=False)
class Csv:
    """Describes CSV or TSV files, as the source of an `Input`. An option left as `None` is guessed.

    Attributes:
        path: A path, glob or URI, or a list of them. The files' extensions don't matter.
        delimiter: The character between cells. A space also stands for those that align columns.
        encoding: One of Python's, such as "utf-8" or "cp1250".
        decimal: "." or ",". The other one separates thousands.
        quote: The character around a cell that holds a delimiter or a line break, or `False` if
            quotes are text like any other.
        names: The names of all columns, for files that have no header.
        types: By column, "string", "bool", or a type of number such as "int64" or "float32".
        missing: The words that mean a missing value, in any column, such as `["?", "-999"]`. Any
            other word in a column of text is then text, `NA` too.
    """

    path: Location | Sequence[Location]
    _: dataclasses.KW_ONLY
    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    quote: str | bool | None = None
    names: Sequence[str] | None = None
    types: Mapping[str, Any] | None = None
    missing: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for location in self._locations:
            checks.path("path", location)
        if self.delimiter is not None:
            _check_character("delimiter", self.delimiter, r"';' or '\t'")
        if not isinstance(self.quote, bool | None):
            _check_character("quote", self.quote, """'"', or False for none""")
        if self.delimiter is not None and self.delimiter == quote_of(self):
            raise ConfigError(f"delimiter and quote must differ; both are {self.delimiter!r}.")
        checks.one_of("decimal", self.decimal, (None, ".", ","))
        if self.encoding is not None:
            _check_encoding(self.encoding)
        if self.names is not None:
            object.__setattr__(self, "names", _checked_names(self.names))
        if self.types is not None:
            checks.instance("types", self.types, Mapping, "dict of types by column")
            types = {name: _checked_type(name, kind) for name, kind in self.types.items()}
            object.__setattr__(self, "types", types)
        if self.missing is not None:
            object.__setattr__(self, "missing", _checked_words(self.missing))

    def __repr__(self) -> str:
        shown = [paths.shown(os.fspath(location)) for location in self._locations]
        given = [f"{k}={v!r}" for k, v in vars(self).items() if k != "path" and v is not None]
        return f"Csv({', '.join([repr(shown if shown[1:] else shown[0]), *given])})"

    @property
    def _locations(self) -> list[Any]:
        is_list = isinstance(self.path, list | tuple) and self.path
        return list(self.path) if is_list else [self.path]  # type: ignore[arg-type]


def quote_of(options: Csv) -> str | None:
    """Returns the quote character, or `None` if quotes are ordinary text."""
    if options.quote in (None, True):
        return '"'
    return str(options.quote) if options.quote else None


def _check_character(name: str, value: object, examples: str) -> None:
    if not (isinstance(value, str) and len(value) == 1 and value.isascii()) or value in "\0\r\n":
        raise ConfigError(f"{name} must be one ASCII character, such as {examples}; got {value!r}.")


def _check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except (LookupError, TypeError, ValueError):
        rule = "encoding must be one that Python knows, such as 'cp1250'"
        raise ConfigError(f"{rule}; got {encoding!r}.") from None


def _checked_names(names: Any) -> tuple[str, ...]:
    found = () if isinstance(names, str | set | Mapping) or not np.iterable(names) else tuple(names)
    is_text = all(isinstance(name, str) and name.strip() for name in found)
    if not (found and is_text) or len(set(found)) < len(found):
        raise ConfigError(f"names must list a name of its own for each column; got {names!r:.80}.")
    return tuple(map(str, found))


def _checked_words(words: Any) -> tuple[str, ...]:
    is_list = np.iterable(words) and not isinstance(words, str | Mapping)
    found = tuple(words) if is_list else (words,)
    if not all(isinstance(word, str) for word in found):
        rule = "missing must list words as they appear in the file, such as ['?', '-999']"
        raise ConfigError(f"{rule}; got {words!r:.80}.")
    return tuple(word.strip() for word in found)


def _checked_type(name: object, value: Any) -> str:
    """Returns the name of a type, given as Python's, NumPy's or TensorFlow's, or by name."""
    spelled = getattr(value, "name", value)
    try:
        dtype = np.dtype(str if spelled == STRING else spelled)
    except (TypeError, ValueError):
        dtype = np.dtype("V")
    if not isinstance(name, str) or value is None or dtype.kind not in "biufUO":
        raise ConfigError(
            "types must give a column's name 'string', 'bool' or a type of number such as "
            f"'float32'; got {name!r}: {value!r}."
        )
    return STRING if dtype.kind in "UO" else dtype.name
