"""Sums and gathers tensors of any type and shape over all replicas, in few collectives.

Where all replicas but one give zeros, a sum is also a gather or a broadcast. So `all_sum` takes
text and booleans too, whose zeros are "" and False.
"""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from raydist.engine.comm import gradients
from raydist.engine.comm.communicator import Communicator, on_host, sizes_to_host
from raydist.engine.types import Tensor


def all_sum(comm: Communicator, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns each tensor's sum over all replicas.

    A tensor must have one shape on all replicas, which may change from step to step.
    """
    texts = {at: _sum_text(comm, x) for at, x in enumerate(tensors) if x.dtype == tf.string}
    sent = {at: _sendable(x) for at, x in enumerate(tensors) if at not in texts}
    # A GPU can't split int64 as buckets are split.
    fixed = {at: x for at, x in sent.items() if x.shape.is_fully_defined() and x.dtype != tf.int64}
    totals = dict(zip(fixed, gradients.all_reduce(comm, list(fixed.values())), strict=True))
    for dtype in dict.fromkeys(x.dtype for at, x in sent.items() if at not in fixed):
        members = {at: x for at, x in sent.items() if at not in fixed and x.dtype == dtype}
        totals.update(zip(members, _sum_any(comm, list(members.values())), strict=True))
    return [
        texts[at] if at in texts else _cast_back(x.dtype, totals[at])
        for at, x in enumerate(tensors)
    ]


def _sendable(tensor: Tensor) -> Tensor:
    """Casts a tensor to float32, float64 or int64, which every communicator adds without loss."""
    dtype = tensor.dtype
    if dtype.is_complex:
        return tf.stack([tf.math.real(tensor), tf.math.imag(tensor)])
    if dtype.size <= 2 or dtype.is_floating:
        return tensor if dtype == tf.float64 else tf.cast(tensor, tf.float32)
    return tf.cast(tensor, tf.int64)


def _cast_back(dtype: tf.DType, total: Tensor) -> Tensor:
    """Casts a sum back to the type that its tensor had before `_sendable`."""
    if dtype == tf.int32:
        return sizes_to_host(total)
    return tf.complex(*tf.unstack(total, 2)) if dtype.is_complex else tf.cast(total, dtype)


def _sum_any(comm: Communicator, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Sums tensors of one type, whose shapes may change between steps, in one collective."""
    packed = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
    sizes = list(map(tf.size, tensors))
    with on_host():
        ends = tf.unstack(tf.cumsum([0, *sizes]), len(sizes) + 1)
    total = tf.ensure_shape(comm.all_reduce_any(packed), [None])
    parts = [total[start:stop] for start, stop in itertools.pairwise(ends)]
    return [tf.reshape(part, tf.shape(x)) for part, x in zip(parts, tensors, strict=True)]


def _sum_text(comm: Communicator, text: Tensor) -> Tensor:
    """Sums strings that only one replica each has: first their lengths, and then their bytes."""
    with on_host():
        flat = tf.reshape(text, [-1])
        own = tf.strings.length(flat)
    lengths = sizes_to_host(all_sum(comm, [tf.cast(own, tf.float64)])[0])
    with on_host():
        starts = tf.cumsum(lengths, exclusive=True)
        places = tf.ragged.range(starts, starts + own).flat_values
        codes = tf.io.decode_raw(tf.strings.reduce_join(flat), tf.uint8)
        term = tf.scatter_nd(places[:, None], tf.cast(codes, tf.float32), [tf.reduce_sum(lengths)])
    codes = sizes_to_host(all_sum(comm, [term])[0])
    with on_host():
        characters = tf.strings.reduce_join(
            tf.gather([bytes([code]) for code in range(256)], codes)
        )
        return tf.reshape(tf.strings.substr(characters, starts, lengths), tf.shape(text))
