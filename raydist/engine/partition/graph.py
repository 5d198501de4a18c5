"""A step's graph as plain data, which can be rewritten, pickled and sent."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from raydist.engine.types import Function

StaticShape = tuple[int | None, ...] | None
"""What TensorFlow knows of a shape while it traces. It is `None` if even the rank is unknown."""

# Effects that are on no variable or table, such as printing, keep their order through this one.
OUTSIDE = -1


@dataclasses.dataclass(eq=False)
class Value:
    """One tensor of a graph. It has no `node` if it is an input of that graph."""

    dtype: tf.DType
    shape: StaticShape = None
    node: "Node | None" = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(eq=False)
class Node:
    """One operation: an op of TensorFlow's, control flow, or one of raydist's own.

    Attributes:
        op: TensorFlow's name for it. Those of raydist's own ops are in lower case.
        attrs: The op's attributes, as Python values.
        definition: What `graph_compat` needs to make TensorFlow's op again.
        fn: Computes the outputs from the inputs, if TensorFlow has no such op.
        bodies: The branches of a "Case", or the condition and the body of a "While". They use
            the values of the graphs around them directly.
        reads: The numbers of the variables and tables that it reads.
        writes: Likewise, those that it changes.
        name: Its name in the traced graph, which begins with its layer's.
        line: The user's line that made it, unless one of Keras's own layers did.
        is_compiled: Whether XLA is to compile it.
        on_host: Whether it runs on the host, and not on the replica's device.
    """

    op: str
    inputs: list[Value]
    outputs: list[Value]
    attrs: dict[str, Any] = dataclasses.field(default_factory=dict)
    definition: Any = None
    fn: Function | None = None
    bodies: list["Graph"] = dataclasses.field(default_factory=list)
    reads: frozenset[int] = frozenset()
    writes: frozenset[int] = frozenset()
    name: str = ""
    line: str = ""
    is_compiled: bool = False
    on_host: bool = False

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.node = self

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"

    @property
    def uses(self) -> list[Value]:
        """Its inputs, and the values from outside that its bodies use."""
        if not self.bodies:
            return self.inputs
        return [*self.inputs, *(value for body in self.bodies for value in body.captures())]


@dataclasses.dataclass(eq=False)
class Graph:
    """Nodes in an order in which they can run."""

    inputs: list[Value] = dataclasses.field(default_factory=list)
    nodes: list[Node] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)

    def walk(self) -> Iterator[Node]:
        """Yields its nodes, and those of all their bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()

    def graphs(self) -> Iterator["Graph"]:
        """Yields it, and every body within it."""
        yield self
        for node in self.walk():
            yield from node.bodies

    def captures(self) -> list[Value]:
        """Returns the values that it uses from the graphs around it."""
        own = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        used = [*(value for node in self.nodes for value in node.uses), *self.outputs]
        return [value for value in dict.fromkeys(used) if value not in own]

    def prune(self) -> None:
        """Drops the nodes that neither an output nor an effect needs."""
        needed = set(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if node.writes or not needed.isdisjoint(node.outputs):
                for body in node.bodies:
                    body.prune()
                needed.update(node.uses)
                kept.append(node)
        self.nodes = kept[::-1]

    def replace(self, new: dict[Value, Value]) -> None:
        """Makes every use of a key a use of its value."""
        for graph in self.graphs() if new else ():
            graph.outputs = [new.get(value, value) for value in graph.outputs]
            for node in graph.nodes:
                node.inputs = [new.get(value, value) for value in node.inputs]


def ancestors(values: Iterable[Value], stop: Function = lambda node: False) -> set[Node]:
    """Returns the nodes that these values come from. It goes no further than those that `stop`."""
    found: set[Node] = set()
    pending = [value.node for value in values]
    while pending:
        node = pending.pop()
        if node and node not in found and not stop(node):
            found.add(node)
            pending += [value.node for value in node.uses]
    return found


def static_shape(tensor: tf.Tensor | tf.TensorSpec) -> StaticShape:
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())


def like(value: Value) -> Value:
    return Value(value.dtype, value.shape)
