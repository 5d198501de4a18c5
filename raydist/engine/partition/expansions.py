"""Fused ops that mix rows, written out in ops that have rules."""

from typing import Any

import tensorflow as tf

from raydist.engine.types import Function, Tensor


def _per_channel(x: Tensor, data_format: str) -> tuple[list[int], Function]:
    """Returns the axes of the statistics, and what lines a vector up with the channels."""
    rank = x.shape.rank
    channels = 1 if data_format.startswith("NC") else rank - 1
    index = tuple(slice(None) if axis == channels else None for axis in range(rank))
    return [axis for axis in range(rank) if axis != channels], lambda vector: vector[index]


def _batch_norm(attrs: dict[str, Any], values: Tensor, *vectors: Tensor) -> list[Tensor]:
    """What it keeps for the gradient is the mean and the variance, as the CPU's kernel does."""
    scale, offset, mean, variance = vectors
    x = tf.cast(values, scale.dtype)
    (axes, spread) = _per_channel(values, attrs["data_format"])
    moving = [mean, variance]
    if attrs["is_training"]:
        mean, variance = tf.nn.moments(x, axes)
        count = tf.reduce_prod(tf.cast(tf.gather(tf.shape(x), axes), x.dtype))
        new = [mean, variance * count / tf.maximum(count - 1, 1)]
        rate = attrs.get("exponential_avg_factor", 1)
        pairs = zip(moving, new, strict=True)
        moving = new if rate == 1 else [(1 - rate) * old + rate * each for old, each in pairs]
    factor = scale * tf.math.rsqrt(variance + attrs["epsilon"])
    normed = (x - spread(mean)) * spread(factor) + spread(offset)
    return [tf.cast(normed, values.dtype), *moving, mean, variance, tf.zeros((), x.dtype)]


def _batch_norm_gradient(
    attrs: dict[str, Any], upstream: Tensor, values: Tensor, *vectors: Tensor
) -> list[Tensor]:
    scale, mean, variance = vectors[:3]
    axes, spread = _per_channel(values, attrs["data_format"])
    inverse = tf.math.rsqrt(variance + attrs["epsilon"])
    gradient = tf.cast(upstream, scale.dtype)
    normed = (tf.cast(values, scale.dtype) - spread(mean)) * spread(inverse)
    of_scale = tf.reduce_sum(gradient * normed, axes)
    of_offset = tf.reduce_sum(gradient, axes)
    if attrs["is_training"]:
        count = tf.reduce_prod(tf.cast(tf.gather(tf.shape(values), axes), scale.dtype))
        gradient -= spread(of_offset / count) + normed * spread(of_scale / count)
    of_values = gradient * spread(scale * inverse)
    unused = tf.zeros(0, scale.dtype)
    return [tf.cast(of_values, values.dtype), of_scale, of_offset, unused, unused]


EXPANSIONS: dict[str, Function] = {
    f"FusedBatchNorm{kind}{version}": fn
    for kind, fn in (("", _batch_norm), ("Grad", _batch_norm_gradient))
    for version in ("", "V2", "V3")
}
"""Each takes the op's attributes and inputs. It may give more outputs than an old version has."""
