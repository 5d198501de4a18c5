"""Replaces the calls of two Keras layers in a step: `Embedding` and `BatchNormalization`."""

import keras
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.sharding import tables
from raydist.engine.types import Function, Layer, Tensor


def gather_rows(original: Function, layer: Layer, inputs: Tensor) -> Tensor:
    """Replaces `Embedding.call` in a step, so that a lookup costs only as much as its rows.

    Keras reads the whole table before it gathers. Once a variable has had a sparse update,
    TensorFlow makes each such read a copy.
    """
    table = layer.embeddings if isinstance(inputs, tf.Tensor) else None
    if not (isinstance(table, keras.Variable) and isinstance(table.value, tf.Variable)):
        return original(layer, inputs)
    # On a GPU, the gradient would copy int32 ids back to the host.
    ids = tf.cast(inputs, tf.int64)
    rows = tf.gather(copies.of(table), tf.where(ids < 0, ids + table.shape[0], ids))
    return tf.cast(rows, layer.compute_dtype)


def look_up_sharded(original: Function, layer: Layer, inputs: Tensor) -> Tensor:
    """Replaces `Embedding.call` on a worker, to fetch the rows of a table that is sharded."""
    if not (table := tables.of(layer)) or table.is_lent:
        return original(layer, inputs)
    return tf.cast(tables.look_up(layer, inputs, table.fetch), layer.compute_dtype)
