"""Decides which tensors are sharded, and which are partial sums. Any choice gives the same result.

A pass forwards divides each op whose input is divided, and each heavy op on data. A pass backwards
divides each op whose results are only ever sliced, such as noise.
"""

import collections
import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

import tensorflow as tf

from raydist.engine.partition import containers, costs, sizes
from raydist.engine.partition.graph import Graph, Node, Value
from raydist.engine.partition.labels import OPAQUE, Labels, Rule, Scaled
from raydist.engine.partition.shapes import Shapes
from raydist.engine.partition.shares import PARTIAL, REPLICATED, Opaque, Placement, Sharded
from raydist.engine.partition.sizes import Size

# These ops may take partial sums, and give one: in all inputs at once, or in one of those listed.
_ADDITIVE = ("Add", "AddV2", "AddN", "Sub", "Pack", "ConcatV2")
_LINEAR = {
    **dict.fromkeys(("Mul", "MulNoNan", "MatMul"), (0, 1)),
    **dict.fromkeys(("RealDiv", "DivNoNan", "Neg", "Cast", "Sum", "Mean", "sum_to"), (0,)),
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze", "Transpose", "EnsureShape"), (0,)),
    **dict.fromkeys(("Slice", "StridedSlice", "Unpack", "Cumsum", "ReverseV2"), (0,)),
    **dict.fromkeys(("Pad", "SplitV", "UnsortedSegmentSum"), (0,)),
    "Split": (1,),
    "StridedSliceGrad": (4,),
}
# These put a weight's gradient together, so it is no loss that they make a sum larger.
_ASSEMBLING = ("Pack", "ConcatV2", "Pad", "StridedSliceGrad", "UnsortedSegmentSum")
_OF_SHAPE = ("ZerosLike", "OnesLike")
ASSIGNS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
# Below this much arithmetic, dividing a tensor that has no rows costs more than it saves.
_LEAST_ARITHMETIC = 1 << 16


@dataclasses.dataclass(frozen=True)
class Way:
    """How a node is computed.

    Attributes:
        inputs: The placement in which it takes each. It doesn't look at one that has `None`.
        rows: What is divided among the replicas, if the node is.
    """

    inputs: Sequence[Placement | None]
    outputs: Sequence[Placement]
    rows: Size | None = None


class _StartAgainError(Exception):
    """A choice has turned out not to work, and has been ruled out."""


class Plan:
    """The placement of each of a graph's values, and the way of each node.

    Args:
        sharded: The graph's inputs that come divided along their first axis.
        summed: By their numbers, the type and shape of the variables of which each replica holds a term.
        pieces: Into how many parts a batch is divided.
        takes_turns: Whether a replica computes several parts, one after the other. Then no
            collective can run inside a part's branch or loop.
    """

    def __init__(
        self,
        graph: Graph,
        known: Shapes,
        sharded: Collection[Value],
        summed: Mapping[int, Value],
        pieces: int,
        *,
        takes_turns: bool,
    ) -> None:
        self._graph = graph
        self._known = known
        self._costs = costs.Costs(known)
        self.summed = summed
        self._pieces = pieces
        self._takes_turns = takes_turns
        self._inputs = {value: Sharded(0, 1, self._shape(value)[0]) for value in sharded}
        self._batch_rows = list(dict.fromkeys(each.rows for each in self._inputs.values()))
        self._groups = _container_groups(graph)
        self._items: dict[Value, Placement] = {}
        self._whole: set[Node] = set()
        self._is_data = self._find_data()
        self._stays_partial = self._find_linear_uses()
        self.placements: dict[Value, Placement] = {}
        self.ways: dict[Node, Way] = {}
        if takes_turns:
            self._keep_effects_whole()
        while pieces > 1:
            try:
                self._attempt()
                break
            except _StartAgainError:
                continue

    def placement(self, value: Value) -> Placement:
        """Returns that of a value, or for a container that of its items."""
        if containers.is_container(value):
            return self._items.get(self._groups[value], REPLICATED)
        return self.placements.get(value, REPLICATED)

    def way(self, node: Node) -> Way:
        if node in self.ways:
            return self.ways[node]
        inputs = [None if self.is_folded(node) else REPLICATED] * len(node.inputs)
        return Way(inputs, [REPLICATED] * len(node.outputs))

    def is_folded(self, node: Node) -> bool:
        """Returns whether its outputs are sizes that are known without it."""
        found = [self._known.contents.get(output) for output in node.outputs]
        is_pure = bool(found) and not (node.writes or node.bodies)
        return is_pure and all(x is not None and None not in x.flat for x in found)

    def _attempt(self) -> None:
        self.placements, self.ways, items = dict(self._inputs), {}, dict(self._items)
        self._forwards(self._graph)
        # Ops that came before a container's first item took it to be whole.
        if any(items.get(group, REPLICATED) != each for group, each in self._items.items()):
            raise _StartAgainError
        wanted = collections.defaultdict[Value, set[Placement]](set)
        for value in self._graph.outputs:
            wanted[value].add(PARTIAL)
        self._backwards(self._graph, wanted)
        for value, taken in wanted.items():
            placements = {self.placement(value), *taken}
            if len(placements) > 1 and any(isinstance(each, Opaque) for each in placements):
                self._rule_out([node for node, way in self.ways.items() if _has_opaque(way)])
        for node in self._graph.walk():
            if self._takes_turns and any(self._communicates(x, wanted) for x in node.bodies):
                self._rule_out(_with_bodies(node))

    def _forwards(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.op == "While":
                self._note(node, self._loop(node))
            else:
                self._note(node, self._branches(node) if node.bodies else self._choose(node))

    def _note(self, node: Node, way: Way | None) -> None:
        self.ways.pop(node, None)
        if way:
            self.ways[node] = way
        for at, value in enumerate(node.outputs):
            self.placements[value] = way.outputs[at] if way else REPLICATED

    def _choose(self, node: Node) -> Way | None:
        if (access := containers.access_of(node)) is not None:
            return self._container(node, access)
        for value in containers.containers_of(node):
            self._hold_whole(value)
        if node.op == "resource":
            return Way([], [PARTIAL]) if node.attrs["number"] in self.summed else None
        if node.op == "apply":
            return self._update(node)
        if node.op == "Assert":
            # Its message shows a replica's own rows, so that no step gathers them in case it fails.
            shown = [
                x if isinstance(x, Sharded) else REPLICATED
                for x in map(self.placement, node.inputs)
            ]
            return Way([REPLICATED, *shown[1:]], [])
        has_handle = node.inputs and node.inputs[0].dtype == tf.resource
        if has_handle and self.placement(node.inputs[0]) is PARTIAL:
            return self._of_summed(node)
        if self.is_folded(node):
            return None
        rule = None if node in self._whole else self._known.rules.get(node)
        return (rule and self._divided(node, rule)) or self._linear(node)

    def _divided(self, node: Node, rule: Rule) -> Way | None:
        """Returns the way that follows a sharded input, and leaves the least to gather."""
        ways = []
        for value, labels in zip(
            node.inputs[: 1 if rule.follows_first else None], rule.inputs, strict=False
        ):
            if isinstance(placement := self.placement(value), Sharded):
                ways.append(self._way_from(node, rule, labels, placement))
        found = list(filter(None, ways))
        if not found:
            return next(self._fresh_ways(node, rule), None) if costs.is_heavy(node) else None

        def gathered(way: Way) -> int:
            return sum(
                self._costs.elements(value)
                for value, wanted in zip(node.inputs, way.inputs, strict=True)
                if self.placement(value) not in (wanted, REPLICATED)
            )

        return found[0] if len(found) == 1 else min(found, key=gathered)

    def _fresh_ways(self, node: Node, rule: Rule) -> Iterator[Way]:
        """Yields ways to divide data that is whole, such as noise or what has been gathered."""
        axes = [
            (labels, axis, size)
            for value, labels in zip(node.inputs, rule.inputs, strict=False)
            if value in self._is_data
            for axis, size in enumerate(self._known.shapes[value] or ())
        ]
        candidates = [
            (x, Sharded(axis, 1, rows)) for x, axis, _ in axes for rows in self._batch_rows
        ]
        if self._costs.arithmetic(node) >= _LEAST_ARITHMETIC or not all(
            isinstance(size, int) for _, _, size in axes
        ):
            candidates += [
                (labels, Sharded(axis, 1, size))
                for labels, axis, size in axes
                if not isinstance(size, int) or size >= self._pieces
            ]
        yield from filter(None, (self._way_from(node, rule, *each) for each in candidates))

    def _way_from(self, node: Node, rule: Rule, labels: Labels, given: Sharded) -> Way | None:
        """Returns the way in which a tensor with these labels is sharded as given, if there is one."""
        label = labels[given.axis] if given.axis < len(labels) else None
        name, times, over = label if isinstance(label, Scaled) else Scaled(label)
        outer = sizes.over(sizes.times(given.outer, over), times)
        if name is None or name in rule.locked or not outer:
            return None
        padded = [*rule.inputs, *[()] * (len(node.inputs) - len(rule.inputs))]
        found = [
            self._sharding(value, each, name, outer, given.rows)
            for value, each in zip(
                node.inputs + node.outputs, [*padded, *rule.outputs], strict=True
            )
        ]
        if None in found:
            return None
        unlabelled = REPLICATED if rule.merge else PARTIAL
        outputs = [unlabelled if x is REPLICATED or not x else x for x in found[len(padded) :]]
        return Way(found[: len(padded)], outputs, given.rows)

    def _sharding(
        self, value: Value, labels: Labels, name: Hashable, outer: Size, rows: Size
    ) -> Placement | None:
        """Returns `None` if the tensor has the label, but can't be proved to hold those rows."""
        found: Placement | None = Opaque(outer, rows) if labels is OPAQUE else REPLICATED
        for axis, label in enumerate(labels):
            each = label if isinstance(label, Scaled) else Scaled(label)
            if each.name == name:
                own = sizes.over(sizes.times(outer, each.times), each.over)
                if own and self._can_hold(value, Sharded(axis, own, rows)):
                    return Sharded(axis, own, rows)
                found = None
        return found

    def _can_hold(self, value: Value, placement: Placement) -> bool:
        if not isinstance(placement, Sharded):
            return True
        shape = self._shape(value)
        block = sizes.times(placement.outer, placement.rows)
        return placement.axis < len(shape) and bool(sizes.over(shape[placement.axis], block))

    def _shape(self, value: Value) -> tuple[Size, ...]:
        return self._known.shapes[value] or ()

    def _linear(self, node: Node) -> Way | None:
        """Returns the way that leaves a sum partial, so that it can travel with others later."""
        partial = [at for at, value in enumerate(node.inputs) if self.placement(value) is PARTIAL]
        if not partial or (node in self._whole and self._takes_turns):
            return None
        if node.op in _OF_SHAPE:
            return Way([PARTIAL], [REPLICATED])
        if not all(node.inputs[at] in self._stays_partial for at in partial):
            return None
        if node.op in _ADDITIVE:
            partial = list(_terms(node))
        elif len(partial) > 1:
            return None
        inputs = [PARTIAL if at in partial else REPLICATED for at in range(len(node.inputs))]
        return Way(inputs, [PARTIAL] * len(node.outputs))

    def _find_linear_uses(self) -> set[Value]:
        """Returns the values that nothing needs whole. Any other partial sum is summed once, early."""
        found = {value for graph in self._graph.graphs() for value in graph.inputs}
        found |= {value for node in self._graph.walk() for value in node.outputs}
        for node in self._graph.walk():
            is_free = node.op in (*_OF_SHAPE, *ASSIGNS, "apply", "While") or self.is_folded(node)
            for at, value in enumerate([] if is_free else node.inputs):
                if not self._is_linear(node, at):
                    found.discard(value)
        return found

    def _is_linear(self, node: Node, at: int) -> bool:
        if at not in (_terms(node) if node.op in _ADDITIVE else _LINEAR.get(node.op, ())):
            return False
        given, made = node.inputs[at].dtype, node.outputs[0].dtype
        if node.op in ("Cast", "Mean", "RealDiv", "DivNoNan") and not made.is_floating:
            return False
        # Narrow integers wrap around, and the parts of a narrower float would each be rounded.
        is_number = given.is_floating or given in (tf.int32, tf.int64)
        if not is_number or (node.op == "Cast" and made.size < min(given.size, 4)):
            return False
        before, after = map(self._costs.elements, (node.inputs[at], node.outputs[0]))
        return after <= before or node.op in _ASSEMBLING

    def _of_summed(self, node: Node) -> Way:
        """Metrics' variables are partial sums, so adding to them takes no collective."""
        rest = len(node.inputs) - 1
        if node.op in ASSIGNS:
            return Way([PARTIAL] * 2, [])
        is_read = node.op == "ReadVariableOp" and not self._takes_turns
        outputs = [PARTIAL if is_read else REPLICATED] * len(node.outputs)
        return Way([PARTIAL, *[REPLICATED] * rest], outputs)

    def _update(self, node: Node) -> Way:
        """A sparse gradient is its values and its indices, which may both stay sharded."""
        inputs: list[Placement | None] = [PARTIAL] * len(node.inputs)
        for at in node.attrs["sparse"]:
            values, indices = node.inputs[at : at + 2]
            own = self.placement(values)
            is_kept = isinstance(own, Sharded) and not own.axis and self._can_hold(indices, own)
            inputs[at : at + 2] = [own if is_kept else REPLICATED] * 2
        return Way(inputs, [])

    def _container(self, node: Node, access: containers.Access) -> Way:
        (held, *_), item = containers.containers_of(node), containers.item_of(node, access)
        group = self._groups[held]
        wanted = self.placement(held)
        is_first = access.put is not None and group not in self._items
        if item and is_first and (sharded := self._first_item(item, is_stacked=access.is_stacked)):
            self._items[group] = wanted = sharded
        if isinstance(wanted, Sharded):
            placed = Sharded(wanted.axis + access.is_stacked, wanted.outer, wanted.rows)
            if node in self._whole or (item and not self._can_hold(item, placed)):
                self._hold_whole(held)
            wanted = placed
        inputs = [wanted if at == access.put else REPLICATED for at in range(len(node.inputs))]
        outputs = [wanted if at == access.got else REPLICATED for at in range(len(node.outputs))]
        return Way(inputs, outputs, wanted.rows if isinstance(wanted, Sharded) else None)

    def _first_item(self, item: Value, *, is_stacked: bool) -> Sharded | None:
        """Returns how a container is sharded, going by something that is put into it."""
        options = [self.placement(item)]
        if is_stacked:
            options += [
                Sharded(1, 1, rows) for rows in self._batch_rows if not isinstance(rows, int)
            ]
        for each in options:
            if isinstance(each, Sharded) and each.axis >= is_stacked and self._can_hold(item, each):
                return Sharded(each.axis - is_stacked, each.outer, each.rows)
        return None

    def _hold_whole(self, container: Value) -> None:
        was_sharded = self.placement(container) is not REPLICATED
        self._items[self._groups[container]] = REPLICATED
        if was_sharded:
            raise _StartAgainError

    def _loop(self, node: Node) -> Way:
        """Each variable of the loop takes the first placement that a turn gives it."""
        condition, body = node.bodies
        carried: list[Placement] = [REPLICATED] * len(node.inputs)
        found: list[Placement] = [
            x if isinstance(x, Sharded) else REPLICATED for x in map(self.placement, node.inputs)
        ]
        holders = list(zip(node.inputs, body.inputs, body.outputs, node.outputs, strict=True))
        is_first = True
        while True:
            new = [
                each if old is REPLICATED and self._can_carry(node, values, each) else old
                for old, each, values in zip(carried, found, holders, strict=True)
            ]
            if new == carried and not is_first:
                break
            carried, is_first = new, False
            self.placements.update(zip(body.inputs, carried, strict=True))
            self._forwards(body)
            found = list(map(self.placement, body.outputs))
        self.placements.update(zip(condition.inputs, carried, strict=True))
        self._forwards(condition)
        return Way(carried, carried)

    def _branches(self, node: Node) -> Way:
        for body in node.bodies:
            self._forwards(body)
        outputs = []
        for values in zip(node.outputs, *(body.outputs for body in node.bodies), strict=True):
            found = [x for x in map(self.placement, values[1:]) if x is not REPLICATED]
            outputs.append(next((x for x in found if self._can_carry(node, values, x)), REPLICATED))
        return Way([REPLICATED], outputs)

    def _can_carry(self, node: Node, values: Sequence[Value], placement: Placement) -> bool:
        is_tensor = values[0].dtype not in (tf.variant, tf.resource) and node not in self._whole
        return is_tensor and all(self._can_hold(value, placement) for value in values)

    def _backwards(self, graph: Graph, wanted: dict[Value, set[Placement]]) -> None:
        for node in reversed(graph.nodes):
            if node not in self.ways and (way := self._sliced(node, wanted)):
                self._note(node, way)
            way = self.way(node)
            for body in node.bodies:
                is_condition = node.op == "While" and body is node.bodies[0]
                results = [REPLICATED] if is_condition else way.outputs
                for value, placement in zip(body.outputs, results, strict=True):
                    wanted[value].add(placement)
                self._backwards(body, wanted)
            for value, taken in zip(node.inputs, way.inputs, strict=True):
                wanted[value].update([] if taken is None else [taken])

    def _sliced(self, node: Node, wanted: dict[Value, set[Placement]]) -> Way | None:
        """Returns the way that computes only those rows of a whole node's results that are used."""
        rule = self._known.rules.get(node)
        used = [(at, wanted[value]) for at, value in enumerate(node.outputs) if wanted[value]]
        if not (rule and used) or rule.follows_first or node in self._whole or self.is_folded(node):
            return None
        at, (first, *_) = used[0]
        way = isinstance(first, Sharded) and self._way_from(node, rule, rule.outputs[at], first)
        if not way or any(placements != {way.outputs[at]} for at, placements in used):
            return None
        return way if all(isinstance(each, Sharded) for each in way.outputs) else None

    def _find_data(self) -> set[Value]:
        """Returns the values that come from the batch or from noise, and not from weights alone."""
        found = {value for graph in self._graph.graphs() for value in graph.inputs}
        for node in self._graph.walk():
            is_source = "Random" in node.op or "Normal" in node.op or node.op == "python"
            if is_source or node.bodies or not found.isdisjoint(node.inputs):
                found.update([] if self._is_constant(node) else node.outputs)
        return found

    def _is_constant(self, node: Node) -> bool:
        shapes = [self._known.contents.get(output) for output in node.outputs]
        return all(x is not None and all(isinstance(n, int) for n in x.flat) for x in shapes)

    def _keep_effects_whole(self) -> None:
        """A part's ops may be computed again later, so they may use nothing that the step changes."""
        nodes = list(self._graph.walk())
        written = set[int]()
        updated = set[int]()
        for node in nodes:
            # An update waits for the parts' ops, unless some come after it.
            written |= updated & node.reads if node.op != "apply" else set()
            (updated if node.op == "apply" else written).update(
                () if node.op == "python" else node.writes
            )
        for node in nodes:
            if node.writes or written & node.reads:
                self._whole.update(_with_bodies(node))

    def _communicates(self, body: Graph, wanted: dict[Value, set[Placement]]) -> bool:
        if any(
            self.way(x).rows is not None and _merges(self._known, x, self.way(x))
            for x in body.nodes
        ):
            return True
        inner = [*body.inputs, *(value for each in body.nodes for value in each.outputs)]
        return any(
            self.placement(value) is not REPLICATED
            and wanted[value] - {self.placement(value), PARTIAL}
            for value in inner
            if value.dtype not in (tf.variant, tf.resource)
        )

    def _rule_out(self, nodes: Collection[Node]) -> None:
        assert not self._whole.issuperset(nodes)
        self._whole.update(nodes)
        raise _StartAgainError


def _has_opaque(way: Way) -> bool:
    return any(isinstance(each, Opaque) for each in (*way.inputs, *way.outputs))


def _terms(node: Node) -> range:
    """Returns the inputs of an additive op, but for an axis."""
    return range(len(node.inputs) - (node.op == "ConcatV2"))


def _merges(known: Shapes, node: Node, way: Way) -> bool:
    rule = known.rules.get(node)
    return bool(rule and rule.merge and REPLICATED in way.outputs)


def _with_bodies(node: Node) -> list[Node]:
    return [node, *(each for body in node.bodies for each in body.walk())]


def _container_groups(graph: Graph) -> dict[Value, Value]:
    """Returns for each container one that stands for all those which may hold the same items."""
    parents: dict[Value, Value] = {}

    def root(value: Value) -> Value:
        while parents.setdefault(value, value) is not value:
            value = parents[value]
        return value

    for value in filter(containers.is_container, graph.inputs):
        root(value)
    for node in graph.walk():
        if node.op == "While":
            condition, body = node.bodies
            columns = [node.inputs, node.outputs, condition.inputs, body.inputs, body.outputs]
        else:
            columns = [node.outputs, *(body.outputs for body in node.bodies)]
        groups = zip(*columns, strict=True) if node.bodies else [containers.containers_of(node)]
        for group in groups:
            for value in filter(containers.is_container, group):
                parents[root(value)] = root(group[0])
    return {value: root(value) for value in list(parents)}
