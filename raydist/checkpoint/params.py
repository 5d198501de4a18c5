"""Stores a job's `params` as JSON, for people and tools. Training never reads them back."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow.fs

from raydist.errors import CheckpointError
from raydist.util import paths
from raydist.util.redact import MASK, is_secret, redacted

FILE = "params.json"
_MOST_ITEMS = 100_000
_MOST_DEPTH = 8


def encode(params: object) -> bytes:
    """Returns `params` as JSON, with secrets masked."""
    return json.dumps(_as_json(params, 0)).encode()


def read(filesystem: pyarrow.fs.FileSystem, folder: str) -> Any:
    """Returns the params that are stored in `folder`, or `None` if it has none."""
    try:
        with filesystem.open_input_stream(f"{folder}/{FILE}") as stream:
            return json.loads(stream.read())
    except FileNotFoundError:
        return None
    except ValueError:
        raise CheckpointError(f"{folder}/{FILE} is damaged: it is not JSON.") from None


def _as_json(value: object, depth: int) -> object:
    """Converts a value for JSON. One that doesn't fit, or is too large, becomes a description."""
    if isinstance(value, np.ndarray | np.generic):
        if value.size > _MOST_ITEMS:
            return f"<{value.dtype} array of shape {value.shape}>"
        value = value.tolist()
    if isinstance(value, str | os.PathLike):
        text = os.fsdecode(value)
        is_uri = re.match(r"\w+://[^/]*@", text)
        return paths.shown(text) if is_uri else redacted(text)
    if isinstance(value, int | float | None):
        return value
    if isinstance(value, type) or callable(value):
        return f"<{getattr(value, '__name__', type(value).__name__)}>"
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif type(value).__name__ in ("Namespace", "SimpleNamespace"):
        value = vars(value)
    if not isinstance(value, Mapping | list | tuple):
        return f"<{type(value).__name__}>"
    if depth >= _MOST_DEPTH or len(value) > _MOST_ITEMS:
        return f"<{type(value).__name__} of {len(value)} items>"
    if not isinstance(value, Mapping):
        return [_as_json(item, depth + 1) for item in value]
    result = {}
    for key, item in value.items():
        is_masked = isinstance(item, str) and is_secret(str(key), item)
        result[redacted(str(key))] = MASK if is_masked else _as_json(item, depth + 1)
    return result
