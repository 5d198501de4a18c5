"""The forward pass of the built-in step: a compiled model's loss and metrics, or a `loss_fn`."""

import keras
import tensorflow as tf

from raydist.engine.comm import gradients
from raydist.engine.model import loss
from raydist.engine.model.built import BuiltModel
from raydist.engine.model.loss import Microbatch
from raydist.engine.model.resolved import ResolvedSpec, as_python, unique
from raydist.engine.step.batch import Batch
from raydist.engine.types import Nest, Tensor
from raydist.errors import ModelError
from raydist.spec import StepFn


class Forward:
    """A model's forward pass on one micro-batch.

    Attributes:
        unreported: As in `Step`.
    """

    def __init__(self, built: BuiltModel, training: bool, *, eager: bool) -> None:
        self._built, self._training = built, training
        loss_fn = built.resolved.spec.loss_fn
        self._loss_fn = loss_fn and as_python(loss_fn, eager=eager)
        self.unreported: set[str] = set()

    def __call__(self, microbatch: Microbatch, batch: Batch) -> tuple[Nest, Tensor]:
        """The predictions, and the loss before it is weighed by the share."""
        if self._loss_fn:
            return None, _mean_loss(self._built.resolved, self._loss_fn, microbatch, batch)
        arguments = batch.inputs, batch.labels, batch.tensors[2]
        return loss.forward(self._built.model, microbatch, arguments, training=self._training)

    def measure(self, microbatch: Microbatch, batch: Batch, predictions: Nest) -> None:
        """Updates the metrics."""
        if self._loss_fn:
            return
        model, (inputs, labels, weights) = self._built.model, batch.tensors
        with loss.computing(microbatch):
            logs = model.compute_metrics(inputs, labels, predictions, weights)
            if type(model).compute_metrics is not keras.Model.compute_metrics:
                self.unreported.update(set(logs) - set(model.get_metrics_result()))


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
