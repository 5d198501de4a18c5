"""Finds the replicated values that may differ among replicas in their last bits.

Kernels may add in any order on a GPU, and in another order on another kind of processor. So where
such a value decides a branch or is written to a variable, all replicas take the first replica's.
"""

from raydist.engine.partition import costs
from raydist.engine.partition.graph import Graph, Node, Value
from raydist.engine.partition.propagation import Plan
from raydist.engine.partition.resharding import REPLICATED

_UNORDERED = ("Segment", "Scatter", "Bincount", "Sparse", "CTC", "Resize", "Crop")


def may_differ(graph: Graph, plan: Plan) -> set[Value]:
    """Returns the replicated values that depend on a replicated op which may round differently."""
    found: set[Value] = set()

    def note(value: Value, *sources: Value) -> None:
        if plan.placement(value) is REPLICATED and not found.isdisjoint(sources):
            found.add(value)

    def visit(node: Node) -> None:
        if node.op == "While":
            condition, body = node.bodies
            columns = node.inputs, body.outputs, body.inputs, condition.inputs, node.outputs
            # Repeat until no more loop variables are affected.
            count = -1
            while count < len(found):
                count = len(found)
                for start, end, *carried in zip(*columns, strict=True):
                    for value in carried:
                        note(value, start, end)
                walk(body)
            walk(condition)
        elif node.bodies:
            for body in node.bodies:
                walk(body)
                for value, result in zip(node.outputs, body.outputs, strict=True):
                    note(value, result)
        elif plan.sharding(node).rows is None and node.op != "python" and not plan.is_folded(node):
            is_source = costs.is_heavy(node) or any(word in node.op for word in _UNORDERED)
            if is_source or not found.isdisjoint(node.inputs):
                found.update(x for x in node.outputs if plan.placement(x) is REPLICATED)

    def walk(graph: Graph) -> None:
        for node in graph.nodes:
            visit(node)

    walk(graph)
    return found
