"""Matches an `Input`'s options with a source's columns: which are read, and the role of each."""

import dataclasses
import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from raydist.data import names, options
from raydist.data.options import InputOptions, targets
from raydist.data.schema import STRING, Column, Schema, Target
from raydist.data.source import Source
from raydist.errors import ConfigError, InputError
from raydist.util import checks

MAX_COLUMNS = 20_000
# pandas saves an unnamed index as a column, which nobody means as a feature.
_PANDAS_INDEX = "__index_level_"


def columns_to_read(
    input: InputOptions, available: Sequence[str], where: str, advice: str = ""
) -> list[str]:
    """Returns the columns in use, spelled as the user did, or else as the source does.

    `advice` ends the error for a name that is not available.
    """
    wanted = options.required(input)
    spelling: dict[str, str] = {}
    for role, group in wanted.items():
        for name, column in names.require(role, group, available, where, advice).items():
            if (other := spelling.setdefault(column, name)) != name:
                raise ConfigError(f"{other!r} and {name!r} are one column. Spell it one way.")
    for name, column in reversed(names.match(options.named(input), available, where).items()):
        spelling.setdefault(column, name)
    if chosen := wanted["columns"] or wanted.get("features"):
        read = list(dict.fromkeys(itertools.chain(chosen, *wanted.values())))
    else:
        real = [name for name in available if name.strip() and not name.startswith(_PANDAS_INDEX)]
        read = [spelling.get(column, column.strip()) for column in real]
        names.match(read, available, where)
    if len(read) > MAX_COLUMNS:
        raise InputError(
            f"{where} has {len(read):,} columns in use, and the limit is {MAX_COLUMNS:,}. Choose "
            "some with features=[...], or store a row's values as one list column."
        )
    return read


def build_schema(input: InputOptions, columns: Sequence[Column], where: str) -> Schema:
    """Returns the schema that gives these columns their roles: features, labels and weights."""
    by_name = {column.name: column for column in columns}
    wanted = options.mentioned(input)
    for role, group in wanted.items():
        for name in group:
            if name not in by_name:
                names.require(role, [name], list(by_name), where)
                problem = f"{role} names {name!r}, but {where} spells that column otherwise."
                raise InputError(problem)
    taken = dict.fromkeys([*wanted["label"], *wanted["weight"]])
    features = wanted["features"] or tuple(name for name in by_name if name not in taken)
    if not features:
        raise InputError(
            f"No column of {where} is left as a feature. To use a label as a feature too, list it "
            "in features=[...]."
        )
    used = [by_name[name] for name in dict.fromkeys([*features, *taken])]
    schema = Schema(_padded(used, input.pad), features, bool(wanted["features"]), targets(input))
    for target in schema.targets:
        _check_target(target, schema)
    return schema


def _check_target(target: Target, schema: Schema) -> None:
    if target.weight and schema.column(target.weight).dtype == STRING:
        raise InputError(f"Column {target.weight!r} holds text, but weights must be numbers.")
    has_text = any(schema.column(name).dtype == STRING for name in target.label)
    if has_text or target.classes:
        if len(target.label) > 1 or target.label[0] in schema.features:
            raise InputError(
                f"The label {target.label[0]!r} stands for classes, so it must be one column that "
                "is not a feature too. For several outputs, give label as a dict by output name."
            )
    elif target.class_weight and not all(isinstance(key, int) for key, _ in target.class_weight):
        raise InputError(f"class_weight has names as keys, but {target.label[0]!r} holds numbers.")


def _padded(columns: Sequence[Column], pad: object) -> tuple[Column, ...]:
    """Returns the columns with the `pad` option applied to the lists among them."""
    lists = {column.name: column for column in columns if column.is_list}
    if isinstance(pad, Mapping):
        values = dict(pad)
    else:
        fitting = [name for name in lists if (lists[name].dtype == STRING) == isinstance(pad, str)]
        values = {} if pad is None else dict.fromkeys(fitting, pad)
        if pad is not None and not values:
            raise InputError(f"pad is {pad!r}, but no column in use is a list of such values.")
    for name, value in values.items():
        if name not in lists:
            raise InputError(f"pad names {name!r}, which is not a list column in use.")
        dtype = lists[name].dtype
        if not _can_hold(dtype, value):
            raise InputError(
                f"Column {name!r} holds {dtype}, so it can't be padded with {value!r}."
            )
        # Naming a column says that its lengths vary, whatever its first rows suggest.
        length = None if isinstance(pad, Mapping) else lists[name].length
        lists[name] = dataclasses.replace(lists[name], pad=np.asarray(value).item(), length=length)
    return tuple(lists.get(column.name, column) for column in columns)


def _can_hold(dtype: str, value: object) -> bool:
    if dtype == STRING or not isinstance(value, numbers.Real):
        return dtype == STRING and isinstance(value, str)
    return np.dtype(dtype).kind == "f" or bool(np.array(value).astype(dtype) == value)


def note_left_out(
    source: Source, input: InputOptions, places: Iterable[tuple[str, Sequence[str]]]
) -> Source:
    """Returns `source` with its unread columns listed, and a warning if some appear only later.

    `places` has the name and the columns of each file or block. The first of them decided which
    columns are read.
    """
    place_names: dict[tuple[str, ...], str] = {}
    for where, columns in places:
        place_names.setdefault(tuple(columns), where)
    found = {
        header: names.match(source.kinds, header, where) for header, where in place_names.items()
    }
    _check_similar_names(found, place_names)
    left_out: dict[str, str] = {}
    for columns, where in place_names.items():
        read = set(found[columns].values())
        left_out = {name: where for name in columns if name not in read and name.strip()} | left_out
    first = set(next(iter(place_names)))
    late = [name for name in left_out if name not in first and not name.startswith(_PANDAS_INDEX)]
    warnings = list(source.warnings)
    if late and not options.has_chosen(input):
        warnings.append(
            f"{left_out[late[0]]} has columns that the source's first rows lack, and they are left "
            f"out: {checks.listed(late)}. To read one, give it a value for the rows without it: "
            f"defaults={{{late[0]!r}: ...}}."
        )
    unread = [*source.left_out, *sorted(left_out)]
    return dataclasses.replace(source, left_out=unread, warnings=warnings)


def _check_similar_names(
    found: dict[tuple[str, ...], dict[str, str]], place_names: dict[tuple[str, ...], str]
) -> None:
    """Refuses a loose match between two names that are separate columns in another file."""
    loose = {
        (name, stored): header
        for header in found
        for name, stored in found[header].items()
        if name != stored
    }
    for (name, stored), lacking in loose.items():
        for columns, matched in found.items():
            if matched.get(name, stored) != stored and stored in columns:
                raise InputError(
                    f"{place_names[lacking]} has {stored!r} but no {name!r}, and in "
                    f"{place_names[columns]} they are two columns. Rename one, or list both in "
                    f"columns=[...] and give defaults={{{name!r}: ...}}."
                )
