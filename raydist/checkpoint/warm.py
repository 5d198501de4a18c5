"""Finds a warm start's values for a model's variables, by name. It has no side effects."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from raydist.checkpoint.state import StateValues
from raydist.config import WarmStart
from raydist.errors import CheckpointError
from raydist.util import checks


@dataclass(frozen=True)
class Wanted:
    """A variable's shape, and its `aliases` in Keras's files."""

    key: str
    shape: tuple[int, ...]
    aliases: Sequence[str] = ()


@dataclass
class Match:
    """The values by variable, and for each other variable why it has none."""

    values: StateValues = field(default_factory=dict)
    passed_over: dict[str, str] = field(default_factory=dict)


def match(start: WarmStart, wanted: Mapping[str, Wanted], source: StateValues) -> Match:
    if isinstance(start.rename, Mapping) and (unknown := sorted(set(start.rename) - set(wanted))):
        raise CheckpointError(
            f"rename has {checks.listed(unknown)}, but the model's variables are {checks.listed(wanted)}."
        )
    result = Match()
    rename = start.rename or {}
    by_tail: dict[str, list[str]] = {}
    for name in source:
        by_tail.setdefault(_tail(name), []).append(name)
    model_tails = [_tail(name) for name in wanted]
    for name, want in wanted.items():
        renamed = rename(name) if callable(rename) else rename.get(name, name)
        tail = _tail(renamed)
        # A model's own name is a prefix in some paths and not in others.
        is_unique = len(by_tail.get(tail, ())) == 1 and model_tails.count(tail) <= 1
        aliases = want.aliases if renamed == name else ()
        options = [renamed, *aliases, *(by_tail[tail] if is_unique else ())]
        found = next((option for option in options if option in source), None)
        if not re.search(start.include, name):
            result.passed_over[name] = "not included"
        elif found is not None and source[found].shape == want.shape:
            result.values[name] = source[found]
        else:
            why = "not in the source"
            if found is not None:
                why = f"{source[found].shape} there, {want.shape} here"
            if isinstance(start.rename, Mapping) and name in start.rename:
                raise CheckpointError(
                    f"rename maps {name!r} to {renamed!r}, which is {why}.{checks.suggest(renamed, source)}"
                )
            result.passed_over[name] = why
    if not result.values:
        raise CheckpointError(
            f"warm_start matches nothing. The model has {checks.listed(wanted)}, and the source has "
            f"{checks.listed(source)}. Check include={start.include!r}, or map the names with rename."
        )
    return result


def _tail(name: str) -> str:
    return "/".join(name.split("/")[-2:])
