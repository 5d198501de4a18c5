"""Finds what in a model depends on how a batch is cut, so that the user can be told once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from raydist import checks
from raydist.engine.comm import copies
from raydist.engine.compat import keras_compat
from raydist.engine.compat.keras_compat import overrides
from raydist.engine.inputs.batches import cut, map_present, rows_in
from raydist.engine.model import loss
from raydist.engine.model.built import BuiltModel
from raydist.engine.types import KerasBatch, KerasModel, Layer, Tensor
from raydist.errors import ModelError


class _Terms(NamedTuple):
    """A batch's loss: in all, from `add_loss` and from Keras's losses."""

    total: float
    added: float
    compiled: float
    couples_rows: bool
    is_unreduced: bool


def find(built: BuiltModel) -> tuple[str, ...]:
    """What is inexact. A `compute_loss` that would come out wrong is refused."""
    accumulates = built.num_microbatches > 1
    if built.replicas.count == 1 and not accumulates:
        return ()
    norms = built.resolved.batch_norms
    with (
        copies.alone(built.all_variables, 0),
        built.stateless(),
        keras_compat.recording_masks(norms) as masked,
    ):
        is_compiled = built.resolved.uses_compiled_loss(training=True)
        in_loss = _probe_loss(built.model, built.example.batch) if is_compiled else []
    # Keras doesn't synchronize a batch norm that is given a mask.
    local = [n.name for n in norms if not n.synchronized or n.name in masked or accumulates]
    noisy = [layer.name for layer in built.resolved.layers if _draws_noise(layer)]
    found = []
    if local:
        fix = "" if accumulates or masked else "; synchronized=True makes it exact"
        kind = "masked batch norm" if masked else "batch norm"
        found.append(f"{kind} in {checks.listed(local, 3)} sees only its part of a batch{fix}")
    if noisy and not built.resolved.follows_keras:
        found.append(f"each part of a batch draws its own noise in {checks.listed(noisy, 3)}")
    return (*found, *in_loss)


def changed_by_padding(built: BuiltModel, *, training: bool) -> list[str]:
    """What would count rows that are only padding. A custom step has `batch.weights` for that."""
    resolved, model, batch = built.resolved, built.model, built.example.batch
    found = [f"the batch norm {layer.name}" for layer in resolved.batch_norms if training]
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
            with built.stateless():
                terms = _terms(model, [batch])
            if overrides(model, "compute_loss") or terms.couples_rows or terms.is_unreduced:
                found.append("a loss that Keras doesn't reduce over rows")
    return found


def _draws_noise(layer: Layer) -> bool:
    # Recurrent and attention layers hold a generator even with their dropout off.
    rates = [getattr(layer, name, None) for name in ("dropout", "recurrent_dropout")]
    is_off = rates[0] == 0 and not rates[1]
    return bool(keras_compat.own_seed_generators(layer)) and not is_off


def _probe_loss(model: KerasModel, batch: KerasBatch) -> list[str]:
    """Compares the loss of a batch with what two unequal micro-batches add up to."""
    if any(isinstance(leaf, tf.SparseTensor) for leaf in tf.nest.flatten(batch)):
        return []
    doubled = map_present(lambda x: tf.concat([x, x], 0), batch)
    rows = int(rows_in(batch))
    source, rows = (batch, rows) if rows > 1 else (doubled, 2)
    first = max(rows // 3, 1)
    whole = _terms(model, [source])
    split = _terms(model, [cut(source, 0, first), cut(source, first, rows)])
    narrow = any("16" in layer.compute_dtype for layer in keras_compat.all_layers(model))
    # 16-bit rounding hides a small difference, and noise all but a gross one.
    tolerance = 0.02 if narrow else 1e-4
    if _differing(whole, split, tolerance) and _terms(model, [source]) != whole:
        tolerance = 0.3
    differing = _differing(whole, split, tolerance)
    found = []
    if whole.couples_rows or "compiled" in differing:
        found.append("a loss couples the rows of a batch, and sees only its part of them")
    if "added" in differing:
        found.append("an add_loss term is not a mean over rows; a mean would be exact")
    if found or not differing:
        return found
    grows = _differing(_terms(model, [doubled]), _terms(model, [batch, batch]), tolerance)
    if grows and overrides(model, "compute_loss"):
        raise ModelError(
            f"{type(model).__name__}.compute_loss grows with the number of rows, so the parts of a "
            "batch would not add up to the whole. Return a mean over rows (keras.ops.mean), or "
            "take a sum through a keras.losses.Loss with reduction='sum'. A term that is meant to "
            "couple rows goes in a Loss or in add_loss."
        )
    return [
        "the loss is not a mean over rows; a weighted or masked mean is exact if it is a "
        "keras.losses.Loss with reduction='mean_with_sample_weight'"
    ]


def _differing(one: _Terms, other: _Terms, tolerance: float) -> list[str]:
    return [
        name
        for name, ours, theirs in zip(("total", "added", "compiled"), one, other, strict=False)
        if math.isfinite(ours) and not math.isclose(ours, theirs, rel_tol=tolerance, abs_tol=1e-6)
    ]


def _terms(
    model: KerasModel, batches: Sequence[KerasBatch], totals: Sequence[Tensor] | None = None
) -> _Terms:
    """The loss of a batch that is cut into `batches`, as a step would add it up."""
    rows = [int(rows_in(batch)) for batch in batches]
    divisors: list[list[Tensor]] = []
    sums, couples_rows = [0.0, 0.0, 0.0], False
    for batch, count in zip(batches, rows, strict=True):
        divisors.append([])
        total = loss.replayer(totals) if totals else loss.recorder(divisors[-1])
        share = count / sum(rows)
        microbatch = loss.Microbatch(tf.constant(count), tf.constant(share, tf.float64), total)
        _, value = loss.forward(model, microbatch, batch, training=False)
        terms = [
            float(tf.reduce_mean(value)),
            sum(float(tf.reduce_sum(term)) for term in model.losses),
            sum(float(tf.reduce_mean(term)) for term in microbatch.reduced),
        ]
        sums = [done + term * share for done, term in zip(sums, terms, strict=True)]
        couples_rows |= microbatch.couples_rows
    if divisors[0] and len(batches) > 1:
        return _terms(model, batches, [sum(terms) for terms in zip(*divisors, strict=True)])
    return _Terms(sums[0], sums[1], sums[2], couples_rows, value.shape.rank > 0)
