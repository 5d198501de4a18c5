"""Lets one worker alone call a model eagerly, and leaves no trace of it."""

import contextlib
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from raydist.engine.comm import copies, writes
from raydist.engine.compat import keras_compat
from raydist.engine.inputs import generators
from raydist.engine.model.built import BuiltModel
from raydist.engine.types import Variable

_MOST_FILLED = 1 << 20


@contextlib.contextmanager
def sandbox(built: BuiltModel) -> Iterator[None]:
    """Around all calls. Weights that are all zero would hide what follows them, so they get values."""
    found, rng = built.variables, np.random.default_rng(0)
    # No update is applied, and the slots are as large as the model. No table's rows are read.
    slots = {id(slot) for slot in found.groups["optimizer"].values() if slot.shape.rank}
    slots |= {id(table.variable) for table in built.tables}
    totals = found.state_dict(found.local)
    with (
        copies.restoring([v for v in built.all_variables if id(v) not in slots]),
        writes.recording(found.by_key, totals, 0),
        copies.alone(built.all_variables, 0),
        keras_compat.using_global_seed_generator(built.seeds.generator),
    ):
        for weight in (copies.of(each) for each in built.trainable if id(each) not in slots):
            is_small = weight.dtype.is_floating and weight.shape.num_elements() <= _MOST_FILLED
            if is_small and not weight.numpy().any():
                weight.assign(rng.normal(0, 0.1, weight.shape).astype(weight.dtype.as_numpy_dtype))
        yield


@contextlib.contextmanager
def undone(built: BuiltModel, variables: list[Variable]) -> Iterator[None]:
    """Around one call, so that the next starts from the same state."""
    reached = built.resolved.reached
    attributes = reached.attributes()
    try:
        with copies.restoring(variables), generators.seeded(0):
            yield
    finally:
        reached.set_attributes(attributes)


def twice(tensor: tf.Tensor) -> tf.Tensor:
    is_sparse = isinstance(tensor, tf.SparseTensor)
    return tf.sparse.concat(0, [tensor, tensor]) if is_sparse else tf.concat([tensor, tensor], 0)
