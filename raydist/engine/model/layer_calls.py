"""Replaces the calls of two Keras layers in a step: `Embedding` and `BatchNormalization`."""

import keras
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.sharding import tables
from raydist.engine.types import Function, Layer, Tensor
from raydist.errors import ConfigError
from raydist.messages import ModelFactory


def gather_rows(original: Function, layer: Layer, inputs: Tensor) -> Tensor:
    """Replaces `Embedding.call` in a step, so that a lookup costs only as much as its rows.

    Keras reads the whole table before it gathers. Once a variable has had a sparse update,
    TensorFlow makes each such read a copy.
    """
    table = layer.embeddings if isinstance(inputs, tf.Tensor) else None
    if not (isinstance(table, keras.Variable) and isinstance(table.value, tf.Variable)):
        return original(layer, inputs)
    # On a GPU, the gradient would copy int32 ids back to the host.
    ids = tf.cast(inputs, tf.int64)
    rows = tf.gather(copies.of(table), tf.where(ids < 0, ids + table.shape[0], ids))
    return tf.cast(rows, layer.compute_dtype)


def look_up_sharded(original: Function, layer: Layer, inputs: Tensor) -> Tensor:
    """Replaces `Embedding.call` on a worker, to fetch the rows of a table that is sharded."""
    if not (table := tables.of(layer)) or table.allows_whole_copy:
        return original(layer, inputs)
    return tf.cast(tables.look_up(layer, inputs, table.fetch), layer.compute_dtype)


def choose_batch_norm(factory: ModelFactory) -> str:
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


def batch_norm_in_groups(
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
