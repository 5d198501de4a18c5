"""Makes the losses of the parts of a global batch add up to the loss of the whole.

The global loss is the sum over parts of `share * loss`, where `share` is the part's fraction of
the rows. That is already so for a mean over rows and for a penalty on weights. A Keras `Loss`
that divides by something else (unmasked values, sample weights, nothing) is rescaled here until
it is so too. The model's `compute_loss` therefore runs as written, overridden or not.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.compat import keras_compat

_current = threading.local()


@dataclass
class Microbatch:
    """The rows of a global batch that one replica computes at once.

    Attributes:
        rows: How many real rows it has.
        share: Their fraction of the global batch.
        total: Given a loss's divisor on this part, returns its sum over all parts.
        as_term: Have each Keras `Loss` give this part's term of the global loss: times `share`.
        real: If some of its rows are padding, which ones are not.
        reduced: Filled in with the value of each Keras `Loss` that was called.
        couples_rows: Set if a loss gave one value for the batch, and none for each row.
    """

    rows: Any
    share: Any
    total: Callable[[Any], Any]
    as_term: bool = False
    real: Any = None
    reduced: list[Any] = field(default_factory=list)
    couples_rows: bool = False


def forward(
    model: Any, part: Microbatch, batch: tuple[Any, Any, Any], *, training: bool
) -> tuple[Any, Any]:
    """The model's predictions, and its loss before that is weighed by the part's share."""
    inputs, labels, weights = batch
    with computing(part):
        predictions = keras_compat.call(model, inputs, training=training)
        loss = keras_compat.compute_loss(
            model, inputs, labels, predictions, weights, training=training
        )
    return predictions, tf.convert_to_tensor(loss)


def by_row(factors: Any, values: Any) -> Any:
    """Each row of `values` times its factor."""
    shape = [-1] + [1] * (values.shape.rank - 1)
    return tf.reshape(tf.cast(factors, values.dtype), shape) * values


def unpadded(part: Microbatch, values: Any) -> Any:
    """Zero on padding, and on other rows scaled so that a mean is that of the real ones."""
    if part.real is None:
        return values
    rows = tf.cast(tf.maximum(part.rows, 1), values.dtype)
    return by_row(part.real, values) * (tf.cast(tf.size(part.real), values.dtype) / rows)


def objective(loss: Any, part: Microbatch) -> Any:
    """What to differentiate. Keras sums a loss that was left unreduced."""
    return tf.reduce_sum(loss) if loss.shape.rank else loss * tf.cast(part.share, loss.dtype)


def reported(loss: Any, part: Microbatch) -> Any:
    """The part's term of the reported loss. Keras averages a loss that was left unreduced."""
    return tf.cast(tf.reduce_mean(loss), tf.float64) * part.share


@contextlib.contextmanager
def computing(part: Microbatch) -> Iterator[None]:
    _install()
    _current.part = part
    try:
        yield
    finally:
        _current.part = None


def recorder(found: list[Any]) -> Callable[[Any], Any]:
    """A `Microbatch.total` that notes each divisor."""

    def record(divisor: Any) -> Any:
        found.append(divisor)
        return divisor

    return record


def replayer(totals: Sequence[Any]) -> Callable[[Any], Any]:
    """A `Microbatch.total` that answers with sums that are known already."""
    pending = iter(totals)
    return lambda _: next(pending)


def current_part() -> Microbatch | None:
    return getattr(_current, "part", None)


@functools.cache
def _install() -> None:
    keras_compat.wrap_loss_reduction(_reduce, lambda: current_part() is not None)


def _reduce(
    original: Callable[..., Any],
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    part: Microbatch = _current.part
    rank = len(values.shape)
    if sample_weight is not None and len(sample_weight.shape) == 1 and rank > 1:
        # Keras would line a row's weight up with the last axis, whose size depends on the cut.
        sample_weight = tf.reshape(sample_weight, [-1] + [1] * (rank - 1))
    if part.real is not None and rank:
        # Padding leaves the divisor by way of whatever that is made of.
        if mask is not None:
            mask = tf.cast(by_row(part.real, tf.cast(mask, values.dtype)), tf.bool)
        elif reduction == "sum":
            values = by_row(part.real, values)
        elif reduction == "mean_with_sample_weight" and sample_weight is not None:
            sample_weight = by_row(part.real, sample_weight)
        else:
            values = unpadded(part, values)
    value = original(
        values, sample_weight=sample_weight, mask=mask, reduction=reduction, dtype=dtype
    )
    if rank == 0:
        part.couples_rows = True
    elif reduction == "sum":
        value *= tf.cast(tf.math.reciprocal_no_nan(part.share), value.dtype)
    elif (divisor := _divisor(sample_weight, mask, reduction)) is not None:
        divisor = tf.stop_gradient(tf.where(part.rows > 0, divisor, tf.zeros_like(divisor)))
        value *= tf.cast(
            tf.math.divide_no_nan(divisor, part.total(divisor) * part.share), value.dtype
        )
    part.reduced.append(value)
    if part.as_term and not value.shape.rank:
        value *= tf.cast(part.share, value.dtype)
    return value


def _divisor(sample_weight: Any, mask: Any, reduction: str | None) -> Any:
    """What Keras divided the loss by, or `None` if that goes with the number of rows."""
    if reduction == "mean_with_sample_weight":
        counted = keras_compat.apply_mask(sample_weight, mask, keras.config.floatx(), reduction)
    elif reduction in ("mean", "sum_over_batch_size"):
        counted = mask
    else:
        counted = None
    return None if counted is None else tf.reduce_sum(tf.cast(counted, tf.float64))
