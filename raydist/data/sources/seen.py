"""Compares the columns that a source's files or blocks have with those that are read."""

import dataclasses
from collections.abc import Iterable, Sequence

from raydist import checks
from raydist.data import names, roles
from raydist.data.options import InputOptions
from raydist.data.source import Source
from raydist.errors import InputError


def accounted(
    source: Source, input: InputOptions, places: Iterable[tuple[str, Sequence[str]]]
) -> Source:
    """`source`, with the columns that it leaves out, and a warning of those that turn up late.

    Each place is a name and its columns. The first is the one by which columns were chosen.
    """
    wheres: dict[tuple[str, ...], str] = {}
    for where, columns in places:
        wheres.setdefault(tuple(columns), where)
    found = {
        columns: names.match(source.kinds, columns, where) for columns, where in wheres.items()
    }
    _check_stand_ins(found, wheres)
    left_out: dict[str, str] = {}
    for columns, where in wheres.items():
        read = set(found[columns].values())
        left_out = {each: where for each in columns if each not in read and each.strip()} | left_out
    first = set(next(iter(wheres)))
    late = [
        each for each in left_out if each not in first and not each.startswith("__index_level_")
    ]
    doubts = list(source.doubts)
    if late and not roles.has_chosen(input):
        doubts.append(
            f"{left_out[late[0]]} has columns that the source's first rows lack, and they are left "
            f"out: {checks.listed(late)}. To read one, give it a value for the rows without it: "
            f"defaults={{{late[0]!r}: ...}}."
        )
    return dataclasses.replace(
        source, left_out=[*source.left_out, *sorted(left_out)], doubts=doubts
    )


def _check_stand_ins(
    found: dict[tuple[str, ...], dict[str, str]], wheres: dict[tuple[str, ...], str]
) -> None:
    """Names that stand side by side anywhere are two columns, however alike they are."""
    loose = {
        (name, own): each for each in found for name, own in found[each].items() if name != own
    }
    for (name, own), lacking in loose.items():
        for columns, matched in found.items():
            if matched.get(name, own) != own and own in columns:
                raise InputError(
                    f"{wheres[lacking]} has {own!r} but no {name!r}, and in {wheres[columns]} they "
                    f"are two columns. Rename one, or list both in columns=[...] and give "
                    f"defaults={{{name!r}: ...}}."
                )
