"""Traces an optimizer's update, to find each weight's slots and whether they can be sharded."""

import collections
import dataclasses
from collections.abc import Sequence

import keras
import tensorflow as tf

from raydist.engine.compat import optimizer_compat, tf_compat, variable_compat
from raydist.engine.types import Optimizer, Variable
from raydist.util import checks

# Tracing takes 30 ms for each variable, so these known optimizers are not traced.
ELEMENTWISE = (
    *("SGD", "Adam", "AdamW", "Adamax", "Nadam", "RMSprop", "Adagrad", "Adadelta", "Ftrl", "Lion"),
    "ScheduleFreeAdamW",
)
_ELEMENTWISE_OPS = {
    *("Placeholder", "ReadVariableOp", "Identity", "StopGradient", "NoOp", "Cast", "SelectV2"),
    *("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"),
    *("AddN", "AddV2", "Sub", "Mul", "MulNoNan", "RealDiv", "DivNoNan", "Reciprocal", "Neg", "Abs"),
    *("Pow", "Square", "SquaredDifference", "Sqrt", "Rsqrt", "Exp", "Expm1", "Log", "Log1p", "Erf"),
    *("Sign", "Floor", "Ceil", "Round", "Maximum", "Minimum", "ClipByValue", "Atan", "Atan2"),
    *("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "IsFinite", "IsInf", "IsNan"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
    *("LogicalAnd", "LogicalOr", "LogicalNot"),
}


class NotShardableError(Exception):
    """Signals an optimizer that can't update two variables on two different replicas."""


@dataclasses.dataclass
class WeightUpdate:
    """Describes how an optimizer updates one weight.

    Attributes:
        is_elementwise: Whether each value is updated by itself, and alike in any shape.
    """

    weight: Variable
    slots: list[Variable]
    is_elementwise: bool


@dataclasses.dataclass
class _TracedUpdate:
    """Holds the variables and ops of a traced update.

    `ops` is `None` unless all are elementwise.
    """

    used: list[Variable]
    written: list[Variable]
    ops: list[object] | None


def has_effects(optimizer: Optimizer, weights: Sequence[Variable]) -> bool:
    """Returns whether an update draws random numbers, calls Python or writes to other variables.

    Those must happen as in one process, so such an update is part of the step's own graph.
    """
    if not optimizer.built or optimizer_compat.uses_only_keras(optimizer, weights):
        return False
    placeholders = _Placeholders([*weights, *optimizer.variables], set(), tf.TensorShape(None))
    proxies = [
        variable_compat.proxy(weight, stored, constrained=True)
        for weight, stored in zip(weights, placeholders.stored, strict=False)
    ]
    function = tf.function(lambda grads: type(optimizer).apply(optimizer, grads, proxies))
    specs = [tf.TensorSpec(each.shape, each.dtype) for each in proxies]
    with (
        tf.init_scope(),
        variable_compat.shown_as(optimizer.variables, placeholders.stored[len(weights) :]),
        tf_compat.no_strategy(),
    ):
        optimizer_compat.leave_strategy(optimizer)
        try:
            concrete = function.get_concrete_function(specs)
        except Exception:
            # The update itself will say why.
            return False
    graph = concrete.graph.as_graph_def()
    own = set(map(id, placeholders.stored))
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    # A random op has a `seed2`, and a call of Python a `token`.
    if any("seed2" in node.attr or "token" in node.attr for node in nodes):
        return True
    return any(id(each) not in own for each in tf_compat.written_variables(concrete))


def updates(optimizer: Optimizer) -> list[WeightUpdate]:
    """Returns how the optimizer updates each weight, or raises if it can't be sharded."""
    for part in optimizer_compat.parts(optimizer):
        if names := optimizer_compat.overridden(part):
            raise NotShardableError(f"{type(part).__name__} overrides {checks.listed(names)}")
    if has_effects(optimizer, optimizer_compat.weights_of(optimizer)):
        raise NotShardableError(
            "its update draws random numbers, calls Python or writes to other variables"
        )
    found = []
    for leaf in filter(lambda leaf: leaf.built, optimizer_compat.leaves(optimizer)):
        kind = type(leaf).__name__
        is_known = kind in ELEMENTWISE and type(leaf) is getattr(keras.optimizers, kind, None)
        if is_known and "update_step" not in vars(leaf):
            listed = zip(
                optimizer_compat.weights_of(leaf), optimizer_compat.listed_slots(leaf), strict=True
            )
            found += [WeightUpdate(weight, slots, True) for weight, slots in listed]
        else:
            found += traced(leaf)
    return found


def traced(leaf: Optimizer) -> list[WeightUpdate]:
    """Returns how a leaf optimizer updates each weight, as found by tracing its `update_step`."""
    weights = optimizer_compat.weights_of(leaf)
    own = set(map(id, leaf.variables))
    try:
        traces = [_trace(leaf, weight, [], weight.shape) for weight in weights]
    except Exception as error:
        raise NotShardableError(
            f"its update_step can't be traced: {str(error).strip()[:120]}"
        ) from None
    users = collections.Counter(id(each) for trace in traces for each in trace.used)
    averages = [average for _, average in optimizer_compat.moving_averages(leaf)]
    found = []
    for at, (weight, trace) in enumerate(zip(weights, traces, strict=True)):
        slots = [each for each in trace.written if id(each) in own and users[id(each)] == 1]
        kept = set(map(id, [weight, *slots]))
        if shared := [each for each in trace.written if id(each) not in kept]:
            raise NotShardableError(
                f"its update_step writes to {shared[0].name!r} for any variable"
            )
        is_elementwise = bool(trace.ops) and all(each.shape == weight.shape for each in slots)
        is_elementwise = is_elementwise and _is_alike_in_parts(leaf, weight, slots, trace)
        slots += averages[at : at + 1] + optimizer_compat.accumulators(leaf)[at : at + 1]
        found.append(WeightUpdate(weight, slots, is_elementwise))
    return found


def _is_alike_in_parts(
    leaf: Optimizer, weight: Variable, slots: Sequence[Variable], whole: _TracedUpdate
) -> bool:
    """Returns whether the update of a small shard has the same ops as that of the whole weight.

    Python may read a variable's shape, which leaves no op behind.
    """
    rows = 3 if weight.shape[:1] == [2] else 2
    shape = [rows, *weight.shape[1:]] if variable_compat.storage_of(weight) else [rows]
    try:
        return _trace(leaf, weight, slots, shape).ops == whole.ops
    except Exception:
        return False


def _trace(
    leaf: Optimizer, weight: Variable, slots: Sequence[Variable], shape: Sequence[int]
) -> _TracedUpdate:
    """Traces one weight's update on placeholders. The weight and these slots get this `shape`."""
    reshaped = set(map(id, [weight, *slots]))
    variables = [weight, *leaf.variables]
    placeholders = _Placeholders(variables, reshaped, tf.TensorShape(shape))

    def update(gradient: tf.Tensor, rate: tf.Tensor) -> None:
        leaf.update_step(gradient, placeholders.stored[0], rate)

    specs = (
        tf.TensorSpec(shape, placeholders.stored[0].dtype),
        tf.TensorSpec((), keras.config.floatx()),
    )
    with variable_compat.shown_as(variables[1:], placeholders.stored[1:]), tf_compat.no_strategy():
        function = tf.function(tf_compat.with_autograph(update), autograph=False)
        concrete = function.get_concrete_function(*specs)
    used = concrete.graph.variables
    written = tf_compat.written_variables(concrete)
    return _TracedUpdate(
        placeholders.real(used), placeholders.real(written), _ops(concrete.graph, shape)
    )


class _Placeholders:
    """Holds a placeholder for each variable, which takes no memory.

    Those whose ids are in `reshaped` get `shape`.
    """

    def __init__(
        self, variables: list[Variable], reshaped: set[int], shape: tf.TensorShape
    ) -> None:
        self.stored = [
            variable_compat.like(each, shape if id(each) in reshaped else each.shape, "CPU:0")
            for each in variables
        ]
        self._real = dict(zip(map(id, self.stored), variables, strict=True))

    def real(self, stored: Sequence[tf.Variable]) -> list[Variable]:
        """Returns the variable that each placeholder replaces. Other variables stay as they are."""
        return [self._real.get(id(each), each) for each in stored]


def _ops(graph: tf.Graph, shape: Sequence[int]) -> list[object] | None:
    """Returns the graph's ops in a form to compare, or `None` unless all are elementwise."""
    found: list[object] = []
    for op in graph.get_operations():
        tensors = [each for each in (*op.inputs, *op.outputs) if each.dtype != tf.resource]
        has_handle = len(tensors) < len(op.inputs) + len(op.outputs)
        if op.type in _ELEMENTWISE_OPS:
            if any(each.shape not in ([], shape) for each in tensors):
                return None
        elif has_handle or any(each.shape != [] for each in tensors):
            return None
        found.append((op.type, op.get_attr("value") if op.type == "Const" else None))
    return found
