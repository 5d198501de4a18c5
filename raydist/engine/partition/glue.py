"""The small computations that go around a replica's own ops."""

from collections.abc import Sequence

import tensorflow as tf

from raydist.engine.comm.communicator import on_host, sizes_to_host
from raydist.engine.partition import shares
from raydist.engine.partition.shares import Number, Padding, Sharded, Share
from raydist.engine.types import Tensor

HEADER = 16
"""The numbers that describe a tensor's shape to other replicas: its rank, and its sizes."""


def first_only(index: Number, tensor: Tensor) -> Tensor:
    """Returns a whole tensor as a term of a sum."""
    return shares.zero_unless(shares.is_zero(index), tensor)


def as_term(share: Share, is_mean: bool, part: Tensor) -> Tensor:
    """Returns what an op has reduced from a share's rows, as a term of the sum over all rows."""
    if is_mean:
        with on_host():
            # With no rows at all, the mean is NaN in one process too.
            size, total = (
                tf.cast(x, tf.float64) for x in (share.size, shares.most(share.total, 1))
            )
            weight = tf.cast(size / total, part.dtype)
        part *= weight
    if share.padding is not Padding.STAND_IN:
        return part
    with on_host():
        is_real = shares.is_zero(share.size - share.count)
    return shares.zero_unless(is_real, part)


def pack(sizes: Sequence[Number], shape: Sequence[int], dtype: tf.DType) -> Tensor:
    entries = [tf.convert_to_tensor(size, dtype) for size in sizes]
    packed = tf.stack(entries) if shape else entries[0]
    return packed if len(shape) < 2 else tf.reshape(packed, shape)


def with_local_length(operand: Tensor, position: int, length: Number, share: Share) -> Tensor:
    return _with_entry(operand, position, shares.local_length(length, share))


def _with_entry(vector: Tensor, position: int, entry: Number) -> Tensor:
    """A vector that was packed is packed anew, so that TensorFlow still sees its constants."""
    if (known := tf.get_static_value(vector)) is not None:
        entries = known.tolist()
    else:
        entries = list(vector.op.inputs) if vector.op.type == "Pack" else tf.unstack(vector)
    entries[position] = entry
    return tf.stack([tf.cast(each, vector.dtype) for each in entries])


def item_shape(shape: Tensor, axis: int, rank: int, length: Number, share: Share) -> Tensor:
    """Returns the shape of a container's items with a replica's length, or with -1 an open one."""
    is_open = isinstance(length, int) and length < 0
    entry = length if is_open else shares.local_length(length, share)
    if shape.shape.rank == 1 and shape.shape[0] is not None:
        return _with_entry(shape, axis, entry)
    if is_open:
        return tf.constant(-1, shape.dtype)
    # A scalar stands for a shape of which nothing is known.
    return _with_entry(tf.broadcast_to(shape, [rank]), axis, entry)


def sum_of_rows(share: Share, sharded: Sharded, part: Tensor) -> Tensor:
    real = part if share.padding is Padding.NONE else shares.unpadded(share, sharded, part)
    return tf.reduce_sum(real, 0, keepdims=True)


def spread(total: Tensor, part: Tensor) -> Tensor:
    return tf.broadcast_to(total, tf.shape(part))


def whole_group_sum(_: Tensor, values: Tensor) -> Tensor:
    return spread(tf.reduce_sum(values, 0, keepdims=True), values)


def real_rows(share: Share, sharded: Sharded, part: Tensor) -> Tensor:
    """Returns the values or the indices of a sparse gradient, with no padding or with zeros for it."""
    if share.padding is not Padding.STAND_IN:
        return part if share.padding is Padding.NONE else shares.unpadded(share, sharded, part)
    rows = shares.shape_of(part)[0]
    with on_host():
        length = rows * shares.least(share.count, 1)
    return part[:length]


def first_rows_only(replica: Number, is_fixed: bool, whole: Tensor) -> Tensor:
    """Returns the values or the indices of a sparse gradient that all replicas have, as a term."""
    if is_fixed:
        return first_only(replica, whole)
    rows = shares.shape_of(whole)[0]
    with on_host():
        length = rows * (1 - shares.least(replica, 1))
    return whole[:length]


def read(dtype: tf.DType, handle: Tensor) -> Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def assign(handle: Tensor, value: Tensor) -> list[Tensor]:
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return []


def header(tensor: Tensor) -> Tensor:
    """Returns its rank and shape. Those of the other replicas' scalars are all zeros."""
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
    flat = tf.reshape(own, [-1])
    shape = _shape_in(header)
    with on_host():
        length = tf.reduce_prod(shape, keepdims=True)
    if isinstance(replica, int):
        return tf.zeros(length, own.dtype) if replica else flat
    return tf.broadcast_to(flat, length)


def shaped(header: Tensor, flat: Tensor) -> Tensor:
    return tf.reshape(flat, _shape_in(header))
