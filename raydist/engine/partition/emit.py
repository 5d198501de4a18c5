"""Turns a replica's graph into TensorFlow's ops, in the function that is being traced."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Protocol

import tensorflow as tf

from raydist.engine.comm.communicator import on_host
from raydist.engine.compat import graph_compat
from raydist.engine.partition.graph import OUTSIDE, Graph, Node, Value
from raydist.engine.types import Function, Tensor

Tensors = MutableMapping[Value, Any]
# The `Replica` computes these ops, since they may communicate with the other replicas.
SEAMS = ("all_sum", "sum_now", "apply", "lookup", "penalty", "write")
# These cost nothing, so each function that uses one makes its own, which it sees as a constant.
_MADE_ON_USE = ("Const", "constant", "resource")


class Replica(Protocol):
    """Gives an emitted graph its variables, and its communication with the other replicas."""

    def handle(self, number: int) -> Tensor:
        """Returns this replica's handle of a variable or a table."""

    def seam(self, node: Node, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Computes a node whose op is one of `SEAMS`."""

    def loop_with_collectives(self, loop: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Builds a loop that contains collectives, by calling `loop`."""
        return loop()


def emit(
    graph: Graph,
    inputs: Sequence[Tensor],
    given: Mapping[tuple[Hashable, ...], Any],
    replica: Replica,
    microbatches: int = 1,
) -> list[Tensor]:
    """Creates the graph's ops in the current trace, and returns its outputs.

    Args:
        given: The value of each "given" node, by its name: ("replica",), ("size", name), ("first",
            input) and ("count", input).
        microbatches: The number of micro-batches that the graph was lowered for.
    """
    return _Emitter(given, replica, microbatches).run(graph, inputs, {})


class _Emitter:
    """Holds the state of one call of `emit`."""

    def __init__(
        self, given: Mapping[tuple[Hashable, ...], Any], replica: Replica, microbatches: int
    ) -> None:
        self._given = dict(given)
        self._replica = replica
        self._microbatches = microbatches
        self._constants: dict[tuple[Value, tf.Graph], Tensor] = {}
        self._is_in_xla = False

    def run(self, graph: Graph, inputs: Sequence[Tensor], outer: Tensors) -> list[Tensor]:
        """Emits a graph or a body. `outer` has the tensors of the enclosing graphs."""
        tensors = collections.ChainMap(dict(zip(graph.inputs, inputs, strict=True)), outer)
        nodes = [node for node in graph.nodes if node.op not in _MADE_ON_USE]
        has_xla = not self._is_in_xla and any(node.is_compiled for node in nodes)
        clusters = _clusters(nodes, graph) if has_xla else [(nodes, None)]
        for cluster, results in clusters:
            if results is None:
                self._add(cluster, tensors)
            else:
                tensors.update(zip(results, self._compiled(cluster, results, tensors), strict=True))
        return [self._tensor(value, tensors) for value in graph.outputs]

    def _compiled(self, nodes: list[Node], results: list[Value], outer: Tensors) -> list[Tensor]:
        """Emits the nodes as one function that XLA compiles, and returns its `results`."""

        def cluster() -> list[Tensor]:
            self._is_in_xla = True
            try:
                return self.run(Graph([], nodes, results), [], outer)
            finally:
                self._is_in_xla = False

        return list(tf.function(cluster, jit_compile=True, autograph=False)())

    def _add(self, nodes: Sequence[Node], tensors: Tensors) -> None:
        for node in nodes:
            with on_host() if node.on_host else contextlib.nullcontext():
                made = self._outputs(node, tensors)
            tensors.update(zip(node.outputs, made, strict=True))

    def _outputs(self, node: Node, tensors: Tensors) -> Sequence[Any]:
        if node.op == "given":
            return [self._given[node.attrs["name"]]]
        if node.fn and node.op not in SEAMS:
            made = node.fn(*(self._value(value, tensors) for value in node.inputs))
            return _shaped(node.outputs, made if isinstance(made, list | tuple) else [made])
        if node.op in ("If", "Case"):
            return _shaped(node.outputs, self._branch(node, tensors))
        inputs = [self._tensor(value, tensors) for value in node.inputs]
        if node.op in SEAMS:
            return _shaped(node.outputs, self._replica.seam(node, _as_declared(node, inputs)))
        if node.bodies:
            kind = self._loop if node.op == "While" else self._each_microbatch
            loop = functools.partial(kind, node, inputs, tensors)
            return _shaped(
                node.outputs,
                self._replica.loop_with_collectives(loop) if _has_seam(node) else loop(),
            )
        return _shaped(node.outputs, _create(node, inputs))

    def _value(self, value: Value, tensors: Tensors) -> Any:
        """Returns a value's tensor, or a Python number if it is known while tracing."""
        node = value.node
        if not (node and node.op in _MADE_ON_USE):
            return tensors[value]
        if node.op == "resource":
            return self._replica.handle(node.attrs["number"])
        key = value, tf.compat.v1.get_default_graph()
        if key not in self._constants:
            if node.op == "Const":
                with tf.device(None):
                    self._constants[key] = _create(node, [])[0]
            else:
                self._constants[key] = tf.constant(node.attrs["value"], value.dtype)
        return self._constants[key]

    def _tensor(self, value: Value, tensors: Tensors) -> Tensor:
        found = self._value(value, tensors)
        return found if tf.is_tensor(found) else tf.constant(found, value.dtype)

    def _branch(self, node: Node, tensors: Tensors) -> list[Tensor]:
        branches = [functools.partial(self.run, body, [], tensors) for body in node.bodies]
        choice = self._value(node.inputs[0], tensors)
        if isinstance(choice, bool):
            return branches[not choice]()
        made = tf.switch_case(choice, branches) if node.op == "Case" else tf.cond(choice, *branches)
        # TensorFlow unpacks a list of one, and gives an op for none.
        return tf.nest.flatten(made) if node.outputs else []

    def _loop(self, node: Node, inputs: list[Tensor], tensors: Tensors) -> list[Tensor]:
        condition, body = node.bodies

        def iterate(*carried: Tensor) -> list[Tensor]:
            return _shaped(body.inputs, self.run(body, carried, tensors))

        made = tf.while_loop(
            lambda *carried: self.run(condition, carried, tensors)[0],
            iterate,
            _shaped(body.inputs, inputs),
            [tf.TensorShape(value.shape) for value in body.inputs],
            # Iterations that overlap would mix up their collectives.
            parallel_iterations=1 if _has_seam(node) else node.attrs["parallel_iterations"],
        )
        return list(made)

    def _each_microbatch(self, node: Node, inputs: list[Tensor], tensors: Tensors) -> list[Tensor]:
        """Emits the loop over micro-batches, which keeps only one's activations at a time."""
        hows = node.attrs["hows"]

        def compute(microbatch: Any) -> list[Tensor]:
            self._given["microbatch",] = microbatch
            return _shaped(node.outputs, self.run(node.bodies[0], [], tensors))

        def add(microbatch: Tensor, sums: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            made = zip(hows, sums, compute(microbatch), strict=True)
            combined = [_COMBINERS[how](old, new) for how, old, new in made]
            return microbatch + 1, [
                tf.ensure_shape(x, shape) if x.shape != shape else x
                for x, shape in zip(combined, shapes, strict=True)
            ]

        first = compute(0)
        pairs = zip(hows, first, strict=True)
        shapes = [
            tf.TensorShape([None]) + x.shape[1:] if how == "concat" else x.shape for how, x in pairs
        ]
        with tf.control_dependencies(first), on_host():
            start = tf.identity(1)
        _, totals = tf.while_loop(
            lambda microbatch, _: microbatch < self._microbatches,
            add,
            (start, first),
            (tf.TensorShape(()), shapes),
            parallel_iterations=1,
        )
        return list(totals)


_COMBINERS: dict[str, Function] = {
    "sum": lambda old, new: old | new if old.dtype == tf.bool else old + new,
    "concat": lambda old, new: tf.concat([old, new], 0),
    "any": lambda old, _: old,
}


def _has_seam(node: Node) -> bool:
    """Returns whether a node's bodies contain a seam, at which replicas may wait for each other."""
    return any(each.op in SEAMS for graph in node.bodies for each in graph.walk())


def _create(node: Node, inputs: list[Tensor]) -> list[Tensor]:
    dtypes = [value.dtype for value in node.outputs]
    return graph_compat.create_op(node.op, inputs, dtypes, node.definition, node.name)


def _shaped(values: Sequence[Value], tensors: Sequence[Any]) -> list[Any]:
    """Sets the values' static shapes on their tensors, and returns the tensors."""
    for value, tensor in zip(values, tensors, strict=True):
        is_open = tf.is_symbolic_tensor(tensor) and not tensor.shape.is_fully_defined()
        if is_open and value.shape is not None:
            tensor.set_shape(value.shape)
    return list(tensors)


def _as_declared(node: Node, inputs: list[Tensor]) -> list[Tensor]:
    """Returns a seam's inputs, with each term of a sum in its declared static shape.

    All replicas must pack their terms alike, but one whose index is a constant may know more of a
    shape than the others do.
    """
    tensors = _shaped(node.inputs, inputs)
    count = len(node.outputs) if node.op in ("all_sum", "sum_now", "apply") else 0
    for at in range(len(tensors) - count, len(tensors)):
        declared = tf.TensorShape(node.inputs[at].shape)
        if tensors[at].shape.is_fully_defined() and not declared.is_fully_defined():
            tensors[at] = tf.compat.v1.placeholder_with_default(tensors[at], declared)
    return tensors


def _can_compile(node: Node) -> bool:

    is_plain = all(
        x.op not in SEAMS and (OUTSIDE not in x.writes or x.bodies or x.op == "Assert")
        for x in node.walk()
    )
    return node.is_compiled and is_plain and node.op != "each_microbatch"


def _clusters(
    nodes: Sequence[Node], graph: Graph
) -> Iterator[tuple[list[Node], list[Value] | None]]:
    """Yields the nodes in consecutive clusters.

    A cluster that XLA compiles comes with the values that leave it, and any other with `None`.
    """
    outside = {node for node in nodes if not _can_compile(node)}
    while True:
        clusters = _cut(nodes, outside)
        numbers: dict[Node | None, int] = {
            node: at for at, (members, _) in enumerate(clusters) for node in members
        }
        leaving = {
            x: None for node in nodes for x in node.uses if numbers.get(x.node) != numbers[node]
        }
        leaving |= dict.fromkeys(graph.outputs)
        # No tensor list can enter or leave what XLA compiles.
        lists = {value for value in leaving if value.dtype == tf.variant}
        stuck = {node for node in nodes if not lists.isdisjoint([*node.uses, *node.outputs])}
        if stuck <= outside:
            break
        outside |= stuck
    for members, is_compiled in clusters:
        results = [value for node in members for value in node.outputs if value in leaving]
        yield members, results if is_compiled else None


def _computes_sizes(node: Node) -> bool:
    """Returns whether a node computes sizes, which it can do inside XLA or outside."""
    return node.op == "given" or (node.on_host and not (node.reads or node.writes))


def _cut(nodes: Sequence[Node], outside: set[Node]) -> list[tuple[list[Node], bool]]:
    """Cuts the nodes into clusters, each with whether XLA compiles it.

    Sizes are computed ahead of a cluster where they can be, so that they don't split it.
    """
    clusters: list[tuple[list[Node], bool]] = []
    for is_inside, group in itertools.groupby(
        nodes, lambda x: x not in outside or _computes_sizes(x)
    ):
        early = list[Node]()
        members = list[Node]()
        made = set[Value]()
        for node in group:
            if not is_inside or (_computes_sizes(node) and made.isdisjoint(node.uses)):
                early.append(node)
            else:
                members.append(node)
                made.update(node.outputs)
        has_work = any(node not in outside for node in members)
        clusters += [(early, False), (members, has_work)]
    return [each for each in clusters if each[0]]
