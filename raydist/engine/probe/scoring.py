"""Finds the losses and metrics that don't split over rows, by calling each on its own.

A few real rows may hide that, as when no two share a label. So each is also tried on rows that are
repeated and scaled, on many of those, and on labels that could stand for padding.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.comm.peers import can_gather
from raydist.engine.compat import keras_compat
from raydist.engine.model import loss
from raydist.engine.model.metrics import is_summed
from raydist.engine.probe.trial import Fed
from raydist.engine.types import Array, Metric, Nest, Tensor

_TOLERANCE = 2e-5
# What the first row's label is set to, in each made-up batch.
_LABELS = (None, 0, -1, -100, 255, np.nan)
# Enough for a loss that keeps the hardest rows to leave some out.
_MANY_ROWS, _MOST_VALUES = 512, 1 << 18
Outcome = tuple[Array, Array]
"""A result on the whole batch, and what two parts of it come to."""


def can_be_gathered(fed: Fed) -> bool:
    leaves = [leaf for leaf in tf.nest.flatten(fed.arguments) if tf.is_tensor(leaf)]
    with_rows = [leaf for leaf in leaves if leaf.shape.rank]
    return bool(with_rows) and all(map(can_gather, with_rows))


def loss_gap(fed: Fed, rows: int) -> float | None:
    """How far the parts are from the whole, or `None` if the loss splits."""

    def outcome(whole: Nest, parts: Sequence[Nest], sizes: Sequence[int]) -> Outcome:
        divisors: list[Tensor] = []
        rows = sum(sizes)
        wanted = _called(fed, whole, loss.of_rows(rows, 1.0, loss.recorder(divisors)))
        values = [
            _called(fed, part, loss.of_rows(size, size / rows, loss.replayer(divisors)))
            for part, size in zip(parts, sizes, strict=True)
        ]
        got = tf.concat(values, 0) if wanted.shape.rank else np.average(values, weights=sizes)
        return _flat(wanted), _flat(got)

    labels = _LABELS[:1] if _is_kerases(fed.owner) else _LABELS
    return _gap(fed, rows, outcome, labels)


def metric_gap(metric: Metric, fed: Fed, rows: int, *, on_one_replica: bool) -> float | None:
    """Likewise. Replicas sum their states, and one replica's parts update one state in turn."""

    def outcome(whole: Nest, parts: Sequence[Nest], sizes: Sequence[int]) -> Outcome:
        metric.reset_state()
        rows = sum(sizes)
        _called(fed, whole, loss.of_rows(rows))
        wanted, states = _flat(metric.result()), []
        for at, (part, size) in enumerate(zip(parts, sizes, strict=True)):
            if not (at and on_one_replica):
                reset(metric, is_first=not at)
            _called(fed, part, loss.of_rows(size, size / rows))
            states.append(copies.read(metric.variables))
        return wanted, _flat(metric.result()) if on_one_replica else result_of(metric, states)

    try:
        return _gap(fed, rows, outcome, () if _is_kerases(metric) else _LABELS)
    finally:
        metric.reset_state()


def reset(metric: Metric, *, is_first: bool) -> None:
    """As on the first replica, or on another."""
    metric.reset_state()
    for variable in () if is_first else filter(is_summed, metric.variables):
        variable.assign(tf.zeros(variable.shape, variable.dtype))


def result_of(metric: Metric, states: Sequence[Sequence[Tensor]]) -> Array:
    """That of replicas whose copies of its variables hold these values."""
    metric.reset_state()
    for variable, values in zip(metric.variables, zip(*states, strict=True), strict=True):
        by_aggregation = {"sum": np.sum(values, axis=0), "mean": np.mean(values, axis=0)}
        variable.assign(by_aggregation.get(variable.aggregation, values[0]))
    return _flat(metric.result())


def gap_between(wanted: Array, got: Array, tolerance: float) -> float | None:
    if wanted.shape != got.shape:
        return np.inf
    if np.allclose(wanted, got, 0, tolerance * _size(wanted) + 1e-12, equal_nan=True):
        return None
    return float(np.nan_to_num(np.abs(wanted - got), nan=np.inf, posinf=np.inf).max())


def _gap(
    fed: Fed, rows: int, outcome: Callable[..., Outcome], labels: Sequence[float | None]
) -> float | None:
    has_shown, variants = False, _variants(fed.arguments, rows, labels)
    for at, (whole, rows) in enumerate(variants):
        first = max(rows // 3, 1)
        parts = [_picked(whole, rows, np.arange(*span)) for span in ((first,), (first, rows))]
        try:
            wanted, got = outcome(whole, parts, (first, rows - first))
        except Exception:
            if at:  # It may refuse rows that are made up.
                continue
            return np.inf
        if at and not np.isfinite(wanted).all():
            continue
        if (gap := gap_between(wanted, got, _TOLERANCE)) is not None:
            return gap
        has_shown |= _size(wanted) > 0
    # To gather is always right, so what gave nothing but 0 is gathered.
    return None if has_shown or not labels else 0.0


def _variants(
    arguments: Nest, given: int, labels: Sequence[float | None]
) -> Iterator[tuple[Nest, int]]:
    """Each with its number of rows."""
    yield arguments, given
    rng = np.random.default_rng(0)
    size = sum(leaf.shape.num_elements() for leaf in tf.nest.flatten(arguments) if can_gather(leaf))
    many = min(_MANY_ROWS, _MOST_VALUES * given // max(size, 1))
    cases = [(label, given) for label in labels]
    for label, rows in [*cases, (None, many)] if len(labels) > 1 and many > given else cases:
        varied = _picked(arguments, given, np.arange(rows) % (given // 2))
        args = list(varied[0])
        for at, value in enumerate(args[:2]):
            if not (can_gather(value) and len(value) == rows):
                continue
            shape, values = [rows] + [1] * (value.shape.rank - 1), value.numpy()
            if (at or len(args) == 1) and value.dtype.is_floating:
                # Probabilities stay between 0 and 1.
                values = values * rng.uniform(0.3, 0.9, shape) + rng.uniform(0, 0.1, values.shape)
            elif (
                label is not None
                and value.dtype != tf.bool
                and (value.dtype.is_floating or not np.isnan(label))
            ):
                values = np.where(np.arange(rows).reshape(shape), values, np.array(label))
            args[at] = tf.constant(values.astype(value.dtype.as_numpy_dtype))
            keras_compat.set_mask(args[at], keras_compat.get_mask(value))
        yield (tuple(args), varied[1]), rows


def _picked(arguments: Nest, rows: int, picks: Array) -> Nest:
    """Some rows of each argument. One that has another number of them is cut in proportion."""

    def picked(value: Any) -> Any:
        if not can_gather(value):
            return value
        bounds = np.arange(rows + 1) * len(value) // rows
        indices = np.concatenate([np.arange(bounds[at], bounds[at + 1]) for at in picks])
        result = tf.gather(value, indices)
        keras_compat.set_mask(result, picked(keras_compat.get_mask(value)))
        return result

    return tf.nest.map_structure(picked, arguments)


def _called(fed: Fed, arguments: Nest, microbatch: loss.Microbatch) -> Nest:
    with loss.computing(microbatch):
        return fed.call(*arguments[0], **arguments[1])


def _is_kerases(owner: object) -> bool:
    """Keras's own code hides no padding in labels, and so takes fewer trials."""
    code = type(owner), keras_compat.wrapped_function(owner) or type(owner)
    return all(str(getattr(each, "__module__", "")).startswith("keras.") for each in code)


def _flat(result: Nest) -> Array:
    leaves = keras.tree.flatten(result)
    return np.concatenate(
        [np.ravel(keras.ops.convert_to_numpy(leaf)) for leaf in leaves], dtype=float
    )


def _size(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
