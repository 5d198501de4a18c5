"""Marks that tell what a tensor is to a replica that writes what its own rows give."""

from typing import Literal, cast

import tensorflow as tf

from raydist.engine.partition.graph import Graph, Node, Value
from raydist.engine.types import Tensor

Meaning = Literal["total", "term", "gathered", "first_row"]
"""A "total" or what is "gathered" is the same on each replica, which has a "term" of a scaled loss."""

_PREFIX = "raydist_is_"


def marked(meaning: Meaning, tensor: Tensor) -> Tensor:
    """Returns the same values, from an op that can be found again."""
    return tf.ensure_shape(tensor, tensor.shape, name=f"{_PREFIX}{meaning}.")


def meaning_of(node: Node | None) -> Meaning | None:
    if node is None or node.op != "EnsureShape" or _PREFIX not in node.name:
        return None
    return cast(Meaning, node.name.rpartition(_PREFIX)[2].partition(".")[0])


def made_from_others_rows(graph: Graph) -> set[Value]:
    """Returns the values that may be sharded along other rows than the replica's own."""
    found: set[Value] = set()
    for node in graph.walk():
        if meaning_of(node) in ("gathered", "first_row") or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def made_from_inputs(graph: Graph) -> set[Value]:
    """Returns the values that depend on the batch."""
    found = set(graph.inputs[:-2])
    for node in graph.walk():
        if not found.isdisjoint(node.uses):
            found.update(node.outputs)
    return found
