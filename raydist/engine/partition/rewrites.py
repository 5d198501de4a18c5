"""Replaces a few patterns of TensorFlow's with nodes that take fewer collectives or passes."""

import dataclasses

from raydist.engine.partition.graph import Graph, Node, Value, like
from raydist.engine.partition.rules import local_ops

Replacements = dict[Node, list[Node]]
_KEEP_ZEROS = ("Reshape", "BroadcastTo", "RealDiv", "Mul", "Neg")


def rewrite(graph: Graph) -> None:
    for each in list(graph.graphs()):
        nodes = set(each.nodes)
        changes = Replacements()
        for node in each.nodes:
            if node.op == "Reshape":
                changes |= _sum_to(node)
            elif node.op == "RealDiv":
                changes |= _divided_first(node)
            elif node.op == "Mean":
                changes |= _moments(node, nodes) or _residual(node)
        each.nodes = [made for node in each.nodes for made in changes.get(node, [node])]
        _drop_residuals(each)
    graph.prune()


def _made_by(value: Value, *ops: str) -> Node | None:
    return value.node if value.node and value.node.op in ops else None


def _sum_to(reshape: Node) -> Replacements:
    """With open sizes, the gradient of a broadcast finds the axes to sum only as it runs."""
    summed, shape = reshape.inputs
    total = _made_by(summed, "Sum")
    axes = total and _made_by(total.inputs[1], "BroadcastGradientArgs")
    if not (total and axes and axes.inputs[axes.outputs.index(total.inputs[1])] is shape):
        return {}
    inputs = [total.inputs[0], shape]
    return {
        reshape: [dataclasses.replace(reshape, op="sum_to", inputs=inputs, fn=local_ops.sum_to)]
    }


def _divided_first(division: Node) -> Replacements:
    """The gradient of a mean is broadcast and then divided. The other order saves a pass."""
    spread = _made_by(division.inputs[0], "BroadcastTo")
    divisor = division.inputs[1]
    if not spread or divisor.shape != ():
        return {}
    values, shape = spread.inputs
    first = dataclasses.replace(division, inputs=[values, divisor], outputs=[like(values)])
    second = dataclasses.replace(spread, inputs=[*first.outputs, shape], outputs=division.outputs)
    return {division: [first, second]}


def _centre_of(deviations: Node | None, outer: Node) -> Node | None:
    """Returns the mean that a node takes from its values, if `outer` is over the same axes."""
    mean = deviations and _made_by(deviations.inputs[1], "Mean", "moments")
    if not (deviations and mean and mean.inputs[0] is deviations.inputs[0]):
        return None
    axes = [_made_by(node.inputs[1], "Const") for node in (mean, outer)]
    is_same = axes[0] and axes[1] and axes[0].attrs["value"] == axes[1].attrs["value"]
    is_kept = mean.attrs["keep_dims"] and outer.attrs["keep_dims"]
    is_first = mean.outputs[0] is deviations.inputs[1]
    return mean if is_same and is_kept and is_first and mean.outputs[0].dtype.is_floating else None


def _moments(variance: Node, nodes: set[Node]) -> Replacements:
    """`tf.nn.moments` takes the mean and then the variance, which would be two collectives."""
    squares = _made_by(variance.inputs[0], "SquaredDifference", "Square")
    is_direct = not squares or squares.op == "SquaredDifference"
    mean = _centre_of(squares if is_direct else _made_by(squares.inputs[0], "Sub"), variance)  # type: ignore[union-attr]
    # Sums in half precision would be too coarse.
    if not mean or mean.op != "Mean" or mean not in nodes or mean.outputs[0].dtype.size < 4:
        return {}
    outputs = [*mean.outputs, *variance.outputs]
    both = dataclasses.replace(mean, op="moments", outputs=outputs, fn=local_ops.whole_moments)
    return {mean: [both], variance: []}


def _residual(outer: Node) -> Replacements:
    """It also takes the mean of the deviations, which is zero but for rounding."""
    mean = _centre_of(_made_by(outer.inputs[0], "Sub"), outer)
    if not mean or mean.op != "moments":
        return {}
    changes = {"op": "residual", "inputs": mean.outputs[:1], "fn": local_ops.residual}
    return {outer: [dataclasses.replace(outer, **changes)]}  # type: ignore[arg-type]


def _drop_residuals(graph: Graph) -> None:
    """The gradient through a residual is a tensor of zeros, as large as the values."""
    zeros: set[Value] = set()
    for node in graph.nodes:
        factors = node.inputs[: 2 if node.op == "Mul" else 1]
        if node.op == "residual" or (node.op in _KEEP_ZEROS and not zeros.isdisjoint(factors)):
            zeros.update(node.outputs)
        elif node.op == "AddN" and not zeros.isdisjoint(node.inputs):
            node.inputs = [each for each in node.inputs if each not in zeros] or node.inputs
            node.fn = local_ops.add_all
