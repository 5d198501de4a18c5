"""Replaces a few of TensorFlow's ops and patterns with equivalents that partition better.

`EXPANSIONS` writes out the fused ops that mix rows in ops that have rules. `rewrite` replaces
patterns with nodes that take fewer collectives, or fewer passes over memory.
"""

import dataclasses
from typing import Any

import tensorflow as tf

from raydist.engine.partition.graph import Graph, Node, Value, like
from raydist.engine.partition.rules import local_ops
from raydist.engine.types import Function, Tensor

Replacements = dict[Node, list[Node]]
_KEEP_ZEROS = ("Reshape", "BroadcastTo", "RealDiv", "Mul", "Neg")


def rewrite(graph: Graph) -> None:
    """Replaces the known patterns in a graph and its bodies, in place."""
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
    """Returns the node that makes a value, if its type is one of `ops`."""
    return value.node if value.node and value.node.op in ops else None


def _sum_to(reshape: Node) -> Replacements:
    """Fuses the `Sum` and `Reshape` of a broadcast's gradient into one "sum_to" node.

    With symbolic sizes, that `Sum` learns its axes only at run time, so no rule could shard it.
    """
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
    """Moves a division by a scalar before a broadcast, which saves a mean's gradient a pass."""
    spread = _made_by(division.inputs[0], "BroadcastTo")
    divisor = division.inputs[1]
    if not spread or divisor.shape != ():
        return {}
    values, shape = spread.inputs
    first = dataclasses.replace(division, inputs=[values, divisor], outputs=[like(values)])
    second = dataclasses.replace(spread, inputs=[*first.outputs, shape], outputs=division.outputs)
    return {division: [first, second]}


def _centre_of(deviations: Node | None, outer: Node) -> Node | None:
    """Returns the mean that `deviations` subtracts, if `outer` reduces over the same axes."""
    mean = deviations and _made_by(deviations.inputs[1], "Mean", "moments")
    if not (deviations and mean and mean.inputs[0] is deviations.inputs[0]):
        return None
    axes = [_made_by(node.inputs[1], "Const") for node in (mean, outer)]
    is_same = axes[0] and axes[1] and axes[0].attrs["value"] == axes[1].attrs["value"]
    is_kept = mean.attrs["keep_dims"] and outer.attrs["keep_dims"]
    is_first = mean.outputs[0] is deviations.inputs[1]
    return mean if is_same and is_kept and is_first and mean.outputs[0].dtype.is_floating else None


def _moments(variance: Node, nodes: set[Node]) -> Replacements:
    """Fuses the mean and the variance of `tf.nn.moments`, so that they take one collective."""
    squares = _made_by(variance.inputs[0], "SquaredDifference", "Square")
    deviations = squares
    if squares and squares.op == "Square":
        deviations = _made_by(squares.inputs[0], "Sub")
    mean = _centre_of(deviations, variance)
    # Sums in half precision would be too coarse.
    if not mean or mean.op != "Mean" or mean not in nodes or mean.outputs[0].dtype.size < 4:
        return {}
    outputs = [*mean.outputs, *variance.outputs]
    both = dataclasses.replace(mean, op="moments", outputs=outputs, fn=local_ops.whole_moments)
    return {mean: [both], variance: []}


def _residual(outer: Node) -> Replacements:
    """Replaces the mean of the deviations from a mean, which is zero but for rounding."""
    mean = _centre_of(_made_by(outer.inputs[0], "Sub"), outer)
    if not mean or mean.op != "moments":
        return {}
    inputs = mean.outputs[:1]
    zero = dataclasses.replace(outer, op="residual", inputs=inputs, fn=local_ops.residual)
    return {outer: [zero]}


def _drop_residuals(graph: Graph) -> None:
    """Drops from sums the gradients through a "residual", which are large tensors of zeros."""
    zeros: set[Value] = set()
    for node in graph.nodes:
        factors = node.inputs[: 2 if node.op == "Mul" else 1]
        if node.op == "residual" or (node.op in _KEEP_ZEROS and not zeros.isdisjoint(factors)):
            zeros.update(node.outputs)
        elif node.op == "AddN" and not zeros.isdisjoint(node.inputs):
            node.inputs = [each for each in node.inputs if each not in zeros] or node.inputs
            node.fn = local_ops.add_all


def _per_channel(x: Tensor, data_format: str) -> tuple[list[int], Function]:
    """Returns batch norm's reduced axes, and a function that aligns a vector with the channels."""
    rank = x.shape.rank
    channels = 1 if data_format.startswith("NC") else rank - 1
    index = tuple(slice(None) if axis == channels else None for axis in range(rank))
    return [axis for axis in range(rank) if axis != channels], lambda vector: vector[index]


def _batch_norm(attrs: dict[str, Any], values: Tensor, *vectors: Tensor) -> list[Tensor]:
    """Computes `FusedBatchNorm`. Like the CPU's kernel, it saves the mean and the variance."""
    scale, offset, mean, variance = vectors
    x = tf.cast(values, scale.dtype)
    axes, spread = _per_channel(values, attrs["data_format"])
    moving = [mean, variance]
    if attrs["is_training"]:
        mean, variance = tf.nn.moments(x, axes)
        count = tf.reduce_prod(tf.cast(tf.gather(tf.shape(x), axes), x.dtype))
        new = [mean, variance * count / tf.maximum(count - 1, 1)]
        rate = attrs.get("exponential_avg_factor", 1)
        pairs = zip(moving, new, strict=True)
        moving = new if rate == 1 else [(1 - rate) * old + rate * each for old, each in pairs]
    factor = scale * tf.math.rsqrt(variance + attrs["epsilon"])
    normed = (x - spread(mean)) * spread(factor) + spread(offset)
    return [tf.cast(normed, values.dtype), *moving, mean, variance, tf.zeros((), x.dtype)]


def _batch_norm_gradient(
    attrs: dict[str, Any], upstream: Tensor, values: Tensor, *vectors: Tensor
) -> list[Tensor]:
    scale, mean, variance = vectors[:3]
    axes, spread = _per_channel(values, attrs["data_format"])
    inverse = tf.math.rsqrt(variance + attrs["epsilon"])
    gradient = tf.cast(upstream, scale.dtype)
    normed = (tf.cast(values, scale.dtype) - spread(mean)) * spread(inverse)
    of_scale = tf.reduce_sum(gradient * normed, axes)
    of_offset = tf.reduce_sum(gradient, axes)
    if attrs["is_training"]:
        count = tf.reduce_prod(tf.cast(tf.gather(tf.shape(values), axes), scale.dtype))
        gradient -= spread(of_offset / count) + normed * spread(of_scale / count)
    of_values = gradient * spread(scale * inverse)
    unused = tf.zeros(0, scale.dtype)
    return [tf.cast(of_values, values.dtype), of_scale, of_offset, unused, unused]


EXPANSIONS: dict[str, Function] = {
    f"FusedBatchNorm{kind}{version}": fn
    for kind, fn in (("", _batch_norm), ("Grad", _batch_norm_gradient))
    for version in ("", "V2", "V3")
}
"""Each function takes an op's attributes and inputs. Old versions use only its first outputs."""
