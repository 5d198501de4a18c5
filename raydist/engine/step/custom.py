"""Users' own steps: `train_step`, `eval_step`, and `apply_gradients` within them."""

import dataclasses
import threading
from collections.abc import Mapping, Sequence

import tensorflow as tf

from raydist import checks
from raydist.engine.comm import gradients
from raydist.engine.inputs.batches import Rows
from raydist.engine.model import loss
from raydist.engine.model.resolved import as_python
from raydist.engine.step.batch import Batch
from raydist.engine.step.microbatches import Microbatches
from raydist.engine.step.update import MovingStatistics, Updater
from raydist.engine.types import Gradient, Graph, Nest, Optimizer, Tensor, Variable
from raydist.errors import ModelError
from raydist.spec import StepFn

_RESERVED = ("step", "epoch", "rows", "last_loss")
_current = threading.local()


class CustomStep:
    """The `Step` that runs a `ModelSpec`'s `train_step` or `eval_step` on each replica."""

    def __init__(
        self, microbatches: Microbatches, updater: Updater, step_fn: StepFn, *, traced: bool
    ) -> None:
        self._microbatches, self._updater = microbatches, updater
        self._replicas = microbatches.built.replicas
        self._step_fn = as_python(step_fn, eager=not traced)
        self.unreported: set[str] = set()

    def __call__(self, rows: Rows, step: Tensor) -> list[dict[str, Tensor]]:
        return self._replicas.run(lambda _: self._on_replica(rows, step))

    def _on_replica(self, rows: Rows, step: Tensor) -> dict[str, Tensor]:
        microbatches = self._microbatches
        statistics = MovingStatistics(microbatches.built, microbatches.training)
        with microbatches.cut(rows, step, 0, self._replicas.comm.all_reduce) as (microbatch, batch):
            active = microbatch.rows > 0 if microbatches.guarded else None
            values = call(self._step_fn, microbatch, batch, self._updater, active)
        if statistics.variables:
            statistics.apply(self._updater.all_reduce(statistics.changes(rows)))
        return {name: muted(active, value) for name, value in values.items()}


def call(
    step_fn: StepFn,
    microbatch: loss.Microbatch,
    batch: Batch,
    updater: Updater,
    active: Tensor = None,
) -> dict[str, Tensor]:
    """One micro-batch's term of each result."""
    _current.step = (updater, active, _function()) if batch.training else None
    try:
        with loss.computing(dataclasses.replace(microbatch, as_term=True)):
            return scalars(step_fn(batch))
    finally:
        _current.step = None


def muted(active: Tensor | None, value: Gradient) -> Gradient:
    return value if active is None else gradients.zero_unless(active, value)


def _function() -> Graph | None:
    """The function that is being traced, looking through `if` and `while`."""
    graph = tf.compat.v1.get_default_graph() if tf.inside_function() else None
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph and graph.outer_graph
    return graph


def scalars(returned: Nest) -> dict[str, Tensor]:
    if not isinstance(returned, Mapping):
        returned = {} if returned is None else {"loss": returned}
    result = {}
    for name, value in returned.items():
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
def apply_gradients(
    optimizer: Optimizer, grads: Sequence[Gradient], weights: list[Variable]
) -> None:
    if getattr(_current, "step", None) is None:
        raise ModelError(
            "raydist.apply_gradients can be called only inside a ModelSpec's train_step."
        )
    updater: Updater
    updater, active, function = _current.step
    if _function() is not function:
        raise ModelError(
            "raydist.apply_gradients can't be called inside a tf.function. The step is compiled already."
        )
    if not any(optimizer is known for known in updater.built.resolved.optimizers.values()):
        raise ModelError(
            f"The optimizer {getattr(optimizer, 'name', optimizer)!r} would be left out of checkpoints. "
            "List it in the ModelSpec: optimizer=[...]."
        )
    if len(grads) != len(weights) or not all(isinstance(v, Variable) for v in weights):
        raise ModelError(
            "apply_gradients takes an optimizer, a list of gradients and a list of as many variables."
        )
    if updater.recorded is not None:
        updater.recorded.append((optimizer, weights))
        return
    if not optimizer.built:
        raise ModelError(
            f"The optimizer {optimizer.name!r} is not built. Call its build(variables) in model_fn."
        )
    local = map(gradients.with_static_shape, grads, weights)
    updater.update(optimizer, [muted(active, gradient) for gradient in local], weights)
