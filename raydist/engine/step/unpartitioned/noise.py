"""Gives a replica its rows of the noise that one process would draw for the whole batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from raydist.engine.comm.communicator import on_host
from raydist.engine.compat import tf_compat
from raydist.engine.partition.rules.local_ops import advance_counter
from raydist.engine.types import Function, Tensor

_PARAMETERS = ("alpha", "beta", "counts", "probs")


class RowRange(NamedTuple):
    """Locates a replica's rows in the global batch.

    Attributes:
        rows: The replica's row count, with padding. It is an `int` if the tensors' static shapes
            have it, and else a tensor.
        total: The global batch's row count, or more if replicas are padded.
        can_skip: Whether the generator is counter-based, and so can skip ahead. A TPU's is not
            known to be.
    """

    first_row: Tensor
    rows: int | Tensor
    total: Tensor
    can_skip: bool = True


def shaped(part: RowRange, original: Function, shape: Tensor, *args: Any, **options: Any) -> Tensor:
    """Replaces a stateless random op whose first argument is the shape to draw.

    A draw that has no axis of rows is the same on all replicas.
    """
    shape = tf.convert_to_tensor(shape)
    static = tf_compat.static_shape_from(shape)
    axis = _axis_of_rows(part, static)
    if axis is None:
        return original(shape, *args, **options)
    # Other distributions use a varying number of random bits for each value, so they can't skip.
    is_counted = "counter" in options and "truncated" not in original.__name__
    if axis == 0 and part.can_skip and is_counted:
        return _skipping(part, original, shape, **options)
    for name in _PARAMETERS:
        if rank := len(getattr(options.get(name), "shape", ())):
            at = axis - (shape.shape[0] - rank)
            if at >= 0 and options[name].shape[at] != 1:
                options[name] = _padded(tf.convert_to_tensor(options[name]), part, at)
    return _cut(lambda whole: original(whole, *args, **options), shape, part, axis)


def categorical(
    part: RowRange,
    original: Function,
    logits: Tensor,
    num_samples: Tensor,
    *args: Any,
    **options: Any,
) -> Tensor:
    """Replaces `stateless_categorical`: draws for all rows, and returns this replica's."""
    logits = tf.convert_to_tensor(logits)
    if _axis_of_rows(part, logits.shape) != 0:
        return original(logits, num_samples, *args, **options)
    drawn = original(_padded(logits, part, 0), num_samples, *args, **options)
    return _cut(lambda _: drawn, tf.stack([tf.shape(logits)[0], num_samples]), part, 0)


def _axis_of_rows(part: RowRange, shape: tf.TensorShape) -> int | None:
    """Returns the first axis whose size is open, or is the number of rows."""
    rows = part.rows if type(part.rows) is int else None
    sizes = [None] if shape.rank is None else shape.as_list()
    return next((at for at, size in enumerate(sizes) if size in (None, rows)), None)


def _along(part: RowRange, size: Tensor) -> tuple[Tensor, Tensor]:
    """Returns this replica's offset along an axis, and the axis's size in the whole batch.

    An open size that is no multiple of the rows, such as a sequence's length, is whole already.
    """
    each = size // part.rows
    has_rows = tf.equal(each * part.rows, size)
    return tf.where(has_rows, each * part.first_row, 0), tf.where(has_rows, each * part.total, size)


def _skipping(part: RowRange, original: Function, shape: Tensor, **options: Any) -> Tensor:
    """Draws only this replica's values, by moving the generator's counter past the others'."""
    # Each count gives 128 bits, and a value takes 32 of them at least.
    each = 16 // max(tf.as_dtype(options.get("dtype") or options["minval"].dtype).size, 4)
    with on_host():
        sizes = tf.cast(shape, tf.int64)
        size = tf.reduce_prod(sizes)
        first = _along(part, tf.cast(sizes[0], tf.int32))[0]
        offset = tf.cast(first, tf.int64) * tf.reduce_prod(sizes[1:])
        longer, start, length = tf.unstack(tf.stack([size + each, offset % each, size])[:, None])
    options["counter"] = advance_counter(options["counter"], offset // each)
    return tf.reshape(tf.slice(original(longer, **options), start, length), shape)


def _cut(draw: Callable[[Tensor], Tensor], shape: Tensor, part: RowRange, axis: int) -> Tensor:
    """Calls `draw` with the whole batch's shape, and returns this replica's slice."""
    with on_host():
        sizes = tf.cast(shape, tf.int32)
        start, size = _along(part, sizes[axis])
        is_axis = tf.range(tf.size(sizes)) == axis
        whole = tf.where(is_axis, size, sizes)
        corner = tf.where(is_axis, start, 0)
    return tf.reshape(tf.slice(draw(whole), corner, sizes), shape)


def _padded(parameter: Tensor, part: RowRange, axis: int) -> Tensor:
    """Pads a distribution's parameter with ones in place of the other replicas' rows."""
    own = tf.shape(parameter)[axis]
    start, size = _along(part, own)
    paddings = [[0, 0]] * parameter.shape.rank
    paddings[axis] = [start, size - start - own]
    return tf.pad(parameter, paddings, constant_values=1)
