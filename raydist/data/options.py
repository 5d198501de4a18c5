"""An `Input` as plain options, which is all that the code that reads it needs."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from raydist import checks
from raydist.data.schema import Target
from raydist.errors import ConfigError

Names = str | Sequence[str]
ClassWeight = Mapping[Any, float]

_SHARDS = ("auto", "data", "file", "off")


@dataclasses.dataclass(frozen=True, eq=False)
class InputOptions:
    """The fields of an `Input`, which documents them. Making one checks them."""

    source: Any = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    batch_size: int | None = None
    label: Names | Mapping[str, Names] | None = None
    features: Names | None = None
    weight: str | Mapping[str, str] | None = None
    class_weight: ClassWeight | Mapping[str, ClassWeight] | None = None
    classes: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None
    shuffle: bool = False
    shard: str = "auto"
    drop_remainder: bool = False
    transform: Callable[[dict[str, Any], Any], Mapping[str, Any]] | None = None
    columns: Names | None = None
    defaults: Mapping[str, Any] | None = None
    pad: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "batch_size", checks.optional_whole("batch_size", self.batch_size))
        checks.flag("shuffle", self.shuffle)
        checks.flag("drop_remainder", self.drop_remainder)
        checks.one_of("shard", self.shard, _SHARDS)
        if callable(self.source):
            self._check_input_fn()
        if self.transform is not None and not callable(self.transform):
            raise ConfigError(f"transform must be a function; got {self.transform!r:.80}.")
        if self.defaults is not None:
            checks.instance("defaults", self.defaults, Mapping, "dict of values by column")
        mentioned(self)

    def _check_input_fn(self) -> None:
        for field in dataclasses.fields(self):
            if (
                field.name not in ("source", "shard")
                and getattr(self, field.name) is not field.default
            ):
                raise ConfigError(
                    f"{field.name} can't be used with an input_fn, which batches, shuffles and "
                    "labels its own rows. Do that in its tf.data pipeline."
                )


def mentioned(input: InputOptions) -> dict[str, tuple[str, ...]]:
    """By option, the names that the rows which reach the model must have."""
    found = targets(input)
    return {
        "label": tuple(name for target in found for name in target.label),
        "weight": tuple(target.weight for target in found if target.weight),
        "features": _optional_names("features", input.features),
    }


def required(input: InputOptions) -> dict[str, tuple[str, ...]]:
    """By option, the names that the source must have."""
    own = {
        "columns": _optional_names("columns", input.columns),
        "defaults": tuple(input.defaults or ()),
    }
    return own if input.transform else {**mentioned(input), **own}


def named(input: InputOptions) -> list[str]:
    """Every name that the user spelled, which may or may not be in the source."""
    groups = [*mentioned(input).values(), *required(input).values()]
    return list(dict.fromkeys(name for group in groups for name in group))


def has_chosen(input: InputOptions) -> bool:
    """Whether only the columns that it names are read."""
    return bool(input.columns or (input.features and not input.transform))


def targets(input: InputOptions) -> tuple[Target, ...]:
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
