"""What an `Input` does to its rows before the model gets them, in a form that a checkpoint holds."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from raydist.data.csv import Csv
from raydist.data.options import InputOptions
from raydist.data.schema import Column


class Preparation(TypedDict, total=False):
    """What an export needs to know to take rows as training did. It is empty if nothing is known.

    Attributes:
        defaults: By feature, the value that stands in for a missing one.
        missing: The words that a `Csv` was told to take for a missing value.
        has_transform: Whether the features came out of a transform. The defaults went into that,
            so they are not listed.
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
    """Bytes become text that `encode(errors="surrogateescape")` turns back."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str | int | None) else float(value)
