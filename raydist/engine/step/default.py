"""The built-in step: a loss, its gradients and one update, on any number of micro-batches."""

from collections.abc import Callable

import tensorflow as tf

from raydist.engine.comm import copies, gradients
from raydist.engine.compat import keras_compat
from raydist.engine.inputs.batches import Rows, Span, map_present
from raydist.engine.model import joining, loss
from raydist.engine.model.loss import Microbatch
from raydist.engine.step.batch import Batch
from raydist.engine.step.forward import Forward
from raydist.engine.step.microbatches import Microbatches, repeat, undone_unless
from raydist.engine.step.update import MovingStatistics, Updater
from raydist.engine.types import Nest, Tensor

Terms = list[Tensor]
"""One replica's terms of some sums over a global batch."""


class DefaultStep:
    """The `Step` for a compiled model or a `loss_fn`. In evaluation it has no weights to update."""

    def __init__(self, microbatches: Microbatches, updater: Updater) -> None:
        self._microbatches, self._updater = microbatches, updater
        self._built = built = microbatches.built
        self._replicas, self._training = built.replicas, microbatches.training
        self._weights = built.trainable if self._training else []
        self._forward = Forward(built, self._training, eager=built.eager)
        self.unreported = self._forward.unreported
        # No collective can run in the middle of such a forward pass.
        is_compiled = built.uses_xla and built.replicas.count > 1
        self._looks_ahead = built.num_microbatches > 1 or is_compiled
        self._divisors = self._count_divisors() if self._looks_ahead else 0

    def __call__(self, rows: Rows, step: Tensor) -> list[dict[str, Tensor]]:
        statistics = self._replicas.run(lambda _: MovingStatistics(self._built, self._training))
        totals = self._total_divisors(rows, step) if self._divisors else None
        sums = self._accumulate(
            lambda i, number: self._compute(rows, step, number, totals[i] if totals else [])
        )

        def update(index: int) -> None:
            optimizer, own = self._built.resolved.optimizer, statistics[index]
            # Batch norm's statistics go along with the gradients, which saves a collective.
            own.apply(
                self._updater.update(optimizer, sums[index][1:], self._weights, own.changes(rows))
            )

        if self._weights or statistics[0].variables:
            self._replicas.run(update)
        return [{"loss": terms[0]} for terms in sums]

    def _accumulate(self, compute: Callable[[int, Tensor], Terms]) -> list[Terms]:
        """For each local replica, the sums over its micro-batches of what `compute` returns."""
        first = self._replicas.run(lambda i: compute(i, 0))
        if self._built.num_microbatches == 1:
            return first

        def add(number: Tensor, sums: list[Terms]) -> list[Terms]:
            return self._replicas.run(
                lambda i: list(map(gradients.add, sums[i], _present(compute(i, number))))
            )

        # A loop can't carry the `None` of a weight that has no gradient.
        sums = repeat(1, self._built.num_microbatches, add, list(map(_present, first)))
        return [
            [None if term is None else next(summed) for term in terms]
            for terms, summed in zip(first, map(iter, sums), strict=True)
        ]

    def _compute(self, rows: Rows, step: Tensor, number: Tensor, totals: Terms) -> Terms:
        """One micro-batch's term of the loss, then of each gradient. It also updates the metrics."""
        total = loss.replayer(totals) if self._looks_ahead else self._replicas.comm.all_reduce
        with self._microbatches.cut(rows, step, number, total) as (microbatch, batch):
            if self._built.uses_xla:
                value, grads = self._compiled(microbatch, batch)
            else:
                value, grads, predictions = self._differentiate(microbatch, batch)
                self._forward.measure(microbatch, batch, predictions)
        terms = [loss.reported(value, microbatch)]
        terms += map(gradients.with_static_shape, grads, self._weights)
        if self._microbatches.guarded:
            return [gradients.zero_unless(microbatch.rows > 0, term) for term in terms]
        return terms

    def _compiled(self, microbatch: Microbatch, batch: Batch) -> tuple[Tensor, Terms]:
        """With XLA. Metrics that are gathered stay outside it."""
        gathers = self._built.splitting_of(training=self._training).metrics

        @tf.function(jit_compile=True, autograph=False)  # type: ignore[untyped-decorator]
        def compiled() -> Nest:
            value, grads, predictions = self._differentiate(microbatch, batch)
            if gathers:
                return value, grads, predictions, map_present(keras_compat.get_mask, predictions)
            self._forward.measure(microbatch, batch, predictions)
            return value, grads, None, None

        with copies.alone(self._built.all_variables), joining.apart():
            value, grads, predictions, masks = compiled()
        if gathers:
            tf.nest.map_structure(keras_compat.set_mask, predictions, masks)
            self._forward.measure(microbatch, batch, predictions)
        return value, grads

    def _differentiate(self, microbatch: Microbatch, batch: Batch) -> tuple[Tensor, Terms, Nest]:
        with tf.GradientTape(watch_accessed_variables=self._training) as tape:
            predictions, value = self._forward(microbatch, batch)
            if self._weights:
                objective = loss.objective(value, microbatch)
                scaled = self._built.resolved.optimizer.scale_loss(objective)
        grads = tape.gradient(scaled, self._weights) if self._weights else []
        return value, grads, predictions

    def _total_divisors(self, rows: Rows, step: Tensor) -> list[Terms]:
        """The global divisors of the losses, which the first gradient already needs.

        They come from masks and weights, so TensorFlow prunes most of this extra forward pass.
        """
        state = self._built.variables.groups["state"].values()
        written = [variable for variable in state if isinstance(variable, tf.Variable)]

        def divisors(_: int, number: Tensor) -> Terms:
            found: Terms = []
            cut = self._microbatches.cut(rows, step, number, loss.recorder(found))
            with cut as (microbatch, batch), undone_unless(False, written):
                self._dry_run(microbatch, batch)
            return found

        sums = self._accumulate(divisors)
        return self._replicas.run(lambda i: gradients.all_reduce(self._replicas.comm, sums[i]))

    def _count_divisors(self) -> int:
        """How many of the model's losses divide by something other than the number of rows."""
        found: Terms = []
        reader = self._microbatches.reader

        def trace(packed: Nest, at: Tensor) -> None:
            found.clear()
            microbatch = Microbatch(at, tf.constant(1, tf.float64), loss.recorder(found))
            step = tf.cast(at, tf.int64)
            batch = Batch(reader, packed, Span(at, at, at + 1), at, at, at, step, self._training)
            self._replicas.run(lambda _: self._dry_run(microbatch, batch))

        if self._built.eager:
            return 1  # The model may not be traceable, and an extra pass is only slower.
        signature = reader.signature, tf.TensorSpec((), tf.int32)
        tf.function(trace, autograph=False).get_concrete_function(*signature)
        return len(found)

    def _dry_run(self, microbatch: Microbatch, batch: Batch) -> None:
        with self._built.stateless(), joining.apart():
            # A `Loss` may serve as a metric too.
            self._forward.measure(microbatch, batch, self._forward(microbatch, batch)[0])


def _present(terms: Terms) -> Terms:
    return [term for term in terms if term is not None]
