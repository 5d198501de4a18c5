"""Makes an embedding lookup cost what its rows do.

Keras reads the whole table before it gathers. Once a variable has had a sparse update, TensorFlow
makes each such read a copy.
"""

import keras
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.comm.communicator import current
from raydist.engine.model import loss
from raydist.engine.sharding import tables
from raydist.engine.types import Function, Layer, Tensor


def look_up(original: Function, layer: Layer, inputs: Tensor) -> Tensor:
    if (sharded := tables.of(layer)) and not sharded.is_lent:
        return tf.cast(tables.look_up(sharded, inputs), layer.compute_dtype)
    in_step = loss.current_microbatch() and isinstance(inputs, tf.Tensor)
    table = layer.embeddings if in_step else None
    if not (isinstance(table, keras.Variable) and isinstance(table.value, tf.Variable)):
        return original(layer, inputs)
    # On a GPU, the gradient would copy int32 ids back to the host.
    ids = tf.cast(inputs, tf.int64)
    copy = copies.of(table) if current.comm else table.value
    rows = tf.gather(copy, tf.where(ids < 0, ids + table.shape[0], ids))
    return tf.cast(rows, layer.compute_dtype)
