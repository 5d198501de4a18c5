"""Matches column names as people write them: `Sepal Length ` is `sepal_length`."""

import re
from collections.abc import Iterable, Sequence

from raydist.errors import InputError
from raydist.util import checks


def key(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]+", "", name).casefold() or name


def _is_alike(one: str, other: str) -> bool:
    """Of names with one key. `x1_1` is not `x11`, and `t-1` is not `t1`."""
    ours, theirs = (re.findall(r"([\s_-]*)(\d+)", name) for name in (one, other))
    return len(ours) == len(theirs) and all(
        digits == its_digits and {before, its_before} != {"-", ""}
        for (before, digits), (its_before, its_digits) in zip(ours, theirs, strict=True)
    )


def match(wanted: Iterable[str], available: Sequence[str], where: str) -> dict[str, str]:
    """The available name for each wanted one that has one. An exact match wins, and serves no other."""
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
            candidates = [like for like in similar if like not in taken and _is_alike(name, like)]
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
    """As `match`, but a name with no column is an error."""
    wanted = list(wanted)
    found = match(wanted, available, where)
    for name in wanted:
        if name not in found:
            raise InputError(
                f"{role} names the column {name!r}, but {where} has only "
                f"{checks.listed(available)}.{checks.suggest(name, available)} {advice}".strip()
            )
    return found
