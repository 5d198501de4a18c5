"""The built-in step: a loss, its gradients and one update, on any number of micro-batches."""

from collections.abc import Callable

import keras
import tensorflow as tf

from raydist.engine.comm import copies, gradients
from raydist.engine.inputs.batches import Rows, Span
from raydist.engine.model import loss
from raydist.engine.model.loss import Microbatch
from raydist.engine.model.resolved import ResolvedSpec, as_python, unique
from raydist.engine.step.batch import Batch
from raydist.engine.step.microbatches import Microbatches, repeat, undone_unless
from raydist.engine.step.update import MovingStatistics, Updater
from raydist.engine.types import Nest, Tensor
from raydist.errors import ModelError
from raydist.spec import StepFn

Terms = list[Tensor]
"""One replica's terms of some sums over a global batch."""


class DefaultStep:
    """The `Step` for a compiled model or a `loss_fn`. In evaluation it has no weights to update."""

    def __init__(self, microbatches: Microbatches, updater: Updater) -> None:
        self._microbatches, self._updater = microbatches, updater
        self._built = built = microbatches.built
        self._replicas, self._training = built.replicas, microbatches.training
        self._weights = built.trainable if self._training else []
        loss_fn = built.resolved.spec.loss_fn
        self._loss_fn = loss_fn and as_python(loss_fn, eager=built.eager)
        self.unreported: set[str] = set()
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
            grads = sums[index][1:]
            # Batch norm's statistics go along with the gradients, which saves a collective.
            summed = self._updater.all_reduce([*grads, *statistics[index].changes(rows)])
            statistics[index].apply(summed[len(grads) :])
            if grads:
                optimizer = self._built.resolved.optimizer
                self._updater.apply(optimizer, summed[: len(grads)], self._weights)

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
                compiled = tf.function(jit_compile=True, autograph=False)
                with copies.alone(self._built.all_variables):
                    value, grads = compiled(lambda: self._differentiate(microbatch, batch))()
            else:
                value, grads = self._differentiate(microbatch, batch)
        terms = [loss.reported(value, microbatch)]
        terms += map(gradients.with_static_shape, grads, self._weights)
        if self._microbatches.guarded:
            return [gradients.zero_unless(microbatch.rows > 0, term) for term in terms]
        return terms

    def _differentiate(self, microbatch: Microbatch, batch: Batch) -> tuple[Tensor, Terms]:
        with tf.GradientTape(watch_accessed_variables=self._training) as tape:
            predictions, value = self._forward(microbatch, batch)
            if self._weights:
                objective = loss.objective(value, microbatch)
                scaled = self._built.resolved.optimizer.scale_loss(objective)
        grads = tape.gradient(scaled, self._weights) if self._weights else []
        self._measure(microbatch, batch, predictions)
        return value, grads

    def _forward(self, microbatch: Microbatch, batch: Batch) -> tuple[Nest, Tensor]:
        if self._loss_fn:
            return None, _mean_loss(self._built.resolved, self._loss_fn, microbatch, batch)
        self._microbatches.reader.require_inputs()
        return loss.forward(self._built.model, microbatch, batch.tensors, training=self._training)

    def _measure(self, microbatch: Microbatch, batch: Batch, predictions: Nest) -> None:
        if self._loss_fn:
            return
        model, (inputs, labels, weights) = self._built.model, batch.tensors
        with loss.computing(microbatch):
            logs = model.compute_metrics(inputs, labels, predictions, weights)
            if type(model).compute_metrics is not keras.Model.compute_metrics:
                self.unreported.update(set(logs) - set(model.get_metrics_result()))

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
            batch = Batch(reader, packed, Span(at, at, at + 1), at, at, step, self._training)
            self._replicas.run(lambda _: self._dry_run(microbatch, batch))

        if self._built.eager:
            return 1  # The model may not be traceable, and an extra pass is only slower.
        signature = reader.signature, tf.TensorSpec((), tf.int32)
        tf.function(trace, autograph=False).get_concrete_function(*signature)
        return len(found)

    def _dry_run(self, microbatch: Microbatch, batch: Batch) -> None:
        with self._built.stateless():
            # A `Loss` may serve as a metric too.
            self._measure(microbatch, batch, self._forward(microbatch, batch)[0])


def _present(terms: Terms) -> Terms:
    return [term for term in terms if term is not None]


def _mean_loss(
    resolved: ResolvedSpec, loss_fn: StepFn, microbatch: Microbatch, batch: Batch
) -> Tensor:
    """A `loss_fn`'s loss on one micro-batch, before that is weighed by its share."""
    with loss.computing(microbatch):
        returned = loss_fn(batch)
    losses, counts = returned if isinstance(returned, tuple) else (returned, None)
    if losses is None or tf.convert_to_tensor(losses).shape.rank == 0:
        raise ModelError(
            "loss_fn must return a loss for each row, or (losses, counts), so that the parts of a "
            f"batch add up; got {'None' if losses is None else 'one number'}. Leave out the mean, "
            "or give a Keras loss reduction=None."
        )
    losses = tf.convert_to_tensor(losses)
    losses = losses if losses.dtype.size >= 4 else tf.cast(losses, tf.float32)
    losses *= _row_weights(batch, losses)
    if counts is None:
        value = tf.reduce_mean(loss.unpadded(microbatch, losses))
    else:
        if microbatch.real is not None:
            losses, counts = (loss.by_row(microbatch.real, x) for x in (losses, counts))
        count = tf.stop_gradient(tf.reduce_sum(tf.cast(counts, tf.float64)))
        divisor = microbatch.total(gradients.zero_unless(microbatch.rows > 0, count))
        divisor = tf.cast(divisor * microbatch.share, losses.dtype)
        value = tf.math.divide_no_nan(tf.reduce_sum(losses), divisor)
    added = [term for root in unique(resolved.roots) for term in root.losses]
    return value + sum(tf.cast(tf.reduce_sum(term), value.dtype) for term in added)


def _row_weights(batch: Batch, losses: Tensor) -> Tensor:
    weights = batch.tensors[2]
    if weights is None:
        return 1
    if tf.is_tensor(weights):
        weights = weights[:, 0] if weights.shape[1:] == [1] else weights
        if weights.shape.rank <= losses.shape.rank:
            extra = (None,) * (losses.shape.rank - weights.shape.rank)
            return tf.cast(weights, losses.dtype)[(..., *extra)]
    if not batch.weights_were_read:
        raise ModelError(
            "The input has weights for each position or each output, which can't be applied to "
            "loss_fn's losses. Return a loss for each position, or apply batch.weights in loss_fn."
        )
    return 1
