"""A model's metrics. Each replica updates its own copy, and a run ends by reducing them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.engine import keras_private, loss
from raydist.engine.replicas import Replicas
from raydist.messages import Metrics


class MetricSet:
    def __init__(self, model: Any, variables: Sequence[Any], replicas: Replicas) -> None:
        self._model = model
        self._variables = variables
        self._replicas = replicas
        _weigh_batch_means()
        for tracker in keras_private.output_loss_trackers(model):
            tracker.update_state = _weighed_by_rows(tracker.update_state)

    def reset(self) -> None:
        for index in range(self._replicas.local):
            with self._replicas.alone(self._variables, index):
                self._model.reset_metrics()

    def restore(self, totals: Sequence[Any]) -> None:
        """Makes the replicas' copies reduce to `totals`, however many replicas there are."""
        for variable, total in zip(self._variables, totals, strict=True):
            for index in range(self._replicas.local):
                holds = variable.aggregation != "sum" or self._replicas.first + index == 0
                self._replicas.copy(variable, index).assign(
                    total if holds else np.zeros_like(total)
                )

    def reduce(self, index: int, losses: Any) -> tuple[Any, list[Any], dict[str, Any]]:
        """Inside `Replicas.each`: the steps' losses, the variables' totals and the results."""
        local = [self._term(variable, index) for variable in self._variables]
        sizes = [variable.shape.num_elements() for variable in self._variables]
        packed = tf.concat([losses, *(tf.reshape(term, [-1]) for term in local)], axis=0)
        losses, *flat = tf.split(self._replicas.sum(packed), [-1, *sizes])
        totals = [
            tf.cast(tf.reshape(total, variable.shape), variable.dtype)
            for variable, total in zip(self._variables, flat, strict=True)
        ]
        with keras.StatelessScope(list(zip(self._variables, totals, strict=True))):
            results = self._model.get_metrics_result()
        # The driver averages the loss itself, from the loss of each step.
        results.pop("loss", None)
        return losses, totals, {name: tf.convert_to_tensor(each) for name, each in results.items()}

    def _term(self, variable: Any, index: int) -> Any:
        """This replica's term of the sum that gives the variable's aggregate."""
        value = tf.cast(self._replicas.copy(variable, index), tf.float64)
        if variable.aggregation == "sum":
            return value
        if variable.aggregation == "mean":
            return value / self._replicas.count
        return value if self._replicas.first + index == 0 else tf.zeros_like(value)


def plain(results: dict[str, Any]) -> Metrics:
    return {name: value.numpy().tolist() for name, value in results.items()}


def _weighed_by_rows(update: Callable[..., Any]) -> Callable[..., Any]:
    def update_state(values: Any, sample_weight: Any = None) -> Any:
        part = loss.current_part()
        return update(values, sample_weight if part is None else tf.cast(part.rows, tf.float64))

    return update_state


@functools.cache
def _weigh_batch_means() -> None:
    """Within a step, a `Mean` fed one number for each batch weighs each part by its share."""
    update = keras.metrics.Mean.update_state

    def update_state(self: Any, values: Any, sample_weight: Any = None) -> Any:
        part = loss.current_part()
        if part and sample_weight is None and tf.convert_to_tensor(values).shape.rank == 0:
            sample_weight = part.share
        return update(self, values, sample_weight)

    keras.metrics.Mean.update_state = update_state
