"""Matches column names loosely, so that `Sepal Length ` is `sepal_length`."""

import re
from collections.abc import Iterable, Sequence

from raydist.errors import InputError
from raydist.util import checks

# A number in a name, with the separators before it.
_NUMBER = re.compile(r"([\s_-]*)(\d+)")


def key(name: str) -> str:
    """Returns the name without case, spaces, underscores, hyphens or a byte order mark."""
    return re.sub(r"[\s_\ufeff-]+", "", name).casefold() or name


def _have_same_numbers(one: str, other: str) -> bool:
    """Returns whether two names with the same key also have the same numbers in them.

    `x1_1` is not `x11`, and `t-1` is not `t1`.
    """
    ours = _NUMBER.findall(one)
    theirs = _NUMBER.findall(other)
    return len(ours) == len(theirs) and all(
        digits == its_digits and {before, its_before} != {"-", ""}
        for (before, digits), (its_before, its_digits) in zip(ours, theirs, strict=True)
    )


def match(wanted: Iterable[str], available: Sequence[str], where: str) -> dict[str, str]:
    """Maps each wanted name to the available name that matches it, if there is one.

    An exact match wins, and that column then matches no other name.
    """
    wanted = list(wanted)
    exact = set(available)
    taken = exact.intersection(wanted)
    by_key: dict[str, list[str]] = {}
    for name in available:
        by_key.setdefault(key(name), []).append(name)
    found = {}
    for name in wanted:
        similar = by_key.get(key(name), [])
        if name in exact:
            candidates = [column for column in similar if column == name]
        else:
            candidates = [
                like for like in similar if like not in taken and _have_same_numbers(name, like)
            ]
        if len(candidates) > 1:
            raise InputError(
                f"{where} has several columns that could be {name!r}: {checks.listed(candidates)}. "
                "Give each column a name of its own."
            )
        if candidates:
            found[name] = candidates[0]
    return found


def require(
    role: str, wanted: Iterable[str], available: Sequence[str], where: str, advice: str = ""
) -> dict[str, str]:
    """Matches names as `match` does, but raises if one has no column.

    `role` is the option's name.
    """
    wanted = list(wanted)
    found = match(wanted, available, where)
    for name in wanted:
        if name not in found:
            raise InputError(
                f"{role} names the column {name!r}, but {where} has only "
                f"{checks.listed(available)}.{checks.suggest(name, available)} {advice}".strip()
            )
    return found
