"""`Input`: where rows come from, and the part that each column plays."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from raydist import checks
from raydist.data.layout import STRING, Column, Layout, Target
from raydist.errors import ConfigError, InputError

Names = str | Sequence[str]
ClassWeight = Mapping[int, float]


@dataclasses.dataclass(frozen=True, eq=False)
class Input:
    """Rows for training or evaluation. It can be used again, and starts over each time.

    Attributes:
        source: A Parquet file or folder (or a list of them), a `ray.data.Dataset`, or a dict of
            arrays with one entry for each column.
        batch_size: The rows of one step, over all workers.
        label: A column, a list of columns to put side by side, or a dict of those by output name.
        features: The columns that the model gets. By default, all but the labels and weights.
        weight: The column of sample weights, or a dict of columns by output name.
        class_weight: A weight for each class index, or a dict of those by output name.
        shuffle: Give the rows a new, seeded order in each epoch.
        drop_remainder: Leave out the last batch of each epoch if it is short.
    """

    source: Any = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    batch_size: int | None = None
    label: Names | Mapping[str, Names] | None = None
    features: Names | None = None
    weight: str | Mapping[str, str] | None = None
    class_weight: ClassWeight | Mapping[str, ClassWeight] | None = None
    shuffle: bool = False
    drop_remainder: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "batch_size", checks.optional_whole("batch_size", self.batch_size))
        checks.flag("shuffle", self.shuffle)
        checks.flag("drop_remainder", self.drop_remainder)
        if self.features is not None:
            _names("features", self.features)
        _targets(self)


def columns_in_use(input: Input, available: Sequence[str], where: str) -> list[str]:
    """The columns to read, from those that the source has."""
    roles = {"features": _features(input, available)}
    for target in _targets(input):
        roles["label"] = (*roles.get("label", ()), *target.label)
        roles["weight"] = (*roles.get("weight", ()), *filter(None, [target.weight]))
    for role, names in roles.items():
        for name in names:
            if name not in available:
                raise InputError(
                    f"{role} names the column {name!r}, but {where} has only "
                    f"{checks.listed(available)}.{checks.suggest(name, available)}"
                )
    if not roles["features"]:
        raise InputError(
            f"No column of {where} is left as a feature. To use a label as a feature too, list it "
            "in features=[...]."
        )
    return list(dict.fromkeys(name for names in roles.values() for name in names))


def build_layout(input: Input, columns: Sequence[Column]) -> Layout:
    features = _features(input, [column.name for column in columns])
    layout = Layout(tuple(columns), features, input.features is not None, _targets(input))
    for target in layout.targets:
        for name in (*target.label, *filter(None, [target.weight])):
            if layout.column(name).dtype == STRING:
                raise InputError(
                    f"Column {name!r} holds text, but labels and weights must be numbers. "
                    "Map each class to an index first."
                )
        if target.class_weight and len(layout.column(target.label[0]).shape) > 1:
            raise InputError(
                f"class_weight needs one class for each row, but {target.label[0]!r} has shape "
                f"{layout.column(target.label[0]).shape}. Use a column of weights: weight=..."
            )
    return layout


def _features(input: Input, available: Sequence[str]) -> tuple[str, ...]:
    if input.features is not None:
        return _names("features", input.features)
    taken = {name for target in _targets(input) for name in (*target.label, target.weight)}
    return tuple(name for name in available if name not in taken)


def _targets(input: Input) -> tuple[Target, ...]:
    labels: dict[Any, Any] = (
        dict(input.label) if isinstance(input.label, Mapping) else {None: input.label}
    )
    if not labels:
        raise ConfigError("label is an empty dict. Name a column for each output, or leave it out.")
    class_weight = input.class_weight
    classes_by_output = isinstance(class_weight, Mapping) and any(
        isinstance(each, Mapping) for each in class_weight.values()
    )
    weights = _spread("weight", input.weight, isinstance(input.weight, Mapping), labels)
    classes = _spread("class_weight", class_weight, classes_by_output, labels)
    if class_weight is not None and input.label is None:
        raise ConfigError("class_weight needs a label. Name its column: label=...")
    if class_weight is not None and len(labels) > 1 and not classes_by_output:
        raise ConfigError(
            "With several labels, class_weight must say which output it is for: "
            f"class_weight={{{next(iter(labels))!r}: {{0: 1.0, 1: 5.0}}}}."
        )
    for name in weights.values():
        if not isinstance(name, str | None):
            raise ConfigError(f"weight must be the name of a column; got a {type(name).__name__}.")
    return tuple(
        Target(
            output,
            () if input.label is None else _names("label", label),
            weights.get(output),
            _class_weight(classes.get(output)),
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


def _names(role: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    if not (isinstance(value, Sequence) and value and all(isinstance(each, str) for each in value)):
        raise ConfigError(f"{role} must be a column's name or a list of names; got {value!r:.80}.")
    return tuple(value)


def _class_weight(value: Any) -> tuple[tuple[int, float], ...] | None:
    if value is None:
        return None
    is_valid = isinstance(value, Mapping) and all(
        isinstance(key, numbers.Integral) and isinstance(each, numbers.Real) and math.isfinite(each)
        for key, each in value.items()
    )
    if not (is_valid and value):
        raise ConfigError(
            f"class_weight must map class indices to numbers, like {{0: 1.0, 1: 5.0}}; got {value!r:.80}."
        )
    return tuple(sorted((int(key), float(each)) for key, each in value.items()))
