"""Reduces gradients, and applies them on one replica exactly as Keras does in one process."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from raydist.config import Config
from raydist.engine.comm import gradients
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat
from raydist.engine.model.resolved import scales_loss
from raydist.engine.step import kernels


class Update:
    """An optimizer is shown plain variables, so it clips, checks and applies, and never reduces.

    What it notes goes into variables, since a step may call it inside an `if`.
    """

    def __init__(self, variables: Sequence[Any], replicas: Replicas, config: Config) -> None:
        self._variables = variables
        self._replicas = replicas
        self._sent_as = config.gradient_dtype
        # The ring times itself, and TensorFlow's deterministic mode has no clock.
        self._timed = replicas.count > replicas.local and not (
            replicas.ring or config.deterministic
        )
        with replicas.scope():
            self._nonfinite = tf.Variable(0.0, trainable=False)
        with tf.device("CPU:0"):
            self._waited = tf.Variable(0, dtype=tf.float64, trainable=False)
        self.own = [self._nonfinite, self._waited]

    @property
    def waited(self) -> float:
        """The seconds that this worker has spent in reducing, or in waiting for others to."""
        return self._replicas.ring.seconds if self._replicas.ring else float(self._waited)

    def reduce(self, values: Sequence[Any]) -> list[Any]:
        if not self._timed or self._replicas.index:
            return gradients.sum_over_replicas(self._replicas, values, self._sent_as)
        started = _time_after(values)
        summed = gradients.sum_over_replicas(self._replicas, values, self._sent_as)
        self._waited.assign_add(_time_after(summed) - started, read_value=False)
        return summed

    def apply(self, optimizer: Any, summed: Sequence[Any], weights: Sequence[Any]) -> None:
        index = self._replicas.index
        shown = [
            each if isinstance(each, keras.Variable) else self._replicas.copy(each, index)
            for each in weights
        ]

        may_compile = not (tf.executing_eagerly() or self._replicas.is_static)
        is_on_cpu = "CPU" in self._replicas.devices[index]
        compiles = (
            may_compile
            and _suits_xla(optimizer, summed, weights)
            and not (is_on_cpu and kernels.do_all_of(optimizer))
        )
        has_kernels = (
            not (compiles or self._replicas.is_static)
            and is_on_cpu
            and kernels.exist_for(optimizer)
        )

        def apply(summed: Sequence[Any]) -> Any:
            with (
                self._replicas.alone(self._variables, index),
                kernels.used_by(optimizer) if has_kernels else contextlib.nullcontext(),
            ):
                keras_compat.leave_strategy(optimizer, tf.distribute.get_strategy())
                is_bad = ~_are_finite(summed)
                # An overflow is part of loss scaling, until there is no scale left to lower.
                if scales_loss(optimizer):
                    is_bad &= optimizer.dynamic_scale <= 1
                optimizer.apply(summed, shown)
            return tf.cast(is_bad, tf.float32)

        if compiles:
            apply = tf.function(apply, jit_compile=True, autograph=False)
        self._replicas.copy(self._nonfinite, index).assign_add(
            apply(list(summed)), read_value=False
        )

    def take_nonfinite(self) -> Any:
        """How many updates had a gradient that is not finite, since this was last asked."""
        counter = self._replicas.copy(self._nonfinite, self._replicas.index)
        count = counter.read_value()
        counter.assign(0.0, read_value=False)
        return tf.cast(count, tf.float64)


def _dense(values: Sequence[Any]) -> list[Any]:
    return [
        each.values if isinstance(each, tf.IndexedSlices) else each
        for each in values
        if each is not None
    ]


def _time_after(values: Sequence[Any]) -> Any:
    with tf.control_dependencies(_dense(values)), tf.device("CPU:0"):
        return tf.timestamp()


def _are_finite(values: Sequence[Any]) -> Any:
    """One NaN or infinity spoils a sum, which is the cheapest pass over the values."""
    sums = [
        tf.reduce_sum(each if each.dtype.size >= 4 else tf.cast(each, tf.float32))
        for each in _dense(values)
    ]
    return tf.reduce_all([tf.math.is_finite(each) for each in sums] or [True])


def _suits_xla(optimizer: Any, summed: Sequence[Any], weights: Sequence[Any]) -> bool:
    """XLA fuses an update's many passes over memory into one, but it can't compile all code.

    So it gets Keras's own classes alone, and no sparse gradient, whose size would vary.
    """
    parts = [
        optimizer,
        keras_compat.inner_optimizer(optimizer),
        keras_compat.learning_rate_source(optimizer),
        *(weight.constraint for weight in weights if weight.constraint is not None),
    ]
    own = all(type(part).__module__.startswith(f"{keras.__name__}.") for part in parts)
    return own and not any(isinstance(each, tf.IndexedSlices) for each in summed)
