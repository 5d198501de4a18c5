"""Orders a replica's graph so that sums which don't depend on each other travel together.

All that can be computed comes first, and then one collective for all the sums that wait. The order
follows from the graph alone, so it is the same on all replicas.
"""

import collections
import dataclasses
import heapq
from collections.abc import Sequence

from raydist.engine.partition.graph import Graph, Node, Value, ancestors, like

_WAITING = ("collect", "all_sum", "apply")


def schedule(graph: Graph, *, takes_turns: bool) -> None:
    """With `takes_turns`, what is computed for each micro-batch moves into "each_turn" nodes."""
    if takes_turns:
        _collect_for_effects(graph)
    for each in list(graph.graphs()):
        each.nodes = _ordered(each.nodes, carries=not takes_turns)
    if takes_turns:
        _move_into_turns(graph)


def _needs(nodes: Sequence[Node]) -> dict[Node, set[Node]]:
    """Returns what each node waits for: its inputs, and earlier uses of the variables it touches."""
    needs: dict[Node, set[Node]] = {}
    writer: dict[int, Node] = {}
    readers = collections.defaultdict[int, list[Node]](list)
    for node in nodes:
        found = {value.node for value in node.uses if value.node in needs}
        found.update(writer[each] for each in node.reads | node.writes if each in writer)
        for each in node.reads - node.writes:
            readers[each].append(node)
        for each in node.writes:
            found.update(readers.pop(each, ()))
            writer[each] = node
        needs[node] = found
    return needs


def _ordered(nodes: Sequence[Node], *, carries: bool) -> list[Node]:
    needs = _needs(nodes)
    places = {node: at for at, node in enumerate(nodes)}
    users = collections.defaultdict[Node, list[Node]](list)
    for node in nodes:
        for each in needs[node]:
            users[each].append(node)
    ready = [places[node] for node in nodes if not needs[node]]
    waiting: dict[str, list[Node]] = {op: [] for op in _WAITING}
    order: list[Node] = []
    while ready or any(waiting.values()):
        if not ready:
            done = _next_together(waiting, carries=carries)
            order.append(_fused(done))
        elif (node := nodes[heapq.heappop(ready)]).op in waiting:
            waiting[node.op].append(node)
            continue
        else:
            done = [node]
            order.append(node)
        for each in done:
            for user in users[each]:
                needs[user].remove(each)
                if not needs[user]:
                    heapq.heappush(ready, places[user])
    return order


def _next_together(waiting: dict[str, list[Node]], *, carries: bool) -> list[Node]:
    """An update that sums gradients takes along the sums that wait, such as those of metrics."""
    collects, sums, updates = waiting.values()
    if collects or (sums and not (carries and updates and not updates[0].attrs["is_summed"])):
        taken = collects or sums
        done = list(taken)
        taken[:] = []
        return done
    done = [updates.pop(0), *sums]
    sums[:] = []
    return done


def _fused(nodes: Sequence[Node]) -> Node:
    """The first node's attributes count. The others' inputs and outputs come after its own."""
    attrs = nodes[0].attrs
    if nodes[0].op == "collect":
        attrs = {"hows": [node.attrs["how"] for node in nodes]}
    inputs = [value for node in nodes for value in node.inputs]
    outputs = [value for node in nodes for value in node.outputs]
    return dataclasses.replace(nodes[0], inputs=inputs, outputs=outputs, attrs=attrs)


def _of_each_turn(graph: Graph) -> set[Value]:
    found: set[Value] = set()
    for node in graph.nodes:
        is_turn = node.op == "given" and node.attrs["name"] == ("turn",)
        if is_turn or not (_is_once(node) or found.isdisjoint(node.uses)):
            found.update(node.outputs)
    return found


def _is_once(node: Node) -> bool:
    return node.op in _WAITING or bool(node.writes)


def _collect_for_effects(graph: Graph) -> None:
    """A value that is the same in each turn, such as a size, may still be computed in one."""
    varying = _of_each_turn(graph)
    nodes = list[Node]()

    def once(values: Sequence[Value]) -> dict[Value, Value]:
        found = {value: like(value) for value in values if value in varying}
        nodes.extend(Node("collect", [old], [new], {"how": "any"}) for old, new in found.items())
        return found

    for node in graph.nodes:
        if node.op != "collect" and _is_once(node):
            Graph(nodes=[node]).replace(once(node.uses))
        nodes.append(node)
    new = once(graph.outputs)
    graph.nodes, graph.outputs = nodes, [new.get(value, value) for value in graph.outputs]


def _move_into_turns(graph: Graph) -> None:
    varying = _of_each_turn(graph)
    members = set[Node]()
    used_once = set(graph.outputs)
    for node in reversed(graph.nodes):
        # XLA compiles a loop only along with the ops that make its lists.
        is_list = node.op.endswith(("TensorList", "TensorListReserve"))
        if not varying.isdisjoint(node.outputs) or (is_list and used_once.isdisjoint(node.outputs)):
            members.add(node)
        else:
            used_once.update(node.uses)
    repeated = [node for node in graph.nodes if node in members]
    for node in graph.nodes:
        if node.op == "collect":
            needed = ancestors(node.inputs, lambda each: each not in members)
            node.bodies = [Graph([], [each for each in repeated if each in needed], node.inputs)]
            node.op = "each_turn"
            node.inputs = []
    graph.nodes = [node for node in graph.nodes if node not in members]
