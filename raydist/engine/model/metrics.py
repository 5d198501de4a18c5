"""A model's metrics. Each replica updates its own copy, and a run ends by reducing them."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat
from raydist.engine.model import loss
from raydist.engine.model.resolved import ResolvedSpec, unique
from raydist.engine.types import Function, Metric, Tensor, Variable

Results = dict[str, Tensor]
Source = tuple[Metric, str | None]
"""A metric, and the key in its result if that is a dict."""


class MetricSet:
    """All metrics of a model and its spec, and the variables that they keep.

    Attributes:
        each: Those that keep a state, in an order that is the same on all workers.
        returned: For training and for evaluation, the names that the model's own step returns,
            each with its source if it is a metric's result.
    """

    def __init__(
        self, resolved: ResolvedSpec, variables: Sequence[Variable], replicas: Replicas
    ) -> None:
        self._resolved, self._variables, self._replicas = resolved, variables, replicas
        compiled = keras_compat.compiled_metrics(resolved.model) if resolved.is_compiled else []
        found = unique([*compiled, *resolved.metrics(compiled=resolved.is_compiled)])
        self.each = [metric for metric in found if not keras_compat.is_metric_list(metric)]
        self.returned: dict[bool, dict[str, Source | None]] = {}
        keras_compat.patch_metric_updates(_update_unpadded, _update_by_share, _add_term)
        if resolved.is_compiled:
            keras_compat.patch_output_loss_trackers(resolved.model, _update_by_rows)

    def reset(self) -> None:
        resolved = self._resolved
        metrics = list(resolved.model.metrics) if resolved.is_compiled else []
        # Keras resets only what the model lists, and a step may count on that.
        unlisted = [] if resolved.has_own_step(training=True) else resolved.metrics(compiled=False)
        for index in range(self._replicas.local):
            with copies.alone(self._variables, index):
                if resolved.is_compiled:
                    resolved.model.reset_metrics()
                for metric in unlisted:
                    metric.reset_state()
            # A sum would count each replica's first value, which need not be 0.
            for metric in [*metrics, *unlisted] if self._replicas.first + index else ():
                for variable in filter(is_summed, metric.variables):
                    copies.of(variable, index).assign(tf.zeros(variable.shape, variable.dtype))

    def reduce(self, index: int, values: Tensor, *, training: bool) -> tuple[Tensor, Results]:
        """Inside `Replicas.run`: the sums of `values` over replicas, and the metrics' results."""
        terms = [self._term(variable, index) for variable in self._variables]
        comm, place = self._replicas.comm, self._replicas.first + index
        if comm.size <= 2:
            # Two terms give the same sum in either order, so one collective will do.
            summed, *flat = self._all_reduce([values, *terms])
            return tf.reshape(summed, tf.shape(values)), self._results(flat, training)
        # The order in which three or more terms are added depends on their place in the buffer, and
        # so on the run's length, which timing decides. With a row for each, only zeros are added.
        rows = tf.pad(values[None], [[place, comm.size - place - 1], [0, 0], [0, 0]])
        summed = tf.cumsum(comm.all_reduce(rows))[-1]
        return summed, self._results(self._all_reduce(terms) if terms else [], training)

    def local_results(self, *, training: bool) -> Results:
        """Outside any replica, if they are all this worker's."""
        indices = range(self._replicas.local)
        with tf.device("CPU:0"):
            sums = [sum(self._term(variable, i) for i in indices) for variable in self._variables]
            return self._results(sums, training)

    def _all_reduce(self, terms: Sequence[Tensor]) -> list[Tensor]:
        """Each term's sum over replicas, flat, in one collective."""
        packed = tf.concat([tf.reshape(term, [-1]) for term in terms], axis=0)
        return list(tf.split(self._replicas.comm.all_reduce(packed), list(map(tf.size, terms))))

    def _results(self, flat: Sequence[Tensor], training: bool) -> Results:
        totals = [
            (variable, tf.cast(tf.reshape(total, variable.shape), variable.dtype))
            for variable, total in zip(self._variables, flat, strict=True)
        ]
        is_own = self._resolved.has_own_step(training=training)
        with keras.StatelessScope(totals):
            results = (self._of_own_step if is_own else self._of_all)(training)
            return {name: tf.convert_to_tensor(value) for name, value in results.items()}

    def _of_all(self, training: bool) -> Results:
        resolved, results = self._resolved, {}
        if compiled := resolved.uses_compiled_loss(training=training):
            results = dict(resolved.model.get_metrics_result())
            # The driver averages the loss itself, unless the model keeps a tracker of its own.
            named = [metric for metric in resolved.model.metrics if metric.name == "loss"]
            if named[-1:] == [keras_compat.loss_tracker(resolved.model)]:
                del results["loss"]
        for metric in resolved.spec.metrics if compiled else resolved.metrics(compiled=False):
            result = metric.result()
            results.update(result if isinstance(result, dict) else {metric.name: result})
        return results

    def _of_own_step(self, training: bool) -> Results:
        """Keras reports the model's metrics in place of a step's results that have their names."""
        returned, results = self.returned[training], self._resolved.model.get_metrics_result()
        if set(returned) == set(results):
            return dict(results)
        sources = {name: source for name, source in returned.items() if source}
        return {
            name: metric.result() if key is None else metric.result()[key]
            for name, (metric, key) in sources.items()
        }

    def _term(self, variable: Variable, index: int) -> Tensor:
        """This replica's term of the sum that gives the variable's aggregate."""
        value = tf.cast(copies.of(variable, index), tf.float64)
        if variable.aggregation == "sum":
            return value
        if variable.aggregation == "mean":
            return value / self._replicas.count
        return value if self._replicas.first + index == 0 else tf.zeros_like(value)


def is_summed(variable: Variable) -> bool:
    return bool(variable.aggregation == "sum")


def _update_by_rows(update: Function, values: Tensor, sample_weight: Tensor = None) -> object:
    if microbatch := loss.current_microbatch():
        weight = microbatch.output_weight
        sample_weight = tf.cast(microbatch.rows, tf.float64) if weight is None else weight
    return update(values, sample_weight)


def _update_unpadded(
    update: Function, metrics: Metric, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None
) -> object:
    """Padding counts in no compiled metric, weighted or not."""
    if (microbatch := loss.current_microbatch()) and microbatch.real is not None:
        if sample_weight is None:
            sample_weight = tf.ones(y_pred.shape[: max(y_pred.shape.rank - 1, 1)])
        sample_weight = loss.by_row(microbatch.real, sample_weight)
    return update(metrics, y_true, y_pred, sample_weight)


def _update_by_share(
    update: Function, mean: Metric, values: Tensor, sample_weight: Tensor = None
) -> object:
    """Within a step, a `Mean` fed one number for each batch weighs each micro-batch by its share."""
    microbatch = loss.current_microbatch()
    if microbatch and tf.convert_to_tensor(values).shape.rank == 0:
        values = microbatch.as_mean(mean, values) if microbatch.as_mean else values
        sample_weight = microbatch.share if sample_weight is None else sample_weight
    return update(mean, values, sample_weight)


def _add_term(
    update: Function, total: Metric, values: Tensor, sample_weight: Tensor = None
) -> object:
    """Likewise for a `Sum` in a model's own step."""
    microbatch = loss.current_microbatch()
    if microbatch and microbatch.as_mean and tf.convert_to_tensor(values).shape.rank == 0:
        values = microbatch.as_mean(total, values) * microbatch.share
    return update(total, values, sample_weight)
