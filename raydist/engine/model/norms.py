"""Batch norm on the statistics of the global batch, and the choice of whether a job has that."""

import keras
import tensorflow as tf

from raydist.engine.comm.peers import Peers
from raydist.engine.compat import keras_compat
from raydist.engine.types import Function, Tensor
from raydist.errors import ConfigError
from raydist.messages import ModelFactory


def choose(factory: ModelFactory, obstacle: str | None) -> str:
    """The job's choice, for a model that has batch norm. An `obstacle` doesn't change what is stored."""
    wanted, kept = factory.config.batch_norm, factory.batch_norm
    if wanted and kept and wanted != kept:
        raise ConfigError(
            f'This job began with batch_norm="{kept}", and keeps it. Leave batch_norm out, or start '
            "a new phase: a new model_dir, with warm_start= set to this one."
        )
    if wanted == "global" and obstacle:
        raise ConfigError(f'batch_norm="global" can\'t be honoured with {obstacle}. Leave one out.')
    return wanted or kept or "global"


def moments(
    original: Function,
    norm: keras.layers.BatchNormalization,
    inputs: Tensor,
    mask: Tensor | None,
    peers: Peers,
) -> tuple[Tensor, Tensor]:
    """The mean and variance over all replicas, from each one's own, in one all-reduce.

    Raw moments cancel badly, so they are made only from the few local ones, and in float64.
    """
    axes = keras_compat.reduction_axes(norm)
    if mask is None:
        local = tf.nn.moments(inputs, axes)
        count = tf.size(inputs, tf.int64)[None] // inputs.shape[norm.axis]
    else:
        local = original(norm, inputs, mask)
        is_counted = tf.cast(tf.cast(mask, tf.bool), tf.int32)[..., None]
        count = tf.reduce_sum(tf.broadcast_to(is_counted, tf.shape(inputs)), axes)
    mean, variance, count = (
        tf.cast(tf.reshape(x, [-1]), peers.exact_dtype) for x in (*local, count)
    )
    square = variance + mean * mean
    sizes = [inputs.shape[norm.axis]] * 2 + [1 if mask is None else inputs.shape[norm.axis]]
    terms = tf.ensure_shape(tf.concat([count * mean, count * square, count], 0), [sum(sizes)])
    mean, square, count = tf.split(peers.sum(terms), sizes)
    mean, square = (tf.math.divide_no_nan(total, count) for total in (mean, square))
    variance = tf.nn.relu(square - mean * mean)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
