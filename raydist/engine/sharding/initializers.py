"""Makes some rows of the table that an initializer would make, without making the others."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.compat import tf_compat
from raydist.engine.types import Function, Tensor

# Each of these initializers makes one draw of the table's shape, and then shifts and scales it.
_DRAWN = (
    *("RandomUniform", "RandomNormal", "TruncatedNormal", "VarianceScaling"),
    *(family + kind for family in ("Glorot", "He", "Lecun") for kind in ("Uniform", "Normal")),
)
# TensorFlow's truncated normal sets this many counts aside for each value.
_RESERVED = 64


def is_constant(initializer: object) -> bool:
    """Returns whether an initializer fills a variable with one number."""
    kind = type(initializer)
    known = keras.initializers
    is_number = kind is known.Constant and np.isscalar(vars(initializer)["value"])
    return is_number or kind in (known.Zeros, known.Ones)


def can_skip(initializer: object) -> bool:
    """Returns whether some rows can be made without making the rows before them."""
    kinds = [getattr(keras.initializers, name) for name in _DRAWN]
    return is_constant(initializer) or type(initializer) in kinds


def rows(initializer: Function, shape: tuple[int, ...], dtype: str, own: range) -> Tensor:
    """Returns the rows `own` of the initial table, bit for bit.

    Unless the initializer `can_skip`, the whole table is made for a moment.
    """
    width = shape[1]
    if is_constant(initializer):
        return initializer((len(own), width), dtype=dtype)
    if not can_skip(initializer):
        return np.array(np.asarray(initializer(shape, dtype=dtype))[own.start : own.stop])

    def draw(original: Function, shape: Tensor, **options: Any) -> Tensor:
        # One count of the Philox generator gives 16 bytes.
        each = 16 // max(tf.as_dtype(options["dtype"]).size, 4)
        counts, extra = divmod(own.start * width, each)
        if "truncated" in original.__name__:
            counts *= each * _RESERVED
        counter = options["counter"].numpy() + np.array([counts, 0], np.uint64)
        drawn = original([extra + len(own) * width], **{**options, "counter": counter})
        return tf.reshape(drawn[extra:], [len(own), width])

    with tf_compat.patched_counted_draws(draw):
        return initializer(shape, dtype=dtype)
