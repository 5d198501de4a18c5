"""Finds what in a model depends on how a batch is cut, so that the user can be told once."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from raydist import checks
from raydist.engine.compat import keras_compat
from raydist.engine.inputs import pipeline
from raydist.engine.model.built import BuiltModel
from raydist.engine.model.resolved import overrides
from raydist.engine.step import loss
from raydist.errors import ModelError


class _Terms(NamedTuple):
    total: float
    added: float
    compiled: float
    couples_rows: bool
    is_unreduced: bool


def find(network: BuiltModel, batch: Any) -> tuple[str, ...]:
    """The limits that apply. A `compute_loss` that would come out wrong is refused."""
    if network.slots == 1:
        return ()
    layers = network.program.layers
    norms = [
        each
        for each in layers
        if isinstance(each, keras.layers.BatchNormalization) and each.trainable
    ]
    with (
        network.replicas.alone(network.everything, 0),
        network.dry(),
        _noting_masks(norms) as masked,
    ):
        is_compiled = network.program.uses_compiled_loss(training=True)
        in_loss = _probe_loss(network.model, batch) if is_compiled else []
    local = [
        each.name
        for each in norms
        if not each.synchronized or each.name in masked or network.parts > 1
    ]
    noisy = [layer.name for layer in layers if _draws_noise(layer)]
    found = []
    if local:
        fix = "" if network.parts > 1 or masked else "; synchronized=True makes it exact"
        kind = "masked batch norm" if masked else "batch norm"
        found.append(f"{kind} in {checks.listed(local, 3)} sees only its part of a batch{fix}")
    if noisy:
        found.append(f"each part of a batch draws its own noise in {checks.listed(noisy, 3)}")
    return (*found, *in_loss)


def changed_by_padding(network: BuiltModel, *, training: bool) -> list[str]:
    """What would count rows that are only padding. A custom step has `batch.weights` for that."""
    program, model = network.program, network.model
    found = [
        f"the batch norm {layer.name}"
        for layer in program.layers
        if training and isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
    ]
    if not program.custom_step(training=training):
        found += [
            f"the metrics of {layer.name}"
            for layer in program.layers
            if keras_compat.own_metrics(layer) and not isinstance(layer, keras.Model)
        ]
    if program.uses_compiled_loss(training=training):
        found += [
            f"the metric {metric.name}"
            for metric in keras_compat.compiled_metrics(model)
            if not keras_compat.honours_row_weights(metric)
        ]
    if model is None or network.example[0] is None:
        return found
    # Outside any replica, synchronized batch norm sums nothing.
    with network.replicas.alone(network.everything, 0):
        added = []
        for rows in (slice(None), slice(1)):
            with network.dry():
                inputs = tf.nest.map_structure(lambda x: x[rows], network.example[0])  # noqa: B023
                keras_compat.call(model, inputs, training=training)
                added.append(sum(float(tf.reduce_sum(each)) for each in model.losses))
        if added[0] != added[1]:
            found.append("an add_loss term or an activity regularizer")
        if program.uses_compiled_loss(training=training):
            with network.dry():
                terms = _terms(model, [network.example])
            if overrides(model, "compute_loss") or terms.couples_rows or terms.is_unreduced:
                found.append("a loss that Keras doesn't reduce over rows")
    return found


@contextlib.contextmanager
def _noting_masks(layers: Sequence[Any]) -> Iterator[set[str]]:
    """Keras doesn't synchronize a batch norm that is given a mask."""
    masked: set[str] = set()

    def watch(layer: Any, call: Any) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("mask") is not None:
                masked.add(layer.name)
            return call(*args, **kwargs)

        return watched

    calls = [layer.call for layer in layers]
    for layer, call in zip(layers, calls, strict=True):
        vars(layer)["call"] = watch(layer, call)
    try:
        yield masked
    finally:
        for layer in layers:
            del vars(layer)["call"]


def _draws_noise(layer: Any) -> bool:
    # Recurrent and attention layers hold a generator even with their dropout off.
    rates = [getattr(layer, name, None) for name in ("dropout", "recurrent_dropout")]
    is_off = rates[0] == 0 and not rates[1]
    return bool(keras_compat.own_seed_generators(layer)) and not is_off


def _probe_loss(model: Any, batch: Any) -> list[str]:
    """Compares the loss of a batch with what two unequal parts of it add up to."""
    if any(isinstance(each, tf.SparseTensor) for each in tf.nest.flatten(batch)):
        return []
    doubled = tf.nest.map_structure(lambda x: None if x is None else tf.concat([x, x], 0), batch)
    rows = int(pipeline.rows_in(batch))
    source, rows = (batch, rows) if rows > 1 else (doubled, 2)
    first = max(rows // 3, 1)
    whole = _terms(model, [source])
    parts = _terms(model, [pipeline.cut(source, 0, first), pipeline.cut(source, first, rows)])
    narrow = any("16" in layer.compute_dtype for layer in keras_compat.all_layers(model))
    # 16-bit rounding hides a small difference, and noise all but a gross one.
    tolerance = 0.02 if narrow else 1e-4
    if _differing(whole, parts, tolerance) and _terms(model, [source]) != whole:
        tolerance = 0.3
    differing = _differing(whole, parts, tolerance)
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


def _terms(model: Any, batches: Sequence[Any], totals: Sequence[Any] | None = None) -> _Terms:
    """The loss of a batch that is cut into `batches`, as a step would add it up."""
    rows = [int(pipeline.rows_in(batch)) for batch in batches]
    divisors: list[list[Any]] = []
    sums, couples_rows = [0.0, 0.0, 0.0], False
    for batch, count in zip(batches, rows, strict=True):
        divisors.append([])
        total = loss.replayer(totals) if totals else loss.recorder(divisors[-1])
        part = loss.Microbatch(
            tf.constant(count), tf.constant(count / sum(rows), tf.float64), total
        )
        _, value = loss.forward(model, part, batch, training=False)
        terms = [
            float(tf.reduce_mean(value)),
            sum(float(tf.reduce_sum(each)) for each in model.losses),
            sum(float(tf.reduce_mean(each)) for each in part.reduced),
        ]
        sums = [done + term * float(part.share) for done, term in zip(sums, terms, strict=True)]
        couples_rows |= part.couples_rows
    if divisors[0] and len(batches) > 1:
        return _terms(model, batches, [sum(each) for each in zip(*divisors, strict=True)])
    return _Terms(sums[0], sums[1], sums[2], couples_rows, value.shape.rank > 0)
