"""Checks users' arguments. Each error names the argument, its value and what it should be."""

import difflib
import math
import numbers
import os
from collections.abc import Iterable, Sequence
from typing import TypeVar

from raydist.errors import ConfigError

T = TypeVar("T")


def whole(name: str, value: object, *, least: int = 1) -> int:
    """Returns `value` as an int. Raises unless it is a whole number of `least` or more."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    return int(value)


def optional_whole(name: str, value: object, *, least: int = 1) -> int | None:
    return None if value is None else whole(name, value, least=least)


def optional_seconds(name: str, value: object) -> None:
    """Raises unless `value` is `None`, or a finite number above 0."""
    if value is None:
        return
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise ConfigError(f"{name} must be a number of seconds above 0; got {value!r}.")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be True or False; got {value!r}.")


def one_of(name: str, value: object, options: Sequence[object]) -> None:
    if value not in options:
        raise ConfigError(f"{name} must be one of {listed(options)}; got {value!r}.")


def number(name: str, value: object, *, least: float = -math.inf) -> float:
    """Returns `value` as a float. Raises unless it is a number of `least` or more."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= least:
        bound = "" if least == -math.inf else f", {least:g} or more"
        raise ConfigError(f"{name} must be a number{bound}; got {value!r}.")
    return float(value)


def path(name: str, value: object) -> str:
    """Returns `value` as a string. Raises unless it is a path or a URI that is not empty."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ConfigError(f"{name} must be a path or a URI; got {value!r}.")
    return str(os.fspath(value))


def list_of_instances(name: str, values: object, kind: type[T], spelled: str) -> list[T]:
    """Returns `values` as a list. Raises unless each is a `kind`, which errors call `spelled`."""
    if not isinstance(values, Iterable):
        raise ConfigError(f"{name} must be a list; got a {type(values).__name__}.")
    checked = list(values)
    for value in checked:
        instance(f"Each of {name}", value, kind, spelled)
    return checked


def instance(name: str, value: object, kind: type, spelled: str) -> None:
    """Raises unless `value` is a `kind`, which the error calls `spelled`."""
    if not isinstance(value, kind):
        raise ConfigError(f"{name} must be a {spelled}; got a {type(value).__name__}.")


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the known name nearest to `name`, or "" if none is near."""
    by_lower = {other.lower(): other for other in known}
    near = difflib.get_close_matches(name.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[near[0]]!r}?" if near else ""


def listed(names: Iterable[object], most: int = 12) -> str:
    """Returns the names in quotes, for a message. Beyond the first `most`, it gives only a count."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more
