"""Makes an embedding lookup cost what its rows do.

Keras reads the whole table before it gathers. Once a variable has had a sparse update, TensorFlow
makes each such read a copy.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.comm.replicas import here
from raydist.engine.step import loss


@functools.cache
def install() -> None:
    original = keras.layers.Embedding.call

    @functools.wraps(original)
    def call(self: Any, inputs: Any) -> Any:
        if loss.current_part() is None or not isinstance(inputs, tf.Tensor):
            return original(self, inputs)
        table = self.embeddings
        if not (isinstance(table, keras.Variable) and isinstance(table.value, tf.Variable)):
            return original(self, inputs)
        ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
        own = here.replicas.copy(table, here.index) if hasattr(here, "replicas") else table.value
        rows = tf.gather(own, tf.where(ids < 0, ids + table.shape[0], ids))
        return tf.cast(rows, self.compute_dtype)

    keras.layers.Embedding.call = call
