"""Finds what in a model would count the rows that a TPU's batch is padded with."""

import keras
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.compat import keras_compat
from raydist.engine.compat.keras_compat import overrides
from raydist.engine.inputs.batches import rows_in
from raydist.engine.model import loss
from raydist.engine.model.built import BuiltModel


def changed_by(built: BuiltModel, *, training: bool) -> list[str]:
    """A custom step has `batch.weights` to leave them out."""
    resolved, model, batch = built.resolved, built.model, built.example.batch
    found = [f"the batch norm {layer.name}" for layer in resolved.batch_norms if training]
    if built.splitting_of(training=training).losses:
        found.append("a loss that couples rows")
    if not resolved.custom_step(training=training):
        found += [
            f"the metrics of {layer.name}"
            for layer in resolved.layers
            if keras_compat.own_metrics(layer) and not isinstance(layer, keras.Model)
        ]
    if resolved.uses_compiled_loss(training=training):
        found += [
            f"the metric {metric.name}"
            for metric in keras_compat.compiled_metrics(model)
            if not keras_compat.honours_row_weights(metric)
        ]
    if resolved.has_own_step(training=training):
        return [*found, "the means in the model's own step"]
    if model is None or batch[0] is None:
        return found
    # Outside any replica, synchronized batch norm sums nothing.
    with copies.alone(built.all_variables, 0):
        added = []
        for rows in (slice(None), slice(1)):
            with built.stateless():
                inputs = tf.nest.map_structure(lambda x: x[rows], batch[0])  # noqa: B023
                keras_compat.call(model, inputs, training=training)
                added.append(sum(float(tf.reduce_sum(term)) for term in model.losses))
        if added[0] != added[1]:
            found.append("an add_loss term or an activity regularizer")
        if resolved.uses_compiled_loss(training=training):
            whole = loss.of_rows(rows_in(batch))
            with built.stateless():
                is_unreduced = loss.forward(model, whole, batch, training=False)[1].shape.rank
            if overrides(model, "compute_loss") or whole.couples_rows or is_unreduced:
                found.append("a loss that Keras doesn't reduce over rows")
    return found
