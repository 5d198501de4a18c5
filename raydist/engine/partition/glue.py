"""Holds the small computations that lowering puts around a replica's own ops."""

from collections.abc import Sequence

import tensorflow as tf

from raydist.engine.comm.communicator import on_host, sizes_to_host
from raydist.engine.partition import shares
from raydist.engine.partition.shares import Number, Padding, Sharded, Share
from raydist.engine.types import Tensor

HEADER = 16
"""This many numbers describe a tensor's shape to other replicas: its rank, and its sizes."""


def first_only(index: Number, tensor: Tensor) -> Tensor:
    """Turns a replicated tensor into a partial sum: itself where `index` is 0, else zeros."""
    return shares.zero_unless(shares.is_zero(index), tensor)


def as_term(share: Share, is_mean: bool, part: Tensor) -> Tensor:
    """Turns a reduction over a share's rows into a term of the reduction over all rows.

    A mean is weighted by the share's fraction of the rows, and a dummy row gives zeros.
    """
    if is_mean:
        with on_host():
            # With no rows at all, the mean is NaN in one process too.
            size, total = (
                tf.cast(x, tf.float64) for x in (share.size, shares.maximum(share.total, 1))
            )
            weight = tf.cast(size / total, part.dtype)
        part *= weight
    if share.padding is not Padding.DUMMY_ROW:
        return part
    with on_host():
        is_real = shares.is_zero(share.size - share.count)
    return shares.zero_unless(is_real, part)


def pack(sizes: Sequence[Number], shape: Sequence[int], dtype: tf.DType) -> Tensor:
    """Builds an integer tensor of this shape from a flat list of sizes."""
    entries = [tf.convert_to_tensor(size, dtype) for size in sizes]
    packed = tf.stack(entries) if shape else entries[0]
    return packed if len(shape) < 2 else tf.reshape(packed, shape)


def with_local_length(operand: Tensor, position: int, length: Number, share: Share) -> Tensor:
    """Returns a vector with the global `length` at `position` replaced by the local one."""
    return _with_entry(operand, position, shares.local_length(length, share))


def _with_entry(vector: Tensor, position: int, entry: Number) -> Tensor:
    """Replaces one entry of a vector. It restacks the rest, so TensorFlow still sees constants."""
    if (known := tf.get_static_value(vector)) is not None:
        entries = known.tolist()
    else:
        entries = list(vector.op.inputs) if vector.op.type == "Pack" else tf.unstack(vector)
    entries[position] = entry
    return tf.stack([tf.cast(each, vector.dtype) for each in entries])


def item_shape(shape: Tensor, axis: int, rank: int, length: Number, share: Share) -> Tensor:
    """Returns the shape of a container's items, with the local length along the sharded axis.

    A `length` of -1 leaves that axis unknown.
    """
    is_open = isinstance(length, int) and length < 0
    entry = length if is_open else shares.local_length(length, share)
    if shape.shape.rank == 1 and shape.shape[0] is not None:
        return _with_entry(shape, axis, entry)
    if is_open:
        return tf.constant(-1, shape.dtype)
    # A scalar stands for a shape of which nothing is known.
    return _with_entry(tf.broadcast_to(shape, [rank]), axis, entry)


def sum_of_rows(share: Share, sharded: Sharded, part: Tensor) -> Tensor:
    """Sums a shard's real rows into one row."""
    real = part if share.padding is Padding.NONE else shares.unpadded(share, sharded, part)
    return tf.reduce_sum(real, 0, keepdims=True)


def spread(total: Tensor, part: Tensor) -> Tensor:
    """Broadcasts a sum of rows back to the shape of `part`."""
    return tf.broadcast_to(total, tf.shape(part))


def whole_group_sum(_: Tensor, values: Tensor) -> Tensor:
    """Computes an unsharded "group_sum" node, which gives each row the sum of all rows."""
    return spread(tf.reduce_sum(values, 0, keepdims=True), values)


def real_rows(share: Share, sharded: Sharded, part: Tensor) -> Tensor:
    """Returns a shard of a sparse gradient's values or indices, with padding dropped or zeroed."""
    if share.padding is not Padding.DUMMY_ROW:
        return part if share.padding is Padding.NONE else shares.unpadded(share, sharded, part)
    rows = shares.shape_of(part)[0]
    with on_host():
        length = rows * shares.minimum(share.count, 1)
    return part[:length]


def first_rows_only(replica: Number, is_fixed: bool, whole: Tensor) -> Tensor:
    """Keeps a replicated sparse gradient's values or indices on the first replica only.

    The other replicas get no rows, or zeros if shapes are fixed.
    """
    if is_fixed:
        return first_only(replica, whole)
    rows = shares.shape_of(whole)[0]
    with on_host():
        length = rows * (1 - shares.minimum(replica, 1))
    return whole[:length]


def read(dtype: tf.DType, handle: Tensor) -> Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def assign(handle: Tensor, value: Tensor) -> list[Tensor]:
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return []


def header(tensor: Tensor) -> Tensor:
    """Returns a tensor's rank and shape, padded to `HEADER` numbers. A scalar gives zeros."""
    rank = tf.rank(tensor)
    shape = tf.shape(tensor)
    with on_host():
        described = tf.concat([[rank], shape, [0] * HEADER], 0)
        return tf.cast(described[:HEADER], tf.int64)


def _shape_in(header: Tensor) -> Tensor:
    sizes = sizes_to_host(header)
    with on_host():
        return sizes[1 : 1 + sizes[0]]


def flat_term(replica: Number, header: Tensor, own: Tensor) -> Tensor:
    """Returns a replica's term in a broadcast: the first's tensor flattened, or as many zeros."""
    flat = tf.reshape(own, [-1])
    shape = _shape_in(header)
    with on_host():
        length = tf.reduce_prod(shape, keepdims=True)
    if isinstance(replica, int):
        return tf.zeros(length, own.dtype) if replica else flat
    return tf.broadcast_to(flat, length)


def shaped(header: Tensor, flat: Tensor) -> Tensor:
    """Reshapes a flat tensor to the shape that a `header` describes."""
    return tf.reshape(flat, _shape_in(header))
