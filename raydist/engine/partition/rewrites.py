"""Replaces two patterns of TensorFlow's with single nodes, which have better rules than their ops."""

import dataclasses

from raydist.engine.partition import local_ops
from raydist.engine.partition.graph import Graph, Node, Value


def rewrite(graph: Graph) -> None:
    for each in list(graph.graphs()):
        nodes = set(each.nodes)
        new: dict[Node, Node | None] = {}
        for node in each.nodes:
            if node.op == "Reshape":
                new |= _sum_to(node)
            elif node.op == "Mean":
                new |= _moments(node, nodes)
        each.nodes = [made for node in each.nodes if (made := new.get(node, node))]
    graph.prune()


def _made_by(value: Value, op: str) -> Node | None:
    return value.node if value.node and value.node.op == op else None


def _sum_to(reshape: Node) -> dict[Node, Node | None]:
    """With open sizes, the gradient of a broadcast finds the axes to sum only as it runs."""
    summed, shape = reshape.inputs
    total = _made_by(summed, "Sum")
    axes = total and _made_by(total.inputs[1], "BroadcastGradientArgs")
    if not (total and axes and axes.inputs[axes.outputs.index(total.inputs[1])] is shape):
        return {}
    inputs = [total.inputs[0], shape]
    return {reshape: dataclasses.replace(reshape, op="sum_to", inputs=inputs, fn=local_ops.sum_to)}


def _moments(variance: Node, nodes: set[Node]) -> dict[Node, Node | None]:
    """`tf.nn.moments` takes the mean and then the variance, which would be two collectives."""
    squares = _made_by(variance.inputs[0], "SquaredDifference")
    mean = squares and _made_by(squares.inputs[1], "Mean")
    if not (squares and mean and mean in nodes and mean.inputs[0] is squares.inputs[0]):
        return {}
    axes = [_made_by(node.inputs[1], "Const") for node in (mean, variance)]
    is_same = axes[0] and axes[1] and axes[0].attrs["value"] == axes[1].attrs["value"]
    is_kept = mean.attrs["keep_dims"] and variance.attrs["keep_dims"]
    if not (is_same and is_kept and mean.outputs[0].dtype.is_floating):
        return {}
    outputs = [*mean.outputs, *variance.outputs]
    both = dataclasses.replace(mean, op="moments", outputs=outputs, fn=local_ops.whole_moments)
    return {mean: both, variance: None}
