"""Users' own steps: `loss_fn`, `train_step`, `eval_step`, and `apply_gradients` within them."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from raydist import checks
from raydist.engine.comm import gradients
from raydist.engine.comm.replicas import zero_unless
from raydist.engine.model import variables
from raydist.engine.model.built import BuiltModel
from raydist.engine.model.resolved import ResolvedSpec, as_python
from raydist.engine.step import loss
from raydist.engine.step.batch import Batch
from raydist.engine.step.microbatches import Parts, Rows
from raydist.errors import ModelError
from raydist.spec import Step

_RESERVED = ("step", "epoch", "rows", "last_loss")
_current = threading.local()


def mean_loss(program: ResolvedSpec, loss_fn: Step, share: loss.Microbatch, batch: Batch) -> Any:
    """A `loss_fn`'s loss on one part, before that is weighed by the part's share."""
    with loss.computing(share):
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
        value = tf.reduce_mean(loss.unpadded(share, losses))
    else:
        if share.real is not None:
            losses, counts = (loss.by_row(share.real, each) for each in (losses, counts))
        count = zero_unless(
            share.rows > 0, tf.stop_gradient(tf.reduce_sum(tf.cast(counts, tf.float64)))
        )
        value = tf.math.divide_no_nan(
            tf.reduce_sum(losses), tf.cast(share.total(count) * share.share, losses.dtype)
        )
    return value + sum(
        tf.cast(tf.reduce_sum(each), value.dtype)
        for root in variables.unique(program.roots)
        for each in root.losses
    )


def _row_weights(batch: Batch, losses: Any) -> Any:
    weights = batch.parts[2]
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


class CustomStep:
    """A `train_step` or an `eval_step`, run on each replica."""

    def __init__(self, parts: Parts, step: Step, *, traced: bool) -> None:
        self._parts = parts
        self._step = as_python(step, eager=not traced)
        self.unreported: set[str] = set()

    def __call__(self, rows: Rows, step: Any) -> list[dict[str, Any]]:
        return self._parts.net.replicas.each(lambda _: self._on_replica(rows, step))

    def _on_replica(self, rows: Rows, step: Any) -> dict[str, Any]:
        parts = self._parts
        before = parts.statistics_before()
        with parts.one(rows, step, 0, parts.net.replicas.sum) as (share, batch):
            active = share.rows > 0 if parts.guarded else None
            with loss.computing(dataclasses.replace(share, as_term=True)), _stepping(parts, active):
                values = _scalars(self._step(batch))
        if before:
            parts.reduce_with_statistics(rows, [], before)
        return {
            name: each if active is None else zero_unless(active, each)
            for name, each in values.items()
        }


@contextlib.contextmanager
def _stepping(parts: Parts, active: Any) -> Iterator[None]:
    _current.step = (parts.net, active, _function()) if parts.training else None
    try:
        yield
    finally:
        _current.step = None


def _function() -> Any:
    """The function that is being traced, looking through `if` and `while`."""
    graph = tf.compat.v1.get_default_graph() if tf.inside_function() else None
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph and graph.outer_graph
    return graph


def _scalars(returned: Any) -> dict[str, Any]:
    named = (
        returned
        if isinstance(returned, Mapping)
        else {}
        if returned is None
        else {"loss": returned}
    )
    result = {}
    for name, value in named.items():
        if not isinstance(name, str) or name in _RESERVED:
            raise ModelError(
                f"A step can't name a result {name!r}. Use a string other than {checks.listed(_RESERVED)}."
            )
        if isinstance(value, list | tuple) or tf.convert_to_tensor(value).shape.rank:
            raise ModelError(
                f"A step must return a scalar or a dict of scalars, which are summed over replicas, "
                f"but {name!r} is {value!r:.80}. "
                "Return tf.reduce_sum(values * batch.weights) / batch.global_size."
            )
        result[name] = tf.cast(value, tf.float64)
    return result


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def apply_gradients(optimizer: Any, grads: Sequence[Any], weights: list[Any]) -> None:
    if getattr(_current, "step", None) is None:
        raise ModelError(
            "raydist.apply_gradients can be called only inside a ModelSpec's train_step."
        )
    net: BuiltModel
    net, active, function = _current.step
    if _function() is not function:
        raise ModelError(
            "raydist.apply_gradients can't be called inside a tf.function. The step is compiled already."
        )
    if not any(optimizer is each for each in net.program.optimizers.values()):
        raise ModelError(
            f"The optimizer {getattr(optimizer, 'name', optimizer)!r} would be left out of checkpoints. "
            "List it in the ModelSpec: optimizer=[...]."
        )
    if len(grads) != len(weights) or not all(
        isinstance(each, keras.Variable | tf.Variable) for each in weights
    ):
        raise ModelError(
            "apply_gradients takes an optimizer, a list of gradients and a list of as many variables."
        )
    if net.rehearsed is not None:
        net.rehearsed.append((optimizer, weights))
        return
    if not optimizer.built:
        raise ModelError(
            f"The optimizer {optimizer.name!r} is not built. Call its build(variables) in model_fn."
        )
    local = map(gradients.with_static_shape, grads, weights)
    muted = [
        each if each is None or active is None else zero_unless(active, each) for each in local
    ]
    net.update.apply(optimizer, net.update.reduce(muted), weights)
