"""Lets a step's Python function, which runs on the chief alone, use variables that every replica has."""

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


def shared(variables: Collection[Variable]) -> AbstractContextManager[None]:
    """In a trace in here, a function reads these variables whole, and all replicas get its writes."""
    wanted = {id(copies.backing(each)) for each in variables}

    def make_op(make: Function, function: Function) -> Nest:
        reached = reachable.find({"function": function}).all_variables()
        if not (held := [each for each in reached if id(copies.backing(each)) in wanted]):
            return make(function)
        sums = [each for each in held if copies.is_local(each) and is_summed(each)]
        # A maximum takes the whole sum, and assigning that leaves it all with the chief.
        for each in map(copies.backing, sums):
            each.assign(tf.maximum(value := each.read_value(), value))
        watch = _Watch([each for each in held if not any(each is x for x in sums)])
        watched = functools.partial(_call, watch, function)
        returned = make(functools.update_wrapper(watched, function, updated=()))
        if watch.variables:
            has_written = tf.numpy_function(watch.has_written, [], tf.bool)
            tf.cond(tf.reshape(has_written, ()), watch.assign_everywhere, lambda: None)
        return returned

    return trace_compat.making_python_ops(make_op)


class _Watch:
    """Tells whether a function's last call has changed any of the chief's copies of some variables."""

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
        stored = list(map(copies.backing, self.variables))
        values = tf.numpy_function(self.values, [], [each.dtype for each in stored])
        for variable, value in zip(stored, values, strict=True):
            variable.assign(tf.ensure_shape(value, variable.shape))


def _call(watch: _Watch, function: Function, /, *args: Any) -> Nest:
    watch.before = copies.read(watch.variables, 0)
    # A distributed variable would wait for the other workers.
    with trace_compat.as_plain_variables():
        return function(*args)
