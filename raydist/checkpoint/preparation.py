"""Describes what an `Input` does to its rows, in a form that a checkpoint can hold."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from raydist.data.csv import Csv
from raydist.data.options import InputOptions
from raydist.data.schema import Column


class Preparation(TypedDict, total=False):
    """Tells an export how to prepare rows as training did. It is empty if nothing is known.

    Attributes:
        defaults: By feature, the value that replaces a missing one.
        missing: The words that a `Csv` was told to read as a missing value.
        has_transform: Whether the features came out of a transform. The defaults then apply to
            the transform's input, so they are not listed.
    """

    defaults: dict[str, Any]
    missing: list[str]
    has_transform: bool


def preparation_of(input: InputOptions, features: Sequence[Column]) -> Preparation:
    """Describes how `input` prepares the `features` that the model uses."""
    if input.transform:
        return {"has_transform": True}
    given = input.defaults or {}
    names = [column.name for column in features if given.get(column.name) is not None]
    missing = input.source.missing if isinstance(input.source, Csv) else None
    return {
        "defaults": {name: _as_json(given[name]) for name in names},
        "missing": list(missing or ()),
    }


def _as_json(value: Any) -> Any:
    """Converts a default for JSON. Bytes become text that `surrogateescape` can encode back."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str | int | None) else float(value)
