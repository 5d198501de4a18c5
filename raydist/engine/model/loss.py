"""Makes the losses of the micro-batches of a global batch add up to the loss of the whole.

The global loss is the sum of `share * loss`, where `share` is a micro-batch's fraction of
the rows. That is already so for a mean over rows and for a penalty on weights. A Keras `Loss`
that divides by something else (unmasked values, sample weights, nothing) is rescaled here until
it is so too. The model's `compute_loss` therefore runs as written, overridden or not.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import keras
import tensorflow as tf

from raydist.engine.compat import keras_compat
from raydist.engine.types import Function, KerasBatch, KerasModel, Nest, Tensor

Total = Callable[[Tensor], Tensor]

_current = threading.local()


@dataclass
class Microbatch:
    """The rows of a global batch that one replica computes at once.

    Attributes:
        rows: How many real rows it has.
        share: Their fraction of the global batch.
        total: Given a loss's divisor here, returns its sum over all micro-batches.
        as_term: Have each Keras `Loss` give its term of the global loss: times `share`.
        real: If some of its rows are padding, which ones are not.
        as_mean: Given a metric and the number that it is fed, returns that as a mean over rows.
        output_weight: Its weight in the loss that is reported for each output, if not `rows`.
        couples_rows: Set if a loss gave one value for the batch, and none for each row.
    """

    rows: Tensor
    share: Tensor
    total: Total
    as_term: bool = False
    real: Tensor = None
    as_mean: Callable[[object, Tensor], Tensor] | None = None
    output_weight: Tensor = None
    couples_rows: bool = False


def forward(
    model: KerasModel, microbatch: Microbatch, batch: KerasBatch, *, training: bool
) -> tuple[Nest, Tensor]:
    """The model's predictions, and its loss before that is weighed by the share."""
    inputs, labels, weights = batch
    with computing(microbatch):
        predictions = keras_compat.call(model, inputs, training=training)
        arguments = inputs, labels, predictions, weights
        loss = keras_compat.compute_loss(model, *arguments, training=training)
    return predictions, tf.convert_to_tensor(loss)


def by_row(factors: Tensor, values: Tensor) -> Tensor:
    """Each row of `values` times its factor."""
    shape = [-1] + [1] * (values.shape.rank - 1)
    return tf.reshape(tf.cast(factors, values.dtype), shape) * values


def unpadded(microbatch: Microbatch, values: Tensor) -> Tensor:
    """Zero on padding, and on other rows scaled so that a mean is that of the real ones."""
    if microbatch.real is None:
        return values
    rows = tf.cast(tf.maximum(microbatch.rows, 1), values.dtype)
    real = microbatch.real
    return by_row(real, values) * (tf.cast(tf.size(real), values.dtype) / rows)


def objective(loss: Tensor, microbatch: Microbatch) -> Tensor:
    """What to differentiate. Keras sums a loss that was left unreduced."""
    return tf.reduce_sum(loss) if loss.shape.rank else loss * tf.cast(microbatch.share, loss.dtype)


def reported(loss: Tensor, microbatch: Microbatch) -> Tensor:
    """A micro-batch's term of the reported loss. Keras averages a loss that was left unreduced."""
    return tf.cast(tf.reduce_mean(loss), tf.float64) * microbatch.share


@contextlib.contextmanager
def computing(microbatch: Microbatch) -> Iterator[None]:
    keras_compat.patch_loss_reduction(_reduce, current_microbatch)
    before, _current.microbatch = current_microbatch(), microbatch
    try:
        yield
    finally:
        _current.microbatch = before


def of_rows(
    rows: Tensor, share: Tensor = 1.0, total: Total = lambda divisor: divisor
) -> Microbatch:
    """By default it is the whole batch."""
    return Microbatch(tf.cast(rows, tf.int32), tf.convert_to_tensor(share, tf.float64), total)


def recorder(found: list[Tensor]) -> Total:
    """A `Total` that notes each divisor."""

    def record(divisor: Tensor) -> Tensor:
        found.append(divisor)
        return divisor

    return record


def replayer(totals: Sequence[Tensor]) -> Total:
    """A `Total` that answers with sums that are known already."""
    pending = iter(totals)
    return lambda _: next(pending)


def current_microbatch() -> Microbatch | None:
    return getattr(_current, "microbatch", None)


def _reduce(
    original: Function,
    values: Tensor,
    sample_weight: Tensor = None,
    mask: Tensor = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: str | None = None,
) -> Tensor:
    microbatch: Microbatch = _current.microbatch
    rank = len(values.shape)
    if sample_weight is not None and len(sample_weight.shape) == 1 and rank > 1:
        # Keras would line a row's weight up with the last axis, whose size depends on the cut.
        sample_weight = tf.reshape(sample_weight, [-1] + [1] * (rank - 1))
    if microbatch.real is not None and rank:
        # Padding leaves the divisor by way of whatever that is made of.
        if mask is not None:
            mask = tf.cast(by_row(microbatch.real, tf.cast(mask, values.dtype)), tf.bool)
        elif reduction == "sum":
            values = by_row(microbatch.real, values)
        elif reduction == "mean_with_sample_weight" and sample_weight is not None:
            sample_weight = by_row(microbatch.real, sample_weight)
        else:
            values = unpadded(microbatch, values)
    value = original(values, sample_weight, mask, reduction, dtype)
    if rank == 0:
        microbatch.couples_rows = True
    elif reduction == "sum":
        value *= tf.cast(tf.math.reciprocal_no_nan(microbatch.share), value.dtype)
    elif (divisor := _divisor(sample_weight, mask, reduction)) is not None:
        divisor = tf.stop_gradient(tf.where(microbatch.rows > 0, divisor, tf.zeros_like(divisor)))
        scale = tf.math.divide_no_nan(divisor, microbatch.total(divisor) * microbatch.share)
        value *= tf.cast(scale, value.dtype)
    if microbatch.as_term and not value.shape.rank:
        value *= tf.cast(microbatch.share, value.dtype)
    return value


def _divisor(sample_weight: Tensor, mask: Tensor, reduction: str | None) -> Tensor:
    """What Keras divided the loss by, or `None` if that goes with the number of rows."""
    if reduction == "mean_with_sample_weight":
        counted = keras_compat.apply_mask(sample_weight, mask, keras.config.floatx(), reduction)
    elif reduction in ("mean", "sum_over_batch_size"):
        counted = mask
    else:
        counted = None
    return None if counted is None else tf.reduce_sum(tf.cast(counted, tf.float64))
