"""Hooks' states as JSON and arrays, since a checkpoint holds no pickle."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raydist.checkpoint.state import Arrays
from raydist.errors import ConfigError

_ARRAY = "raydist.array"


def pack(value: object, name: str, arrays: Arrays) -> object:
    """A copy of `value` as JSON. Its arrays are added to `arrays`."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufV":
        arrays[key := f"{name}/{len(arrays)}"] = value.copy()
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
    if isinstance(value, dict) and _ARRAY in value:
        return arrays[value[_ARRAY]].copy()
    if isinstance(value, dict):
        return {key: unpack(item, arrays) for key, item in value.items()}
    return [unpack(item, arrays) for item in value] if isinstance(value, list) else value
