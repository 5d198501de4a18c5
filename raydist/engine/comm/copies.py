"""Reads and writes each local replica's copy of a variable, or its shard of a sharded one.

Nothing here is a collective.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from raydist.checkpoint.arrays import StateValue
from raydist.engine.comm.communicator import current
from raydist.engine.compat import keras_compat, tf_compat, variable_compat
from raydist.engine.types import Tensor, Variable


def backing(variable: Variable) -> tf.Variable:
    """Returns the TensorFlow variable behind a Keras variable, or a TensorFlow variable itself."""
    if variable_compat.storage_of(variable):
        return keras_compat.stored(variable)
    return variable.value if isinstance(variable, keras.Variable) else variable


def is_distributed(variable: Variable) -> bool:
    return isinstance(backing(variable), tf.distribute.DistributedValues)


def is_local(variable: Variable) -> bool:
    """Returns whether each replica has a value of its own."""
    return bool(backing(variable).synchronization == tf.VariableSynchronization.ON_READ)


def aggregation(variable: Variable) -> str:
    """Returns how replicas' values are combined: "none", "sum", "mean" or "only_first_replica"."""
    return str(backing(variable).aggregation.name.lower())


def local_copies(variable: Variable) -> Sequence[tf.Variable]:
    """Returns a variable's plain copy on each local replica, or the one copy that all share."""
    value = backing(variable)
    if not isinstance(value, tf.distribute.DistributedValues):
        return [value]
    strategy = value.distribute_strategy
    if current.on_tpu_core and isinstance(strategy, tf.distribute.TPUStrategy):
        return [value]
    return list(strategy.experimental_local_results(value))


def of(variable: Variable, index: int | None = None) -> tf.Variable:
    """Returns one local replica's copy of a variable, by default the current replica's."""
    found = local_copies(variable)
    return found[0] if len(found) == 1 else found[current.index if index is None else index]


def read(variables: Iterable[Variable], index: int | None = None) -> list[Tensor]:
    """Returns the variables' values on one local replica, by default the current one."""
    return [of(variable, index).read_value() for variable in variables]


def assign_total(variable: Variable, value: Tensor | StateValue | float, rank: int) -> None:
    """Assigns this worker's copies so that the variable reads as `value`.

    For a replica-local sum, the job's first replica gets the whole value, and the others zeros.
    """
    if storage := variable_compat.storage_of(variable):
        storage.assign(value)
        return
    value = np.asarray(value, backing(variable).dtype.as_numpy_dtype)
    is_split = is_local(variable) and aggregation(variable) == "sum"
    for index, copy in enumerate(local_copies(variable)):
        copy.assign(tf.zeros_like(copy) if is_split and (rank or index) else value)


@contextlib.contextmanager
def restoring(variables: Sequence[Variable]) -> Iterator[None]:
    """Undoes all writes to the variables when the block ends."""
    written = [copy for variable in variables for copy in local_copies(variable)]
    before = read(written)
    try:
        yield
    finally:
        for copy, value in zip(written, before, strict=True):
            copy.assign(value)


def restore_unless(keep: Tensor, variables: Iterable[Variable], before: Iterable[Tensor]) -> None:
    """Sets the current replica's copies back to the values `before`, unless `keep` is true."""
    for variable, old in zip(variables, before, strict=True):
        copy = of(variable)
        if copy.shape.is_fully_defined():
            copy.assign(tf.where(keep, copy, old))
        else:
            kept = tf.cond(tf.convert_to_tensor(keep), copy.read_value, partial(tf.identity, old))
            copy.assign(kept)


@contextlib.contextmanager
def as_plain_variables(variables: Sequence[Variable], index: int | None = None) -> Iterator[None]:
    """Shows Keras one replica's copies as plain variables, with no strategy in sight.

    What Keras does in here is what it does in one process. No collective may run in here.
    """
    with keras_compat.backed_by(variables, lambda value: of(value, index)), tf_compat.no_strategy():
        yield
