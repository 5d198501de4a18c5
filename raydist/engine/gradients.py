"""Sums gradients over parts and over replicas, the dense ones in a few fused buffers."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from raydist.engine.replicas import Replicas

# A collective costs a fixed latency, so fewer is better; the cap bounds the packed copy.
BUCKET_BYTES = 32 << 20


def plan_buckets(tensors: Sequence[tuple[Any, int]], limit: int) -> list[list[int]]:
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


def sum_over_replicas(replicas: Replicas, values: Sequence[Any]) -> list[Any]:
    """Inside `Replicas.each`. Dense values need static shapes, and `None` stays `None`.

    Sparse values are joined, not merged: Keras's Adam squares repeated ids one by one, so merging
    them would change the answer.
    """
    result = list(values)
    if replicas.count == 1:
        return result
    dense = [i for i, value in enumerate(values) if isinstance(value, tf.Tensor)]
    sizes = [
        (values[i].dtype, values[i].shape.num_elements() * values[i].dtype.size) for i in dense
    ]
    for bucket in plan_buckets(sizes, BUCKET_BYTES):
        members = [dense[i] for i in bucket]
        packed = tf.concat([tf.reshape(values[i], [-1]) for i in members], axis=0)
        pieces = tf.split(replicas.sum(packed), [values[i].shape.num_elements() for i in members])
        for i, piece in zip(members, pieces, strict=True):
            result[i] = tf.reshape(piece, values[i].shape)
    for i, value in enumerate(values):
        if isinstance(value, tf.IndexedSlices):
            result[i] = _shaped_like(replicas.sum(value), value)
    return result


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


def _shaped_like(joined: Any, local: Any) -> Any:
    values = tf.ensure_shape(joined.values, [None, *local.values.shape[1:]])
    return tf.IndexedSlices(values, tf.ensure_shape(joined.indices, [None]), local.dense_shape)
