"""Lets a step's Python function, which runs on the chief alone, use distributed variables."""

import functools
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.compat import trace_compat
from raydist.engine.model import reachable
from raydist.engine.model.metrics import is_summed
from raydist.engine.types import Array, Function, Nest, Tensor, Variable


def shared(variables: Collection[Variable] | None) -> AbstractContextManager[None]:
    """Wraps each `tf.py_function` or `tf.numpy_function` that is traced in the block.

    The function then reads the whole value of any of these variables, and its writes to them are
    broadcast to all replicas. With `None`, that goes for any variable.
    """
    wanted = {id(copies.backing(each)) for each in variables or ()}

    def make_op(make: Function, function: Function) -> Nest:
        reached = reachable.find({"function": function}).all_variables()
        used = [each for each in reached if variables is None or id(copies.backing(each)) in wanted]
        if not used:
            return make(function)
        sums = [each for each in used if copies.is_local(each) and is_summed(each)]
        # A maximum isn't linear, so the partitioner all-reduces the terms first. Assigning the
        # total then leaves all of it with the chief.
        for each in map(copies.backing, sums):
            value = each.read_value()
            each.assign(tf.maximum(value, value))
        detector = _WriteDetector([each for each in used if not any(each is x for x in sums)])
        watched = functools.partial(_call, detector, function)
        returned = make(functools.update_wrapper(watched, function, updated=()))
        if detector.variables:
            has_written = tf.numpy_function(detector.has_written, [], tf.bool)
            tf.cond(tf.reshape(has_written, ()), detector.assign_everywhere, lambda: None)
        return returned

    return trace_compat.making_python_ops(make_op)


class _WriteDetector:
    """Detects whether a Python function has changed the chief's copies of some variables."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.variables = variables
        self.before = list[Tensor]()

    def has_written(self) -> np.bool_:
        pairs = zip(self.before, copies.read(self.variables, 0), strict=True)
        self.before = []
        return np.bool_(not all(np.array_equal(*pair) for pair in pairs))

    def values(self) -> list[Array]:
        return [each.numpy() for each in copies.read(self.variables, 0)]

    def assign_everywhere(self) -> None:
        """Adds the ops that give every replica the chief's values."""
        stored = list(map(copies.backing, self.variables))
        values = tf.numpy_function(self.values, [], [each.dtype for each in stored])
        for variable, value in zip(stored, values, strict=True):
            variable.assign(tf.ensure_shape(value, variable.shape))


def _call(detector: _WriteDetector, function: Function, /, *args: Any) -> Nest:
    detector.before = copies.read(detector.variables, 0)
    # A distributed variable would wait for the other workers.
    with trace_compat.as_plain_variables():
        return function(*args)
