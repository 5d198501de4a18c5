"""Checks an `Input`'s options, and derives column names and targets from them."""

import dataclasses
import inspect
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from raydist.data.schema import Label, Target
from raydist.errors import ConfigError
from raydist.util import checks

Names = str | Sequence[str]
ClassWeight = Mapping[Any, float]

_SHARDS = ("auto", "data", "file", "off")


@dataclasses.dataclass(frozen=True, eq=False)
class InputOptions:
    """Holds and checks the fields of an `Input`, which documents them."""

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
    stream: bool = False
    transform: Callable[..., Any] | None = None
    columns: Names | None = None
    defaults: Mapping[str, Any] | None = None
    pad: str | float | Mapping[str, str | float] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "batch_size", checks.optional_whole("batch_size", self.batch_size))
        checks.flag("shuffle", self.shuffle)
        checks.flag("drop_remainder", self.drop_remainder)
        checks.one_of("shard", self.shard, _SHARDS)
        checks.flag("stream", self.stream)
        if self.stream:
            self._check_stream()
        elif is_input_fn(self):
            self._refuse_options(
                "an input_fn, which batches, shuffles and labels its own rows. Do that in its "
                "tf.data pipeline. If the function returns a ray.data.Dataset, add stream=True.",
                "shard",
            )
        elif is_a(self.source, "raydist.data.iterator", "BatchIterator"):
            self._refuse_options("a source that makes its own batches.")
        if self.transform is not None and not callable(self.transform):
            raise ConfigError(
                f"transform must be a function or a class; got {self.transform!r:.80}."
            )
        if self.defaults is not None:
            checks.instance("defaults", self.defaults, Mapping, "dict of values by column")
        mentioned(self)

    def _check_stream(self) -> None:
        if callable(self.source):
            stream_arguments(self.source)
        elif not is_a(self.source, "ray.data", "Dataset"):
            raise ConfigError(
                "stream=True needs a ray.data.Dataset, or a function that returns one; got a "
                f"{type(self.source).__name__}. Files are read as they are needed without it."
            )
        if self.shard in ("file", "off"):
            raise ConfigError(f'A stream can\'t honour shard={self.shard!r}. Use shard="data".')

    def _refuse_options(self, reason: str, *allowed: str) -> None:
        for field in dataclasses.fields(self):
            is_given = getattr(self, field.name) is not field.default
            if is_given and field.name not in ("source", *allowed):
                raise ConfigError(f"{field.name} can't be used with {reason}")


def is_a(value: object, module: str, name: str) -> bool:
    """Tests `isinstance` without importing the module: if it isn't loaded, no value is from it."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_input_fn(input: InputOptions) -> bool:
    return callable(input.source) and not input.stream


def stream_arguments(fn: Callable[..., object]) -> list[str]:
    """Returns which of `epoch` and `seed` a stream's function takes."""
    signature = inspect.signature(fn)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    taken = [name for name in ("epoch", "seed") if takes_any or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(taken))
    except TypeError as error:
        raise ConfigError(
            f"The source's function can't be called: {error}. With stream=True it may take two "
            "arguments, named epoch and seed. Give it others with functools.partial."
        ) from None
    return taken


def mentioned(input: InputOptions) -> dict[str, tuple[str, ...]]:
    """Returns, by option, the columns that rows must have when they reach the model."""
    found = targets(input)
    return {
        "label": tuple(name for target in found for name in target.label),
        "weight": tuple(target.weight for target in found if target.weight),
        "features": () if input.features is None else _names("features", input.features),
    }


def required(input: InputOptions) -> dict[str, tuple[str, ...]]:
    """Returns, by option, the columns that the source must have."""
    to_read = {
        "columns": () if input.columns is None else _names("columns", input.columns),
        "defaults": tuple(input.defaults or ()),
    }
    return to_read if input.transform else {**mentioned(input), **to_read}


def named(input: InputOptions) -> list[str]:
    """Returns every column name in the options, whether or not the source has it."""
    groups = [*mentioned(input).values(), *required(input).values()]
    return list(dict.fromkeys(name for group in groups for name in group))


def has_chosen(input: InputOptions) -> bool:
    """Returns whether only the columns that the input names are read."""
    return bool(input.columns or (input.features and not input.transform))


def targets(input: InputOptions) -> tuple[Target, ...]:
    """Returns a `Target` for each output, from `label`, `weight`, `class_weight` and `classes`."""
    label = input.label
    weight = input.weight
    class_weight = input.class_weight
    labels: Mapping[Any, object] = label if isinstance(label, Mapping) else {None: label}
    if not labels:
        raise ConfigError("label is an empty dict. Name a column for each output, or leave it out.")

    def by_output(name: str, value: Any, is_by_output: bool) -> Mapping[str | None, Any]:
        for output in value if is_by_output else ():
            if output not in labels:
                raise ConfigError(
                    f"{name} has an entry for the output {output!r}, but label does not. "
                    "Give label as a dict by output name too."
                )
        if value is not None and name != "weight":
            if label is None:
                raise ConfigError(f"{name} needs a label. Name its column: label=...")
            if len(labels) > 1 and not is_by_output:
                raise ConfigError(
                    f"With several labels, {name} must say which output it is for: "
                    f"{name}={{{next(iter(labels))!r}: ...}}."
                )
        return dict(value) if is_by_output else dict.fromkeys(labels, value)

    entries = class_weight.values() if isinstance(class_weight, Mapping) else ()
    is_nested = any(isinstance(entry, Mapping) for entry in entries)
    weights = by_output("weight", weight, isinstance(weight, Mapping))
    class_weights = by_output("class_weight", class_weight, is_nested)
    classes = by_output("classes", input.classes, isinstance(input.classes, Mapping))
    for name in weights.values():
        if not isinstance(name, str | None):
            raise ConfigError(f"weight must be the name of a column; got a {type(name).__name__}.")
    return tuple(
        Target(
            output,
            () if label is None else _names("label", columns),
            weights.get(output),
            _class_weight(class_weights.get(output)),
            _classes(classes.get(output)),
        )
        for output, columns in labels.items()
    )


def _names(role: str, value: object) -> tuple[str, ...]:
    is_list = isinstance(value, Iterable) and not isinstance(value, str | set | Mapping)
    found = tuple(cast(Iterable[object], value)) if is_list else (value,)
    if not (found and all(isinstance(name, str) for name in found)):
        raise ConfigError(f"{role} must be a column's name or a list of names; got {value!r:.80}.")
    return tuple(map(str, found))


def _class(value: object) -> Any:
    """Returns a class label as a plain `str` or `int`, or `None` if it is neither."""
    if isinstance(value, numbers.Integral):
        return int(value)
    return str(value) if isinstance(value, str) else None


def _classes(value: Any) -> tuple[Label, ...] | None:
    if value is None:
        return None
    is_list = isinstance(value, Iterable) and not isinstance(value, str | set)
    found = tuple(map(_class, value)) if is_list else ()
    if {type(label) for label in found} not in ({str}, {int}) or len(set(found)) < len(found):
        raise ConfigError(f"classes must list distinct strings or integers; got {value!r:.80}.")
    return found


def _class_weight(value: Any) -> tuple[tuple[Label, float], ...] | None:
    if value is None:
        return None
    is_valid = isinstance(value, Mapping) and all(
        _class(key) is not None and isinstance(weight, numbers.Real) and math.isfinite(weight)
        for key, weight in value.items()
    )
    if not (is_valid and value):
        raise ConfigError(
            f"class_weight must map classes to numbers, like {{0: 1.0, 1: 5.0}}; got {value!r:.80}."
        )
    return tuple((_class(key), float(weight)) for key, weight in value.items())
