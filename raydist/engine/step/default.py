"""The built-in step: a loss, its gradients and one update, for any number of replicas and parts."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.comm import gradients
from raydist.engine.comm.replicas import zero_unless
from raydist.engine.model.resolved import as_python
from raydist.engine.step import custom, loss
from raydist.engine.step.batch import Batch
from raydist.engine.step.microbatches import Parts, Rows, repeat


class DefaultStep:
    """Evaluation is the same step with no weights to update.

    Attributes:
        unreported: What an overridden `compute_metrics` returns that no metric holds.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._net = net = parts.net
        self._replicas = net.replicas
        self._training = parts.training
        self._weights = net.trainable if parts.training else []
        loss_fn = net.program.spec.loss_fn
        self._loss_fn = loss_fn and as_python(loss_fn, eager=net.eager)
        self.unreported: set[str] = set()
        # No collective can run in the middle of such a forward pass.
        self._looks_ahead = net.parts > 1 or (net.uses_xla and net.replicas.count > 1)
        self._divisors = self._count_divisors() if self._looks_ahead else 0

    def __call__(self, rows: Rows, step: Any) -> list[dict[str, Any]]:
        """Returns each local replica's term of the global loss."""
        each, net = self._replicas.each, self._net
        before = each(lambda _: self._parts.statistics_before())
        totals = self._total_divisors(rows, step) if self._divisors else None
        sums = self._over_parts(
            lambda i, part: self._compute(rows, step, part, totals[i] if totals else [])
        )

        def apply(index: int) -> None:
            summed = self._parts.reduce_with_statistics(rows, sums[index][1:], before[index])
            if summed:
                net.update.apply(net.program.optimizer, summed, self._weights)

        if self._weights or before[0]:
            each(apply)
        return [{"loss": terms[0]} for terms in sums]

    def _over_parts(self, compute: Callable[[int, Any], list[Any]]) -> list[list[Any]]:
        """For each local replica, the sums over its parts of what `compute` returns."""
        first = self._replicas.each(lambda i: compute(i, 0))
        if self._net.parts == 1:
            return first

        def body(part: Any, sums: list[list[Any]]) -> tuple[Any, list[list[Any]]]:
            def added(i: int) -> list[Any]:
                return list(map(gradients.add, sums[i], _present(compute(i, part))))

            return part + 1, self._replicas.each(added)

        # A loop can't carry the `None` of a weight that has no gradient.
        sums = repeat(1, self._net.parts, body, [_present(terms) for terms in first])
        return [
            [None if term is None else next(summed) for term in terms]
            for terms, summed in zip(first, map(iter, sums), strict=True)
        ]

    def _compute(self, rows: Rows, step: Any, part: Any, totals: list[Any]) -> list[Any]:
        """One part's term of the loss, then of each gradient. It also updates the metrics."""
        total = loss.replayer(totals) if self._looks_ahead else self._replicas.sum
        with self._parts.one(rows, step, part, total) as (share, batch):
            if self._net.uses_xla:
                with self._replicas.alone(self._net.everything, self._replicas.index):
                    value, found = tf.function(
                        lambda: self._differentiate(share, batch), jit_compile=True, autograph=False
                    )()
            else:
                value, found = self._differentiate(share, batch)
        terms = [
            loss.reported(value, share),
            *map(gradients.with_static_shape, found, self._weights),
        ]
        if self._parts.guarded:
            return [None if term is None else zero_unless(share.rows > 0, term) for term in terms]
        return terms

    def _differentiate(self, share: loss.Microbatch, batch: Batch) -> tuple[Any, list[Any]]:
        with tf.GradientTape(watch_accessed_variables=self._training) as tape:
            predictions, value = self._forward(share, batch)
            if self._weights:
                scaled = self._net.program.optimizer.scale_loss(loss.objective(value, share))
        found = tape.gradient(scaled, self._weights) if self._weights else []
        self._measure(share, batch, predictions)
        return value, found

    def _forward(self, share: loss.Microbatch, batch: Batch) -> tuple[Any, Any]:
        if self._loss_fn:
            return None, custom.mean_loss(self._net.program, self._loss_fn, share, batch)
        self._parts.reader.require_inputs()
        return loss.forward(self._net.model, share, batch.parts, training=self._training)

    def _measure(self, share: loss.Microbatch, batch: Batch, predictions: Any) -> None:
        if self._loss_fn:
            return
        model, (inputs, labels, weights) = self._net.model, batch.parts
        with loss.computing(share):
            logs = model.compute_metrics(inputs, labels, predictions, weights)
            if type(model).compute_metrics is not keras.Model.compute_metrics:
                self.unreported.update(set(logs) - set(model.get_metrics_result()))

    def _total_divisors(self, rows: Rows, step: Any) -> list[list[Any]]:
        """The global divisors of the losses, which the first part's gradient already needs.

        They come from masks and weights, so TensorFlow prunes most of this extra forward pass.
        """
        state = [
            each
            for each in self._net.variables.groups["state"].values()
            if isinstance(each, tf.Variable)
        ]

        def divisors(_: int, part: Any) -> list[Any]:
            found: list[Any] = []
            with (
                self._parts.one(rows, step, part, loss.recorder(found)) as (share, batch),
                self._parts.undone_unless(False, state),
            ):
                self._dry_run(share, batch)
            return found

        sums = self._over_parts(divisors)
        return self._replicas.each(lambda i: gradients.sum_over_replicas(self._replicas, sums[i]))

    def _count_divisors(self) -> int:
        """How many of the model's losses divide by something other than the number of rows."""
        found: list[Any] = []

        def trace(packed: Any, at: Any) -> None:
            found.clear()
            share = loss.Microbatch(at, tf.constant(1, tf.float64), loss.recorder(found))
            step = tf.cast(at, tf.int64)
            batch = Batch(
                self._parts.reader, (packed, at, at, at + 1), at, at, step, training=self._training
            )
            self._replicas.each(lambda _: self._dry_run(share, batch))

        if self._net.eager:
            return 1  # The model may not be traceable, and an extra pass is only slower.
        signature = self._parts.reader.signature, tf.TensorSpec((), tf.int32)
        tf.function(trace, autograph=False).get_concrete_function(*signature)
        return len(found)

    def _dry_run(self, share: loss.Microbatch, batch: Batch) -> None:
        with self._net.dry():
            # A `Loss` may serve as a metric too.
            self._measure(share, batch, self._forward(share, batch)[0])


def _present(terms: list[Any]) -> list[Any]:
    return [term for term in terms if term is not None]
