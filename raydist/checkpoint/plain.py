"""Hooks' states as JSON and arrays, since a checkpoint holds no pickle."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raydist.checkpoint.state import Arrays
from raydist.errors import ConfigError

_ARRAY = "raydist.array"


def pack(value: Any, name: str, arrays: Arrays) -> Any:
    """A copy of `value` as JSON. Its arrays are added to `arrays`."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufV":
        arrays[key := f"{name}/{len(arrays)}"] = value.copy()
        return {_ARRAY: key}
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: pack(each, name, arrays) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [pack(each, name, arrays) for each in value]
    if not isinstance(value, str | int | float | None):
        raise ConfigError(
            f"{name}.get_state() must give numbers, text, NumPy arrays, and lists and dicts with "
            f"text keys of those; got {value!r:.80}."
        )
    return value


def unpack(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, dict):
        return (
            arrays[value[_ARRAY]].copy()
            if _ARRAY in value
            else {key: unpack(each, arrays) for key, each in value.items()}
        )
    return [unpack(each, arrays) for each in value] if isinstance(value, list) else value
