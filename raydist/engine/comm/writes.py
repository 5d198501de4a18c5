"""Makes writes to TensorFlow's distributed variables keep their meaning across workers."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from raydist.engine.comm import copies, gradients
from raydist.engine.comm.communicator import current, on_host
from raydist.engine.compat import tf_compat
from raydist.engine.types import Array, Function, Tensor, Variable
from raydist.messages import Write


def write_in_replica(
    original: Function, variable: Variable, update: Function, value: Tensor, **options: Any
) -> Variable:
    """Aggregates the replicas' values for a write to a mirrored variable, and applies the result.

    It replaces TensorFlow's `original`. Here ONLY_FIRST_REPLICA means the first replica of the
    whole job, and a replica with no rows contributes nothing.
    """
    comm = current.comm
    how = copies.aggregation(variable)
    is_refused = how == "mean" and not variable.dtype.is_floating
    if comm is None or comm.size == 1 or how == "none" or is_refused:
        return original(variable, update, value, **options)
    counts = current.id == 0 if how == "only_first_replica" else current.active

    def divided(total: Tensor) -> Tensor:
        if how != "mean":
            return total
        count = comm.size if counts is True else comm.all_reduce(tf.cast(counts, total.dtype))
        return total / count

    if isinstance(value, tf.IndexedSlices):
        with on_host():
            is_counted = tf.cast(counts, tf.int32)
        rows = tf.size(value.indices) * is_counted
        values = tf.convert_to_tensor(value.values, variable.dtype)[:rows]
        values = tf.ensure_shape(values, [None, *variable.shape[1:]])
        term = tf.IndexedSlices(values, tf.convert_to_tensor(value.indices)[:rows])
        (total,) = gradients.all_reduce(comm, [term])
        total = tf.IndexedSlices(divided(total.values), total.indices)
    else:
        wide = variable.dtype if variable.dtype.is_floating else tf.int64
        term = tf.cast(tf.convert_to_tensor(value, variable.dtype), wide)
        total = comm.all_reduce(gradients.zero_unless(counts, term))
        total = tf.cast(divided(total), variable.dtype)
    return update(copies.of(variable), total, **options)


@contextlib.contextmanager
def recording(
    variables: Mapping[str, Variable], totals: Mapping[str, Array], rank: int
) -> Iterator[list[Write]]:
    """Lets one worker alone read and write variables, and lists the writes for the others.

    Reading a replica-local variable would be a collective, so it gives its entry in `totals`.
    """
    keys = {id(copies.backing(variable)): key for key, variable in variables.items()}
    totals = dict(totals)
    touched = set()
    writes: list[Write] = []

    def read_local(original: Function, variable: Variable) -> Tensor:
        key = keys.get(id(variable))
        return original(variable) if key is None else tf.constant(totals[key])

    def write_local(
        original: Function, variable: Variable, value: Array, *args: Any, **kwargs: Any
    ) -> Variable:
        if id(variable) not in keys:
            return original(variable, value, *args, **kwargs)
        key = keys[id(variable)]
        method = original.__name__
        value = np.asarray(value, variable.dtype.as_numpy_dtype)
        if method == "assign":
            copies.set_total(variable, value, rank)
            totals[key] = value
        else:
            original(variable, value, read_value=False)
            totals[key] = totals[key] + (value if method == "assign_add" else -value)
        writes.append(Write(key, method, value))
        return variable

    def write_mirrored(original: Function, variable: Variable, *args: Any, **kwargs: Any) -> object:
        touched.add(keys.get(id(variable)))
        return original(variable, *args, **kwargs)

    with tf_compat.patched_variable_access(read_local, write_local, write_mirrored):
        yield writes
    for key in filter(touched.__contains__, variables):
        writes.append(Write(key, "assign", tf_compat.to_host(copies.of(variables[key], 0))))


def repeat(variable: Variable, write: Write, rank: int) -> None:
    """Applies a write that another worker has recorded to this worker's copies."""
    if write.method == "assign":
        copies.set_total(variable, write.value, rank)
    else:
        for copy in copies.all_of(variable):
            getattr(copy, write.method)(write.value)
