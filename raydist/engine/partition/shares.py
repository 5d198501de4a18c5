"""Where a tensor is, and the ops that move it between its whole and a replica's part."""

import dataclasses
import enum
from typing import NamedTuple

import tensorflow as tf

from raydist.engine.comm.communicator import on_host, pad
from raydist.engine.partition.sizes import Size
from raydist.engine.types import Tensor

Number = int | Tensor


class Whole(enum.Enum):
    """The placements in which each replica has a tensor of the whole shape."""

    REPLICATED = "each has the same"
    PARTIAL = "the tensor is the sum of theirs"


REPLICATED, PARTIAL = Whole.REPLICATED, Whole.PARTIAL


class Sharded(NamedTuple):
    """The placement in which an axis is `outer x rows x inner`, and each replica has some rows."""

    axis: int
    outer: Size
    rows: Size


class Opaque(NamedTuple):
    """The placement of what a kernel has made of a replica's rows, and only another can read."""

    outer: Size
    rows: Size


Placement = Whole | Sharded | Opaque


class Padding(enum.Enum):
    """Which rows of a part may be copies of a real row, which must reach no sum."""

    NONE = "none"
    STAND_IN = "its only row, since TensorFlow's kernels can't be trusted with an empty tensor"
    FIXED = "its last rows, so that all parts have one size"


@dataclasses.dataclass(frozen=True)
class Share:
    """The rows that one replica computes at once.

    Attributes:
        first: Where they begin among all.
        count: How many real ones there are.
        size: How many there are with the padding.
        total: How many all replicas have.
        piece: Its number among all the `pieces`: each replica's micro-batches.
    """

    first: Number
    count: Number
    size: Number
    total: Number
    piece: Number
    pieces: int
    padding: Padding


def even(total: Number, ways: int, index: Number) -> tuple[Number, Number]:
    """Returns where one of so many even parts begins, and its length."""
    each, extra = total // ways, total % ways
    return index * each + least(index, extra), each + least(most(extra - index, 0), 1)


def least(one: Number, other: Number) -> Number:
    return tf.minimum(one, other) if tf.is_tensor(one) or tf.is_tensor(other) else min(one, other)


def most(one: Number, other: Number) -> Number:
    return tf.maximum(one, other) if tf.is_tensor(one) or tf.is_tensor(other) else max(one, other)


def local_length(length: Number, share: Share) -> Number:
    """Returns the length of a replica's part of an axis."""
    if length is share.total:
        return share.size
    return length // most(share.total, 1) * share.size


def shape_of(tensor: Tensor) -> list[Number]:
    if tensor.shape.is_fully_defined():
        return list(tensor.shape)
    # On the host, this op would have the tensor itself copied there.
    sizes = tf.shape(tensor)
    with on_host():
        found = tf.unstack(sizes, tensor.shape.rank)
    return [
        open if fixed is None else fixed for fixed, open in zip(tensor.shape, found, strict=True)
    ]


def _by_rows(tensor: Tensor, sharded: Sharded, rows: Number) -> tuple[Tensor, list[Number], Number]:
    """Returns the tensor as `[before, rows, after]`, its shape, and its axis's length for a row."""
    shape = shape_of(tensor)
    axis = sharded.axis
    with on_host():
        each = shape[axis] // most(rows, 1)
        before: Number = sharded.outer
        after = each // most(before, 1)
        for size in shape[:axis]:
            before *= size
        for size in shape[axis + 1 :]:
            after *= size
        flat = tf.stack([before, rows, after])
    return tf.reshape(tensor, flat), shape, each


def _as_before(
    by_rows: Tensor, shape: list[Number], axis: int, each: Number, rows: Number
) -> Tensor:
    with on_host():
        wanted = tf.stack([*shape[:axis], each * rows, *shape[axis + 1 :]])
    return tf.reshape(by_rows, wanted)


def take(share: Share, sharded: Sharded, whole: Tensor) -> Tensor:
    """Returns the share's rows of a whole tensor."""
    by_rows, shape, each = _by_rows(whole, sharded, share.total)
    if share.padding is Padding.FIXED:
        picks = share.first + tf.minimum(tf.range(share.size), most(share.count, 1) - 1)
        part = tf.gather(by_rows, picks, axis=1)
    else:
        with on_host():
            begin = tf.stack([0, share.first, 0])
            size = tf.stack([-1, share.size, -1])
        part = tf.slice(by_rows, begin, size)
    return _as_before(part, shape, sharded.axis, each, share.size)


def place(share: Share, sharded: Sharded, part: Tensor) -> Tensor:
    """Returns a whole tensor with the share's real rows, and zeros. Those of all shares add up."""
    by_rows, shape, each = _by_rows(part, sharded, share.size)
    if share.padding is Padding.FIXED:
        at = tf.range(share.total) - share.first
        picked = tf.gather(by_rows, tf.clip_by_value(at, 0, share.size - 1), axis=1)
        whole = zero_unless(((at >= 0) & (at < share.count))[:, None], picked)
    else:
        with on_host():
            size = tf.stack([-1, share.count, -1])
            widths = tf.stack([0, 0, share.first, share.total - share.first - share.count, 0, 0])
            widths = tf.reshape(widths, [3, 2])
        real = by_rows if share.padding is Padding.NONE else tf.slice(by_rows, [0, 0, 0], size)
        whole = pad(real, widths)
    return _as_before(whole, shape, sharded.axis, each, share.total)


def unpadded(share: Share, sharded: Sharded, part: Tensor) -> Tensor:
    """Returns a part with zeros in place of its padding."""
    if isinstance(share.count, int) and share.count == share.size:
        return part
    by_rows, shape, each = _by_rows(part, sharded, share.size)
    real = zero_unless((tf.range(share.size) < share.count)[:, None], by_rows)
    return _as_before(real, shape, sharded.axis, each, share.size)


def zero_unless(is_kept: bool | Tensor, tensor: Tensor) -> Tensor:
    """It selects, since a product of zero and NaN would be NaN."""
    if isinstance(is_kept, bool):
        return tensor if is_kept else tf.zeros_like(tensor)
    return tf.where(is_kept, tensor, tf.zeros((), tensor.dtype))


def is_zero(number: Number) -> bool | Tensor:
    return tf.equal(number, 0) if tf.is_tensor(number) else bool(number == 0)


def has_rows(share: Share) -> bool | Tensor:
    return share.count > 0
