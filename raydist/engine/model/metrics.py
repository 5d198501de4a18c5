"""A model's metrics. Each replica updates its own copy, and a run ends by reducing them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.step import loss
from raydist.messages import Metrics


class MetricSet:
    def __init__(self, program: ResolvedSpec, variables: Sequence[Any], replicas: Replicas) -> None:
        self._program = program
        self._variables = variables
        self._replicas = replicas
        self._compiled = program.model is not None and program.model.compiled
        _weigh_batch_means()
        _leave_out_padding()
        for tracker in keras_compat.output_loss_trackers(program.model) if self._compiled else ():
            tracker.update_state = _weighed_by_rows(type(tracker).update_state.__get__(tracker))

    def reset(self) -> None:
        for index in range(self._replicas.local):
            with self._replicas.alone(self._variables, index):
                if self._compiled:
                    self._program.model.reset_metrics()
                for metric in self._program.metrics(compiled=False):
                    metric.reset_state()

    def reduce(self, index: int, values: Any, *, training: bool) -> tuple[Any, dict[str, Any]]:
        """Inside `Replicas.each`: the sums of `values` over replicas, and the metrics' results."""
        local = [self._term(variable, index) for variable in self._variables]
        replicas = self._replicas
        if replicas.count <= 2:
            # Two terms give the same sum in either order, so one collective will do.
            summed, *flat = self._sum([values, *local])
            return tf.reshape(summed, tf.shape(values)), self._results_of(flat, training)
        # The order in which three or more terms are added depends on their place in the buffer, and
        # so on the run's length, which timing decides. With a row for each, only zeros are added.
        own = replicas.first + index
        rows = tf.pad(values[None], [[own, replicas.count - own - 1], [0, 0], [0, 0]])
        summed = tf.cumsum(replicas.sum(rows))[-1]
        return summed, self._results_of(self._sum(local) if local else [], training)

    def _sum(self, terms: Sequence[Any]) -> list[Any]:
        """Each term's sum over replicas, flat, in one collective."""
        packed = tf.concat([tf.reshape(term, [-1]) for term in terms], axis=0)
        return list(tf.split(self._replicas.sum(packed), [tf.size(term) for term in terms]))

    def local_results(self, *, training: bool) -> dict[str, Any]:
        """Outside any replica, if they are all this worker's."""
        with tf.device("CPU:0"):
            sums = [
                sum(self._term(variable, index) for index in range(self._replicas.local))
                for variable in self._variables
            ]
            return self._results_of(sums, training)

    def _results_of(self, flat: Sequence[Any], training: bool) -> dict[str, Any]:
        totals = [
            tf.cast(tf.reshape(total, variable.shape), variable.dtype)
            for variable, total in zip(self._variables, flat, strict=True)
        ]
        with keras.StatelessScope(list(zip(self._variables, totals, strict=True))):
            return self._results(training)

    def _results(self, training: bool) -> dict[str, Any]:
        program = self._program
        compiled = program.uses_compiled_loss(training=training)
        results = dict(program.model.get_metrics_result()) if compiled else {}
        # The driver averages the loss itself, from the loss of each step.
        results.pop("loss", None)
        for metric in program.spec.metrics if compiled else program.metrics(compiled=False):
            result = metric.result()
            results.update(result if isinstance(result, dict) else {metric.name: result})
        return {name: tf.convert_to_tensor(each) for name, each in results.items()}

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
def _leave_out_padding() -> None:
    def weigh(predictions: Any, weights: Any) -> Any:
        part = loss.current_part()
        if part is None or part.real is None:
            return weights
        if weights is None:
            weights = tf.ones(predictions.shape[: max(predictions.shape.rank - 1, 1)])
        return loss.by_row(part.real, weights)

    keras_compat.wrap_metric_updates(weigh)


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
