"""Marks tensors so that lowering can recompute a value from one replica's rows alone.

A step that writes to an aggregated variable expects each replica to write a value from its own
rows. The marks tell where such a replica would see something other than those rows.
"""

from typing import Literal, cast

import tensorflow as tf

from raydist.engine.partition.graph import Graph, Node, Value
from raydist.engine.types import Tensor

Meaning = Literal["total", "term", "gathered", "first_row"]
"""A mark says what a replica sees in place of the marked tensor.

It sees all of a "total" (the global batch size) and of a "gathered" tensor, its own "term" of a
scaled loss, and its own offset in the batch as the "first_row".
"""

_PREFIX = "raydist_is_"


def marked(meaning: Meaning, tensor: Tensor) -> Tensor:
    """Returns the tensor unchanged, through an op whose name carries the mark."""
    return tf.ensure_shape(tensor, tensor.shape, name=f"{_PREFIX}{meaning}.")


def meaning_of(node: Node | None) -> Meaning | None:
    """Returns the mark that a node carries, if any."""
    if node is None or node.op != "EnsureShape" or _PREFIX not in node.name:
        return None
    return cast(Meaning, node.name.rpartition(_PREFIX)[2].partition(".")[0])


def made_from_others_rows(graph: Graph) -> set[Value]:
    """Returns the values that depend on a gathered tensor or on the replica's offset.

    Their shards may differ from what the replica would compute by itself.
    """
    found: set[Value] = set()
    for node in graph.walk():
        if meaning_of(node) in ("gathered", "first_row") or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def made_from_inputs(graph: Graph) -> set[Value]:
    """Returns the values that depend on the batch, which is all inputs but the last two."""
    found = set(graph.inputs[:-2])
    for node in graph.walk():
        if not found.isdisjoint(node.uses):
            found.update(node.outputs)
    return found
