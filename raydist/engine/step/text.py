"""Keeps `TextVectorization` in one piece in a traced step, so that it can be divided by rows.

Within it, words are numbered through the whole batch, and no rule could follow those numbers.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from raydist.engine.compat import keras_compat
from raydist.engine.partition import reading
from raydist.engine.partition.emit import Replica, emit
from raydist.engine.partition.graph import Graph, Node, Value
from raydist.engine.types import Function, Layer, Tensor


def marked(seams: reading.Seams) -> contextlib.AbstractContextManager[None]:
    """In here each such layer leaves one "by_rows" node, if a row's result needs no other row."""
    return keras_compat.patched_text_call(functools.partial(_call, seams))


def _call(seams: reading.Seams, original: Function, layer: Layer, inputs: Tensor) -> Tensor:
    # A user's own function may do anything, so it stays in the step's graph.
    with keras_compat.standardizing_apart(layer) as (standardize, is_split_by_keras):
        inputs = standardize(inputs)
        if not (is_split_by_keras and isinstance(inputs, tf.Tensor) and inputs.shape.rank):
            return original(layer, inputs)
        function = tf.function(lambda rows: original(layer, rows), autograph=False)
        traced = function.get_concrete_function(
            tf.TensorSpec([None, *inputs.shape[1:]], inputs.dtype)
        )
        made = traced.structured_outputs
        # An open width is that of the batch's longest text.
        if not (isinstance(made, tf.Tensor) and made.shape[1:].is_fully_defined()):
            return original(layer, inputs)
    graph, handles = reading.read(traced)
    output = Value(made.dtype, (inputs.shape[0], *made.shape[1:]))
    seam = Node("by_rows", [], [output], fn=functools.partial(_run, graph))
    return seams.mark(seam, [inputs, *handles])[0]


def _run(graph: Graph, rows: Tensor, *handles: Tensor) -> list[Tensor]:
    return emit(graph, [rows], {}, _LookupTables(handles))


@dataclasses.dataclass
class _LookupTables(Replica):
    """All that the layer's graph needs of a replica."""

    handles: Sequence[Tensor]

    def handle(self, number: int) -> Tensor:
        return self.handles[number]

    def seam(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        raise AssertionError(f"The layer's graph has the seam {node}.")
