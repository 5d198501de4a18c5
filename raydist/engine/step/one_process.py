"""Defines a step as one process takes it, on a whole batch. Nothing here knows of replicas."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from raydist.engine.compat import keras_compat
from raydist.engine.model import metrics
from raydist.engine.model.resolved import ResolvedSpec, as_python, unique
from raydist.engine.model.variables import Variables
from raydist.engine.step import calls
from raydist.engine.step.batch import Batch
from raydist.engine.types import Nest, Optimizer, Tensor
from raydist.errors import ModelError


@dataclasses.dataclass
class StepOutputs:
    """Holds a step's results by name.

    Attributes:
        means: The scalars that are reported as their mean over the steps, such as the loss.
        lasts: The values that are reported from the last step, such as the metrics' results.
    """

    means: dict[str, Tensor]
    lasts: dict[str, Tensor]


def step_of(resolved: ResolvedSpec, training: bool) -> Callable[[Batch], StepOutputs]:
    """Returns the step function: a `ModelSpec`'s, the model's own, or the default one.

    It calls each optimizer's `apply`, as it would in Keras.
    """
    if resolved.custom_step(training=training):
        return functools.partial(_custom_step, resolved)
    if resolved.has_own_step(training=training):
        return functools.partial(_models_step, resolved)
    return functools.partial(_default_step, resolved)


def _custom_step(resolved: ResolvedSpec, batch: Batch) -> StepOutputs:
    """Calls a `ModelSpec`'s `train_step` or `eval_step`."""

    def apply(optimizer: Optimizer, *arguments: Nest) -> None:
        calls.check_listed(resolved, optimizer)
        optimizer.apply(*arguments)

    step = resolved.custom_step(training=batch.training)
    assert step
    with calls.handling(apply=apply if batch.training else None):
        returned = as_python(step, eager=tf.executing_eagerly())(batch)
    return StepOutputs(calls.scalars(returned), metrics.results(resolved, training=batch.training))


def _models_step(resolved: ResolvedSpec, batch: Batch) -> StepOutputs:
    """Calls a model's override of Keras's `train_step` or `test_step`."""
    model = resolved.model
    step = model.train_step if batch.training else model.test_step
    returned = as_python(step, eager=tf.executing_eagerly())(batch.element)
    if not isinstance(returned, Mapping):
        raise ModelError(f"{step.__name__} must return a dict of results; got {returned!r:.80}.")
    return StepOutputs({}, _as_keras_reports(resolved, returned))


def _default_step(resolved: ResolvedSpec, batch: Batch) -> StepOutputs:
    """Does what Keras's own step does, with the compiled loss or a `ModelSpec`'s `loss_fn`."""
    model = resolved.model
    optimizer = resolved.optimizer
    training = batch.training
    weights = Variables(resolved).trainable if training else []
    with tf.GradientTape(watch_accessed_variables=training) as tape:
        if resolved.spec.loss_fn:
            loss = _mean_loss(resolved, batch)
        else:
            predictions = keras_compat.call(model, batch.inputs, training=training)
            scored = batch.inputs, batch.labels, predictions, batch.tensors[2]
            with keras_compat.row_weights_on_first_axis():
                loss = keras_compat.compute_loss(model, *scored, training=training)
            loss = tf.convert_to_tensor(loss)
        scaled = optimizer.scale_loss(loss) if weights else None
    if resolved.is_live:
        keras_compat.loss_tracker(model).update_state(loss, sample_weight=batch.global_size)
    if weights:
        optimizer.apply_gradients(zip(tape.gradient(scaled, weights), weights, strict=True))
    lasts = {}
    if not resolved.spec.loss_fn:
        lasts = _as_keras_reports(resolved, model.compute_metrics(*scored))
        if not resolved.is_live and metrics.has_only_keras_tracker(model):
            lasts.pop("loss", None)
    lasts |= metrics.results(resolved, training=training, compiled=False)
    return StepOutputs({"loss": tf.reduce_mean(tf.cast(loss, tf.float64))}, lasts)


def _as_keras_reports(resolved: ResolvedSpec, returned: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns a step's results, flattened, as Keras would log them.

    If they have exactly the names of the model's metrics, Keras logs those metrics instead.
    """
    found = dict(_flat(returned))
    results = resolved.model.get_metrics_result()
    calls.check_names(found)
    return dict(results) if set(found) == set(results) else found


def _flat(results: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in results.items():
        if isinstance(value, Mapping):
            yield from _flat(value)
        elif value is not None:
            yield name, value


def _mean_loss(resolved: ResolvedSpec, batch: Batch) -> Tensor:
    """Returns the mean of the `loss_fn`'s losses, plus the layers' own losses."""
    losses, counts = row_losses(resolved, batch)
    if counts is None:
        value = tf.reduce_mean(losses)
    else:
        count = tf.stop_gradient(tf.reduce_sum(tf.cast(counts, tf.float64)))
        value = tf.math.divide_no_nan(tf.reduce_sum(losses), tf.cast(count, losses.dtype))
    added = [term for root in unique(resolved.roots) for term in root.losses]
    return value + sum(tf.cast(tf.reduce_sum(term), value.dtype) for term in added)


def row_losses(resolved: ResolvedSpec, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """Calls the `loss_fn`. Returns its losses times the sample weights, and its counts if any."""
    assert resolved.spec.loss_fn
    returned = as_python(resolved.spec.loss_fn, eager=tf.executing_eagerly())(batch)
    losses, counts = returned if isinstance(returned, tuple) else (returned, None)
    if losses is None or tf.convert_to_tensor(losses).shape.rank == 0:
        raise ModelError(
            "loss_fn must return a loss for each row, or (losses, counts), which raydist weighs "
            f"and averages; got {'None' if losses is None else 'one number'}. Leave out the mean, "
            "or give a Keras loss reduction=None."
        )
    losses = tf.convert_to_tensor(losses)
    if losses.dtype.size < 4:
        losses = tf.cast(losses, tf.float32)
    return losses * _row_weights(batch, losses), counts


def _row_weights(batch: Batch, losses: Tensor) -> Tensor:
    """Returns the sample weights shaped to broadcast to `losses`, or 1 if none are to apply."""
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
