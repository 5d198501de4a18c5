"""Works out from an `Input`'s options which column plays which part."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from raydist.data import names
from raydist.data.schema import STRING, Column, Schema, Target
from raydist.errors import ConfigError, InputError

if TYPE_CHECKING:
    from raydist.data.options import InputOptions

MAX_COLUMNS = 20_000


def check(input: "InputOptions") -> None:
    targets(input)
    mentioned(input)


def mentioned(input: "InputOptions") -> dict[str, tuple[str, ...]]:
    """By option, the names that the rows which reach the model must have."""
    found = targets(input)
    return {
        "label": tuple(name for target in found for name in target.label),
        "weight": tuple(target.weight for target in found if target.weight),
        "features": _optional_names("features", input.features),
    }


def required(input: "InputOptions") -> dict[str, tuple[str, ...]]:
    """By option, the names that the source must have."""
    own = {
        "columns": _optional_names("columns", input.columns),
        "defaults": tuple(input.defaults or ()),
    }
    return own if input.transform else {**mentioned(input), **own}


def named(input: "InputOptions") -> list[str]:
    """Every name that the user spelled, which may or may not be in the source."""
    groups = [*mentioned(input).values(), *required(input).values()]
    return list(dict.fromkeys(name for group in groups for name in group))


def has_chosen(input: "InputOptions") -> bool:
    """Whether only the columns that it names are read."""
    return bool(input.columns or (input.features and not input.transform))


def columns_to_read(
    input: "InputOptions", available: Sequence[str], where: str, advice: str = ""
) -> list[str]:
    """The columns in use, spelled as the user did, or else as the source does.

    `advice` ends the error for a name that is not available.
    """
    wanted = required(input)
    spelling: dict[str, str] = {}
    for role, group in wanted.items():
        for name, column in names.require(role, group, available, where, advice).items():
            if spelling.setdefault(column, name) != name:
                raise ConfigError(
                    f"{spelling[column]!r} and {name!r} are one column. Spell it one way."
                )
    spelling = {
        column: name for name, column in names.match(named(input), available, where).items()
    } | spelling
    chosen = wanted["columns"] or wanted.get("features")
    if chosen:
        read = list(
            dict.fromkeys([*chosen, *(name for group in wanted.values() for name in group)])
        )
    else:
        # pandas saves an unnamed index as a column, which nobody means as a feature.
        real = [
            each for each in available if each.strip() and not each.startswith("__index_level_")
        ]
        read = [spelling.get(column, column.strip()) for column in real]
        names.match(read, available, where)
    if len(read) > MAX_COLUMNS:
        raise InputError(
            f"{where} has {len(read):,} columns in use, and the limit is {MAX_COLUMNS:,}. Choose "
            "some with features=[...], or store a row's values as one list column."
        )
    return read


def build_layout(input: "InputOptions", columns: Sequence[Column], where: str) -> Schema:
    by_name = {column.name: column for column in columns}
    wanted = mentioned(input)
    for role, group in wanted.items():
        for name in group:
            if name not in by_name:
                names.require(role, [name], list(by_name), where)
                raise InputError(
                    f"{role} names {name!r}, but {where} spells that column otherwise."
                )
    taken = {*wanted["label"], *wanted["weight"]}
    features = wanted["features"] or tuple(name for name in by_name if name not in taken)
    if not features:
        raise InputError(
            f"No column of {where} is left as a feature. To use a label as a feature too, list it "
            "in features=[...]."
        )
    used = [
        by_name[name] for name in dict.fromkeys([*features, *wanted["label"], *wanted["weight"]])
    ]
    layout = Schema(_padded(used, input.pad), features, bool(wanted["features"]), targets(input))
    for target in layout.targets:
        _check_target(target, layout)
    return layout


def _check_target(target: Target, layout: Schema) -> None:
    if target.weight and layout.column(target.weight).dtype == STRING:
        raise InputError(f"Column {target.weight!r} holds text, but weights must be numbers.")
    has_text = any(layout.column(name).dtype == STRING for name in target.label)
    if has_text or target.classes:
        if len(target.label) > 1 or target.label[0] in layout.features:
            raise InputError(
                f"The label {target.label[0]!r} stands for classes, so it must be one column that "
                "is not a feature too. For several outputs, give label as a dict by output name."
            )
    elif target.class_weight and not all(isinstance(key, int) for key, _ in target.class_weight):
        raise InputError(f"class_weight has names as keys, but {target.label[0]!r} holds numbers.")
    if target.class_weight and len(layout.column(target.label[0]).shape) > 1:
        raise InputError(
            f"class_weight needs one class for each row, but {target.label[0]!r} has shape "
            f"{layout.column(target.label[0]).shape}. Use a column of weights: weight=..."
        )


def _padded(columns: Sequence[Column], pad: Any) -> tuple[Column, ...]:
    lists = {column.name: column for column in columns if column.is_list}
    if isinstance(pad, Mapping):
        values = dict(pad)
    else:
        fitting = [
            name for name, each in lists.items() if (each.dtype == STRING) == isinstance(pad, str)
        ]
        values = {} if pad is None else dict.fromkeys(fitting, pad)
        if pad is not None and not values:
            raise InputError(f"pad is {pad!r}, but no column in use is a list of such values.")
    for name, value in values.items():
        if name not in lists:
            raise InputError(f"pad names {name!r}, which is not a list column in use.")
        if not _holds(lists[name].dtype, value):
            raise InputError(
                f"Column {name!r} holds {lists[name].dtype}, so it can't be padded with {value!r}."
            )
        # Naming a column says that its lengths vary, whatever its first rows suggest.
        length = None if isinstance(pad, Mapping) else lists[name].length
        lists[name] = dataclasses.replace(lists[name], pad=np.asarray(value).item(), length=length)
    return tuple(lists.get(column.name, column) for column in columns)


def _holds(dtype: str, value: Any) -> bool:
    if dtype == STRING or not isinstance(value, numbers.Real):
        return dtype == STRING and isinstance(value, str)
    return np.dtype(dtype).kind == "f" or bool(np.array(value).astype(dtype) == value)


def targets(input: "InputOptions") -> tuple[Target, ...]:
    labels: dict[Any, Any] = (
        dict(input.label) if isinstance(input.label, Mapping) else {None: input.label}
    )
    if not labels:
        raise ConfigError("label is an empty dict. Name a column for each output, or leave it out.")
    nested = isinstance(input.class_weight, Mapping) and any(
        isinstance(each, Mapping) for each in input.class_weight.values()
    )
    weights = _spread("weight", input.weight, isinstance(input.weight, Mapping), labels)
    class_weights = _spread("class_weight", input.class_weight, nested, labels)
    classes = _spread("classes", input.classes, isinstance(input.classes, Mapping), labels)
    for name, value, by_output in (
        ("class_weight", input.class_weight, nested),
        ("classes", input.classes, isinstance(input.classes, Mapping)),
    ):
        if value is not None and input.label is None:
            raise ConfigError(f"{name} needs a label. Name its column: label=...")
        if value is not None and len(labels) > 1 and not by_output:
            raise ConfigError(
                f"With several labels, {name} must say which output it is for: "
                f"{name}={{{next(iter(labels))!r}: ...}}."
            )
    for name in weights.values():
        if not isinstance(name, str | None):
            raise ConfigError(f"weight must be the name of a column; got a {type(name).__name__}.")
    return tuple(
        Target(
            output,
            () if input.label is None else _names("label", label),
            weights.get(output),
            _class_weight(class_weights.get(output)),
            _classes(classes.get(output)),
        )
        for output, label in labels.items()
    )


def _spread(name: str, value: Any, by_output: bool, labels: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """An option's value for each output."""
    if not by_output:
        return dict.fromkeys(labels, value)
    for output in value:
        if output not in labels:
            raise ConfigError(
                f"{name} has an entry for the output {output!r}, but label does not. "
                "Give label as a dict by output name too."
            )
    return dict(value)


def _optional_names(role: str, value: Any) -> tuple[str, ...]:
    return () if value is None else _names(role, value)


def _names(role: str, value: Any) -> tuple[str, ...]:
    found = (
        (value,) if isinstance(value, str) else tuple(value) if isinstance(value, Iterable) else ()
    )
    if isinstance(value, set | Mapping) or not (
        found and all(isinstance(each, str) for each in found)
    ):
        raise ConfigError(f"{role} must be a column's name or a list of names; got {value!r:.80}.")
    return tuple(map(str, found))


def _class(value: Any) -> Any:
    """A class as plain Python, or `None` if it can't be one."""
    return (
        str(value)
        if isinstance(value, str)
        else int(value)
        if isinstance(value, numbers.Integral)
        else None
    )


def _classes(value: Any) -> tuple[Any, ...] | None:
    if value is None:
        return None
    is_list = isinstance(value, Iterable) and not isinstance(value, str | set)
    found = tuple(map(_class, value)) if is_list else ()
    if {type(each) for each in found} not in ({str}, {int}) or len(set(found)) < len(found):
        raise ConfigError(f"classes must list distinct strings or integers; got {value!r:.80}.")
    return found


def _class_weight(value: Any) -> tuple[tuple[Any, float], ...] | None:
    if value is None:
        return None
    is_valid = isinstance(value, Mapping) and all(
        _class(key) is not None and isinstance(each, numbers.Real) and math.isfinite(each)
        for key, each in value.items()
    )
    if not (is_valid and value):
        raise ConfigError(
            f"class_weight must map classes to numbers, like {{0: 1.0, 1: 5.0}}; got {value!r:.80}."
        )
    return tuple((_class(key), float(each)) for key, each in value.items())
