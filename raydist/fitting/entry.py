"""Brings any model that `fit`, `evaluate` or `predict` is given into the form that they take."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec

from raydist.fitting import keras2, overrides, strategies

P = ParamSpec("P")

# The thread of each call that is under way.
_calling: list[threading.Thread] = []


def keras_call(call: Callable[P, Any]) -> Callable[P, Any]:
    """Decorates one of those three, whose own code then sees only a plain Keras 3 model."""
    plain = keras2.bridged(strategies.as_one_process(call))
    return overrides.through_own_method(under_way()(plain))


@contextlib.contextmanager
def under_way() -> Iterator[None]:
    """Counts the block as a call that is under way."""
    _calling.append(threading.current_thread())
    try:
        yield
    finally:
        _calling.remove(threading.current_thread())


def is_any_under_way() -> bool:
    return bool(_calling)
