"""Sums gradients over parts and over replicas, the dense ones in a few fused buffers."""

import math
import time
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from raydist.engine.comm.replicas import Replicas

# A collective costs a fixed latency, so fewer is better; the cap bounds the packed copy.
BUCKET_BYTES = 32 << 20
# A small ring's latency is far lower, so there a large gradient goes alone, and needs no packing.
RING_BYTES_FOR_WORKER = 2 << 20
# Counts are sent as two digits of this base, which float32 holds exactly.
_DIGIT = 1 << 16


def plan_buckets(tensors: Sequence[tuple[Any, int]], limit: float) -> list[list[int]]:
    """Groups the positions of `(dtype, bytes)` pairs into buckets of one type each."""
    buckets: list[list[int]] = []
    filling: dict[Any, tuple[list[int], int]] = {}
    for position, (dtype, size) in enumerate(tensors):
        bucket, used = filling.get(dtype, ([], 0))
        if not bucket or used + size > limit:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(position)
        filling[dtype] = bucket, used + size
    return buckets


def sum_over_replicas(
    replicas: Replicas, values: Sequence[Any], sent_as: str | None = None
) -> list[Any]:
    """Inside `Replicas.each`. Dense values need static shapes, and `None` stays `None`.

    Sparse values are joined, not merged: Keras's Adam squares repeated ids one by one, so merging
    them would change the answer. Dense float32 values travel as `sent_as`.
    """
    result = list(values)
    if replicas.count == 1:
        return result
    sparse = [i for i, value in enumerate(values) if isinstance(value, tf.IndexedSlices)]
    if sparse and replicas.is_static:
        result = sum_over_replicas(replicas, _without(values, sparse), sent_as)
        for i in sparse:
            joined = (_stacked(replicas, each) for each in (values[i].values, values[i].indices))
            result[i] = tf.IndexedSlices(*joined, values[i].dense_shape)
        return result
    if sparse:
        # The row counts travel with the dense values, which saves a round trip.
        slices = [values[i] for i in sparse]
        counts = tf.cast(_row_counts(replicas, slices), tf.float64 if sent_as else tf.float32)
        *result, counts = sum_over_replicas(replicas, [*_without(values, sparse), counts], sent_as)
        counts = tf.cast(counts[0], tf.int32) * _DIGIT + tf.cast(counts[1], tf.int32)
        for i, joined in zip(sparse, _joined(replicas, slices, counts), strict=True):
            result[i] = joined
        return result
    dense = [i for i, value in enumerate(values) if isinstance(value, tf.Tensor)]
    sizes = [
        (values[i].dtype, values[i].shape.num_elements() * values[i].dtype.size) for i in dense
    ]
    limit = min(RING_BYTES_FOR_WORKER * replicas.count if replicas.ring else math.inf, BUCKET_BYTES)
    # The last layers' gradients are ready first, and can travel while the others are computed.
    for bucket in reversed(plan_buckets(sizes, limit)):
        members = [dense[i] for i in bucket]
        packed = tf.concat([tf.reshape(values[i], [-1]) for i in members], axis=0)
        narrow = sent_as if sent_as and packed.dtype == tf.float32 else packed.dtype
        summed = tf.cast(replicas.sum(tf.cast(packed, narrow)), packed.dtype)
        pieces = tf.split(summed, [values[i].shape.num_elements() for i in members])
        for i, piece in zip(members, pieces, strict=True):
            result[i] = tf.reshape(piece, values[i].shape)
    return result


def _without(values: Sequence[Any], positions: Sequence[int]) -> list[Any]:
    return [None if i in positions else value for i, value in enumerate(values)]


def _stacked(replicas: Replicas, own: Any) -> Any:
    """All replicas' rows, of which each has equally many."""
    is_own = tf.reshape(tf.range(replicas.count) == replicas.id, [-1] + [1] * own.shape.rank)
    rows = replicas.sum(tf.where(is_own, own[None], tf.zeros_like(own[None])))
    return tf.reshape(rows, [-1, *own.shape[1:]])


def with_static_shape(gradient: Any, variable: Any) -> Any:
    if gradient is None:
        return None
    if isinstance(gradient, tf.IndexedSlices):
        # Leaves the row count open, so that a loop may add slices.
        values = tf.compat.v1.placeholder_with_default(gradient.values, [None, *variable.shape[1:]])
        indices = tf.compat.v1.placeholder_with_default(gradient.indices, [None])
        return tf.IndexedSlices(values, indices, tf.constant(variable.shape.as_list(), tf.int32))
    return tf.ensure_shape(gradient, variable.shape)


def add(left: Any, right: Any) -> Any:
    if left is None:
        return None
    if isinstance(left, tf.IndexedSlices):
        values = tf.concat([left.values, right.values], axis=0)
        indices = tf.concat([left.indices, right.indices], axis=0)
        return tf.IndexedSlices(values, indices, left.dense_shape)
    return left + right


def _row_counts(replicas: Replicas, slices: Sequence[Any]) -> Any:
    """By digit, replica and variable, with zeros for the other replicas."""
    own = tf.stack([tf.size(each.indices) for each in slices])
    counts = (
        tf.one_hot(replicas.first + replicas.index, replicas.count, dtype=tf.int32)[:, None] * own
    )
    return tf.stack([counts // _DIGIT, counts % _DIGIT])


def _joined(replicas: Replicas, slices: Sequence[Any], counts: Any) -> list[Any]:
    """All replicas' slices in replica order. Their bits make one buffer, so one gather does."""
    tables = []
    for each in slices:
        wide = each.values if each.dtype.size >= 4 else tf.cast(each.values, tf.float32)
        width = each.values.shape[1:].num_elements() * wide.dtype.size // 4
        ids = tf.bitcast(tf.cast(each.indices, tf.int32), tf.float32)
        tables.append(
            tf.concat([ids[:, None], tf.reshape(tf.bitcast(wide, tf.float32), [-1, width])], 1)
        )
    sizes = counts * [table.shape[1] for table in tables]
    ends = tf.cumsum(sizes, axis=1)
    words = tf.concat([tf.reshape(table, [-1]) for table in tables], 0)
    gathered = replicas.gather(words, tf.reduce_max(ends))
    result = []
    for at, (each, table) in enumerate(zip(slices, tables, strict=True)):
        pieces = [
            gathered[r, ends[r, at] - sizes[r, at] : ends[r, at]] for r in range(replicas.count)
        ]
        rows = tf.reshape(tf.concat(pieces, 0), [-1, table.shape[1]])
        values = rows[:, 1:]
        if each.dtype.size >= 4:
            values = tf.bitcast(
                tf.reshape(values, [-1, 2] if each.dtype.size == 8 else [-1]), each.dtype
            )
        values = tf.reshape(tf.cast(values, each.dtype), [-1, *each.values.shape[1:]])
        ids = tf.cast(tf.bitcast(rows[:, 0], tf.int32), each.indices.dtype)
        result.append(tf.IndexedSlices(values, ids, each.dense_shape))
    return result


def time_sum(replicas: Replicas, size: int, times: int) -> float:
    """The least seconds that a sum of so many bytes took."""

    def total(_: int) -> Any:
        return sum_over_replicas(replicas, [tf.ones(size // 4)])[0][0]

    compiled, seconds = tf.function(lambda: replicas.each(total), autograph=False), []
    for _ in range(times):
        started = time.perf_counter()
        compiled()[0].numpy()
        seconds.append(time.perf_counter() - started)
    return min(seconds)
