"""Brings what a step gives to `tf.summary` back to the caller of `fit`, whose writers can't be sent."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from raydist.engine.partition.graph import OUTSIDE, Graph, Value
from raydist.engine.partition.python_calls import PythonCall
from raydist.engine.partition.reading import resource_number
from raydist.engine.types import Tensor

SummaryCall = tuple[int, str, Sequence[Any]]
"""The id of a writer's handle, one of TensorFlow's ops, and that op's other inputs."""

_pending: list[SummaryCall] = []


def divert(graph: Graph, resources: Sequence[object]) -> Collection[int]:
    """Has each op on a writer only note its inputs. Returns the writers' numbers."""
    numbers = set()
    for each in list(graph.graphs()):
        for at, node in enumerate(each.nodes):
            if node.op.startswith(("Write", "Flush")) and "Summary" in node.op:
                numbers.add(number := resource_number(node.inputs[0]))
                note = functools.partial(_note, id(resources[number]), node.op)
                each.nodes[at] = dataclasses.replace(
                    node,
                    op="python",
                    inputs=node.inputs[1:],
                    definition=None,
                    fn=PythonCall(note, [], takes_tensors=False),
                    writes=node.writes | {OUTSIDE},
                    is_compiled=False,
                )
    # An update has every handle as an input, to keep its place among their uses.
    for node in graph.walk():
        node.inputs = [x for x in node.inputs if not _is_handle(x, numbers)]
    graph.prune()
    return numbers


def _is_handle(value: Value, numbers: Collection[int]) -> bool:
    return value.dtype == tf.resource and resource_number(value) in numbers


def _note(writer: int, op: str, *inputs: Any) -> None:
    # The arrays share their memory with tensors, which a later step may use again.
    _pending.append((writer, op, copy.deepcopy(inputs)))


def take() -> list[SummaryCall]:
    """Returns what this worker's steps have noted since the last call."""
    taken = list(_pending)
    _pending[:] = []
    return taken


def write(summaries: Sequence[SummaryCall], handles: Mapping[int, Tensor]) -> None:
    """Runs the ops in the caller, whose writers have these handles by id."""
    for writer, op, inputs in summaries:
        make = getattr(tf.raw_ops, op)
        make(
            **dict(
                zip(inspect.signature(make).parameters, [handles[writer], *inputs], strict=False)
            )
        )
