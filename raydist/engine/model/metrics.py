"""Resets and reduces a model's metrics. Each replica updates its own copy during a run."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.types import KerasModel, Tensor, Variable

Results = dict[str, Tensor]
Totals = Sequence[tuple[Variable, Tensor]]
"""Each variable of the metrics, and its value over all replicas."""
Finish = Callable[[Totals], Results]


class MetricSet:
    """Resets the metrics of a model and its spec, and aggregates their variables over replicas."""

    def __init__(
        self, resolved: ResolvedSpec, variables: Sequence[Variable], replicas: Replicas
    ) -> None:
        self._resolved = resolved
        self._variables = variables
        self._replicas = replicas

    def reset(self) -> None:
        """Resets each local replica's copy of the metrics."""
        resolved = self._resolved
        metrics = list(resolved.model.metrics) if resolved.is_compiled else []
        # Keras resets only what the model lists, and a step may count on that.
        unlisted = [] if resolved.has_own_step(training=True) else resolved.metrics(compiled=False)
        for index in range(self._replicas.local):
            with copies.as_plain_variables(self._variables, index):
                if resolved.is_compiled:
                    resolved.model.reset_metrics()
                for metric in unlisted:
                    metric.reset_state()
            if self._replicas.first + index == 0:
                continue
            # Only replica 0 keeps the initial value, which need not be 0 and must count once.
            for metric in [*metrics, *unlisted]:
                for variable in filter(is_summed, metric.variables):
                    copies.of(variable, index).assign(tf.zeros(variable.shape, variable.dtype))

    def reduce(self, index: int, values: Tensor, finish: Finish) -> tuple[Tensor, Results]:
        """Returns the sum of `values` over replicas, and the metrics' results.

        Call it inside `Replicas.run`, on the local replica `index`.
        """
        terms = [self._term(variable, index) for variable in self._variables]
        comm = self._replicas.comm
        place = self._replicas.first + index
        if comm.size <= 2:
            # Two terms give the same sum in either order, so one collective will do.
            summed, *flat = self._all_reduce([values, *terms])
            return tf.reshape(summed, tf.shape(values)), self._results(flat, finish)
        # The order in which three or more terms are added depends on their place in the buffer, and
        # so on the run's length, which timing decides. With a row for each, only zeros are added.
        rows = tf.pad(values[None], [[place, comm.size - place - 1], [0, 0], [0, 0]])
        summed = tf.cumsum(comm.all_reduce(rows))[-1]
        return summed, self._results(self._all_reduce(terms) if terms else [], finish)

    def local_results(self, finish: Finish) -> Results:
        """Returns the metrics' results outside any replica, if this worker has all replicas."""
        indices = range(self._replicas.local)
        with tf.device("CPU:0"):
            sums = [sum(self._term(variable, i) for i in indices) for variable in self._variables]
            return self._results(sums, finish)

    def _all_reduce(self, terms: Sequence[Tensor]) -> list[Tensor]:
        """Returns each term's sum over replicas, flattened. It takes one collective."""
        packed = tf.concat([tf.reshape(term, [-1]) for term in terms], axis=0)
        return list(tf.split(self._replicas.comm.all_reduce(packed), list(map(tf.size, terms))))

    def _results(self, flat: Sequence[Tensor], finish: Finish) -> Results:
        totals = [
            (variable, tf.cast(tf.reshape(total, variable.shape), variable.dtype))
            for variable, total in zip(self._variables, flat, strict=True)
        ]
        return finish(totals)

    def _term(self, variable: Variable, index: int) -> Tensor:
        """Returns a local replica's term of the sum that gives the variable's aggregate."""
        value = tf.cast(copies.of(variable, index), tf.float64)
        if variable.aggregation == "sum":
            return value
        if variable.aggregation == "mean":
            return value / self._replicas.count
        return value if self._replicas.first + index == 0 else tf.zeros_like(value)


def is_summed(variable: Variable) -> bool:
    """Returns whether each replica's copy of a local variable is one term of its value."""
    return copies.aggregation(variable) == "sum"


def results(resolved: ResolvedSpec, *, training: bool, compiled: bool = True) -> Results:
    """Returns the results of a step's metrics. `compiled=False` leaves out the compiled model's."""
    model = resolved.model
    found = {}
    is_models = resolved.uses_compiled_loss(training=training)
    if is_models and compiled:
        found = dict(model.get_metrics_result())
        if has_only_keras_tracker(model):
            del found["loss"]
    for metric in resolved.spec.metrics if is_models else resolved.metrics(compiled=False):
        result = metric.result()
        found.update(result if isinstance(result, dict) else {metric.name: result})
    return found


def has_only_keras_tracker(model: KerasModel) -> bool:
    """Returns whether the "loss" metric is Keras's own, which the driver's mean replaces."""
    named = [metric for metric in model.metrics if metric.name == "loss"]
    return named[-1:] == [keras_compat.loss_tracker(model)]
