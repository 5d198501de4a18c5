"""Converts hooks' states to JSON and arrays, and back, since a checkpoint holds no pickle."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from raydist.checkpoint.state import Arrays
from raydist.errors import ConfigError

T = TypeVar("T")

_ARRAY = "raydist.array"


def pack(value: object, name: str, arrays: Arrays) -> object:
    """Returns a copy of the hook `name`'s state as JSON, and adds its arrays to `arrays`."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufV":
        key = f"{name}/{len(arrays)}"
        arrays[key] = value.copy()
        return {_ARRAY: key}
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: pack(item, name, arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [pack(item, name, arrays) for item in value]
    if not isinstance(value, str | int | float | None):
        raise ConfigError(
            f"{name}.get_state() must give numbers, text, NumPy arrays, and lists and dicts with "
            f"text keys of those; got {value!r:.80}."
        )
    return value


def unpack(value: object, arrays: Arrays) -> Any:
    """Undoes `pack`. The result has copies of the arrays, and lists in place of tuples."""
    if isinstance(value, dict) and _ARRAY in value:
        return arrays[value[_ARRAY]].copy()
    if isinstance(value, dict):
        return {key: unpack(item, arrays) for key, item in value.items()}
    return [unpack(item, arrays) for item in value] if isinstance(value, list) else value


def stored_as(key: str, default: object) -> Any:
    """Declares a dataclass's field that checkpoints hold under another key than its name."""
    return dataclasses.field(default_factory=lambda: copy.copy(default), metadata={"key": key})


def to_dict(record: Any) -> dict[str, Any]:
    """Returns a dataclass's fields, by the keys that checkpoints hold them under."""
    return {_key(field): getattr(record, field.name) for field in dataclasses.fields(record)}


def from_dict(kind: type[T], stored: Mapping[str, Any]) -> T:
    """Undoes `to_dict`. Missing keys leave their fields at the defaults, and others are ignored."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    return kind(**{field.name: stored[_key(field)] for field in fields if _key(field) in stored})


def _key(field: dataclasses.Field[Any]) -> str:
    return str(field.metadata.get("key", field.name))
