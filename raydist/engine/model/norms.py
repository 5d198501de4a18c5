"""Applies batch norm to parts of the batch, and chooses whether a job does so."""

import keras
import tensorflow as tf

from raydist.engine.types import Function, Tensor
from raydist.errors import ConfigError
from raydist.messages import ModelFactory


def choose(factory: ModelFactory) -> str:
    """Returns whether a job's batch norm is "global" or "local". A job keeps its first choice."""
    wanted = factory.config.batch_norm
    kept = factory.batch_norm
    if wanted and kept and wanted != kept:
        raise ConfigError(
            f'This job began with batch_norm="{kept}", and keeps it. Leave batch_norm out, or start '
            "a new phase: a new model_dir, with warm_start= set to this one."
        )
    if wanted == "global" and factory.config.accumulate > 1:
        raise ConfigError('batch_norm="global" can\'t be honoured with accumulate. Leave one out.')
    return wanted or kept or "global"


def in_groups(
    norm: keras.layers.BatchNormalization, inputs: Tensor, mask: Tensor | None, group_sum: Function
) -> Tensor:
    """Applies batch norm with the statistics of each row's group, and not of the whole batch.

    The moving statistics are updated with the mean, over all rows, of their groups' statistics.
    `group_sum` returns for each row the sum over the rows of its group.
    """
    if getattr(norm, "renorm", False):
        raise ConfigError(
            f"The layer {norm.name!r} has renorm=True, which needs the whole batch's statistics. "
            'Leave out accumulate and batch_norm="local".'
        )
    x = inputs if inputs.dtype.size >= 4 else tf.cast(inputs, tf.float32)
    channels = norm.axis % x.shape.rank
    others = [axis for axis in range(1, x.shape.rank) if axis != channels]
    counted = (
        tf.ones_like(x) if mask is None else tf.cast(tf.cast(mask, tf.bool), x.dtype)[..., None]
    )

    def by_row(values: Tensor) -> Tensor:
        masked = values if mask is None else values * counted
        return tf.reduce_sum(masked, others, keepdims=True)

    count = tf.stop_gradient(group_sum(tf.reduce_sum(counted, others, keepdims=True)))
    mean = tf.math.divide_no_nan(group_sum(by_row(x)), count)
    squares = tf.math.squared_difference(x, tf.stop_gradient(mean))
    variance = tf.math.divide_no_nan(group_sum(by_row(squares)), count)
    for moving, value in (norm.moving_mean, mean), (norm.moving_variance, variance):
        new = tf.reduce_mean(value, [0, *others]) * (1.0 - norm.momentum)
        moving.assign(tf.cast(moving, x.dtype) * norm.momentum + new)
    shape = [-1 if axis == channels else 1 for axis in range(x.shape.rank)]
    gamma = tf.reshape(tf.cast(norm.gamma, x.dtype), shape) if norm.scale else None
    beta = tf.reshape(tf.cast(norm.beta, x.dtype), shape) if norm.center else None
    outputs = tf.nn.batch_normalization(x, mean, variance, beta, gamma, norm.epsilon)
    return tf.cast(outputs, norm.compute_dtype)
