"""Matches column names as people write them: `Sepal Length ` is `sepal_length`."""

import re
from collections.abc import Iterable, Sequence

from raydist import checks
from raydist.errors import InputError


def key(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]+", "", name).casefold() or name


def match(wanted: Iterable[str], available: Sequence[str], where: str) -> dict[str, str]:
    """The available name for each wanted one that has one. An exact match wins."""
    exact = set(available)
    by_key: dict[str, list[str]] = {}
    for name in available:
        by_key.setdefault(key(name), []).append(name)
    found = {}
    for name in wanted:
        candidates = by_key.get(key(name), [])
        if name in exact:
            candidates = [each for each in candidates if each == name]
        if len(candidates) > 1:
            raise InputError(
                f"{where} has several columns that could be {name!r}: {checks.listed(candidates)}. "
                "Give each column a name of its own."
            )
        if candidates:
            found[name] = candidates[0]
    return found


def require(
    role: str, wanted: Iterable[str], available: Sequence[str], where: str
) -> dict[str, str]:
    """As `match`, but a name with no column is an error."""
    wanted = list(wanted)
    found = match(wanted, available, where)
    for name in wanted:
        if name not in found:
            raise InputError(
                f"{role} names the column {name!r}, but {where} has only "
                f"{checks.listed(available)}.{checks.suggest(name, available)}"
            )
    return found
