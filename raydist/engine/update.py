"""Applies reduced gradients on one replica, exactly as Keras does in one process."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from raydist.engine import keras_private
from raydist.engine.replicas import Replicas


class Update:
    """The optimizer is shown plain variables, so it clips, checks and applies, and never reduces."""

    def __init__(self, model: Any, variables: Sequence[Any], replicas: Replicas) -> None:
        self._optimizer = model.optimizer
        self._weights = model.trainable_weights
        self._variables = variables
        self._replicas = replicas
        keras_private.leave_strategy(self._optimizer, tf.distribute.get_strategy())

    def apply(self, index: int, gradients: Sequence[Any]) -> None:
        def apply(gradients: Sequence[Any]) -> None:
            with self._replicas.alone(self._variables, index):
                self._optimizer.apply(gradients, self._weights)

        if not tf.executing_eagerly() and self._suits_xla(gradients):
            apply = tf.function(apply, jit_compile=True, autograph=False)
        apply(list(gradients))

    def _suits_xla(self, gradients: Sequence[Any]) -> bool:
        """XLA fuses an update's many passes over memory into one, but it can't compile all code.

        So it gets Keras's own classes alone, and no sparse gradient, whose size would vary.
        """
        parts = [
            self._optimizer,
            keras_private.inner_optimizer(self._optimizer),
            keras_private.learning_rate_source(self._optimizer),
            *(weight.constraint for weight in self._weights if weight.constraint is not None),
        ]
        own = all(type(part).__module__.startswith(f"{keras.__name__}.") for part in parts)
        return own and not any(isinstance(each, tf.IndexedSlices) for each in gradients)
