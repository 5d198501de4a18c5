"""Tries an all-reduce, for `raydist doctor`."""

import timeit

import tensorflow as tf

from raydist.engine.comm.communicator import current
from raydist.engine.comm.replicas import Replicas, TpuReplicas
from raydist.engine.types import Tensor

# The timed all-reduce has at most so many nonzero terms, so that bfloat16 holds their sum exactly.
_MOST_TERMS = 24


def all_reduce(replicas: Replicas, dtype: str, size: int) -> tuple[float, bool]:
    """Times an all-reduce of `size` bytes, for `raydist doctor`.

    Returns the fewest seconds of three tries, and whether every value of the sum is right.
    """
    wanted = sum(1 + each % 3 for each in range(min(replicas.count, _MOST_TERMS)))

    def error(*_: object) -> Tensor:
        term = tf.where(current.id < _MOST_TERMS, 1 + current.id % 3, 0)
        # Values differ by replica and by place, so that one which is mislaid shows.
        count = size // tf.as_dtype(dtype).size
        by_place = tf.tile(tf.range(1.0, 6.0), [count // 5 + 1])[:count]
        summed = replicas.comm.all_reduce(tf.cast(by_place * tf.cast(term, tf.float32), dtype))
        return tf.reduce_max(tf.abs(tf.cast(summed, tf.float32) - by_place * wanted))

    @tf.function(autograph=False)  # type: ignore[untyped-decorator]
    def errors() -> Tensor:
        if isinstance(replicas, TpuReplicas):
            return tf.stack(replicas.launch(error, [[tf.constant(0)]] * replicas.local))
        return tf.stack(replicas.run(error))

    is_right = not errors().numpy().any()
    return min(timeit.repeat(lambda: errors().numpy(), repeat=3, number=1)), is_right
