"""Brings any model that `fit`, `evaluate` or `predict` is given into the form that they take."""

from collections.abc import Callable
from typing import Any, ParamSpec

from raydist.fitting import keras2, overrides, strategies

P = ParamSpec("P")


def keras_call(call: Callable[P, Any]) -> Callable[P, Any]:
    """Decorates one of those three, whose own code then sees only a plain Keras 3 model."""
    return overrides.through_own_method(keras2.bridged(strategies.as_one_process(call)))
