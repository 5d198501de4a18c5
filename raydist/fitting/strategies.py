"""Takes a model that was built under `MirroredStrategy` as the one-process model that it is."""

from collections.abc import Callable
from typing import Any, ParamSpec

P = ParamSpec("P")


def as_one_process(call: Callable[P, Any]) -> Callable[P, Any]:
    return call
