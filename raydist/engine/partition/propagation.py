"""Propagates placements through a graph: which tensors are sharded, and which are partial sums.

Any choice gives the same result. A forward pass shards each op that has a sharded input, and each
heavy op on data. A backward pass shards each op whose outputs are only ever sliced, such as noise.
"""

import collections
import dataclasses
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

import tensorflow as tf

from raydist.engine.partition import containers, costs, sizes
from raydist.engine.partition.graph import Graph, Node, Value
from raydist.engine.partition.resharding import PARTIAL, REPLICATED, Opaque, Placement, Sharded
from raydist.engine.partition.rules.base import OPAQUE, Labels, Rule, Scaled
from raydist.engine.partition.shapes import Shapes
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
# These assemble a weight's gradient, so they may stay partial although they enlarge the sum.
_ASSEMBLING = ("Pack", "ConcatV2", "Pad", "StridedSliceGrad", "UnsortedSegmentSum")
# These use only their input's shape, which a partial sum already has.
_SHAPE_ONLY = ("ZerosLike", "OnesLike")
ASSIGNS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
# Below this much arithmetic, sharding an axis other than the rows costs more than it saves.
_MIN_ARITHMETIC = 1 << 16


@dataclasses.dataclass(frozen=True)
class OpSharding:
    """Says with which placements one node is computed.

    Attributes:
        inputs: The placement that each input is resharded to. `None` marks an unused input.
        outputs: The placement of each output.
        rows: The size that is split among the replicas, or `None` if the node isn't sharded.
    """

    inputs: Sequence[Placement | None]
    outputs: Sequence[Placement]
    rows: Size | None = None


class _RestartError(Exception):
    """Restarts propagation, after a choice has failed and has been ruled out."""


class Plan:
    """Chooses the placement of each value of a graph, and the `OpSharding` of each node.

    Args:
        sharded: The graph's inputs that come sharded along their first axis.
        summed: The dtype and shape of each variable that is a partial sum, by its resource number.
        pieces: The number of replicas times the number of micro-batches.
        has_microbatches: Whether a replica computes several pieces, one after the other. Then no
            collective can run inside a branch or a loop that works on one piece.
    """

    def __init__(
        self,
        graph: Graph,
        known: Shapes,
        sharded: Collection[Value],
        summed: Mapping[int, Value],
        pieces: int,
        *,
        has_microbatches: bool,
    ) -> None:
        self._graph = graph
        self._known = known
        self._costs = costs.Costs(known)
        self.summed = summed
        self._pieces = pieces
        self._has_microbatches = has_microbatches
        self._inputs = {value: Sharded(0, 1, self._shape(value)[0]) for value in sharded}
        self._batch_rows = list(dict.fromkeys(each.rows for each in self._inputs.values()))
        self._groups = _container_groups(graph)
        self._items: dict[Value, Placement] = {}
        self._unsharded: set[Node] = set()
        self._data = self._find_data()
        self._stays_partial = self._find_linear_uses()
        self.placements: dict[Value, Placement] = {}
        self.shardings: dict[Node, OpSharding] = {}
        if has_microbatches:
            self._replicate_effects()
        while pieces > 1:
            try:
                self._attempt()
                break
            except _RestartError:
                continue

    def placement(self, value: Value) -> Placement:
        """Returns a value's placement. For a container, it is the placement of its items."""
        if containers.is_container(value):
            return self._items.get(self._groups[value], REPLICATED)
        return self.placements.get(value, REPLICATED)

    def sharding(self, node: Node) -> OpSharding:
        """Returns how a node is computed. By default, all its tensors are replicated."""
        if node in self.shardings:
            return self.shardings[node]
        inputs = [None if self.is_folded(node) else REPLICATED] * len(node.inputs)
        return OpSharding(inputs, [REPLICATED] * len(node.outputs))

    def is_folded(self, node: Node) -> bool:
        """Returns whether constant folding knows all the node's outputs, so it needn't run."""
        found = [self._known.contents.get(output) for output in node.outputs]
        is_pure = bool(found) and not (node.writes or node.bodies)
        return is_pure and all(x is not None and None not in x.flat for x in found)

    def _attempt(self) -> None:
        """Runs both passes once, and raises `_RestartError` if the result can't be lowered."""
        self.placements = dict(self._inputs)
        self.shardings = {}
        items = dict(self._items)
        self._forwards(self._graph)
        # Ops that came before a container's first item assumed that it was replicated.
        if any(items.get(group, REPLICATED) != each for group, each in self._items.items()):
            raise _RestartError
        wanted = collections.defaultdict[Value, set[Placement]](set)
        for value in self._graph.outputs:
            wanted[value].add(PARTIAL)
        self._backwards(self._graph, wanted)
        for value, taken in wanted.items():
            placements = {self.placement(value), *taken}
            if len(placements) > 1 and any(isinstance(each, Opaque) for each in placements):
                self._rule_out(
                    [node for node, sharding in self.shardings.items() if _has_opaque(sharding)]
                )
        for node in self._graph.walk():
            if self._has_microbatches and any(self._communicates(x, wanted) for x in node.bodies):
                self._rule_out(list(node.walk()))

    def _forwards(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.op == "While":
                self._record(node, self._loop(node))
            elif node.bodies:
                self._record(node, self._branches(node))
            else:
                self._record(node, self._choose(node))

    def _record(self, node: Node, sharding: OpSharding | None) -> None:
        self.shardings.pop(node, None)
        if sharding:
            self.shardings[node] = sharding
        for at, value in enumerate(node.outputs):
            self.placements[value] = sharding.outputs[at] if sharding else REPLICATED

    def _choose(self, node: Node) -> OpSharding | None:
        """Returns the sharding of a node that has no bodies, or `None` to replicate it."""
        if (access := containers.access_of(node)) is not None:
            return self._container(node, access)
        for value in containers.containers_of(node):
            self._replicate_container(value)
        if node.op == "resource":
            return OpSharding([], [PARTIAL]) if node.attrs["number"] in self.summed else None
        if node.op == "apply":
            return self._update(node)
        if node.op == "Assert":
            # Its message shows a replica's own rows, so that no step gathers them in case it fails.
            shown = [
                x if isinstance(x, Sharded) else REPLICATED
                for x in map(self.placement, node.inputs)
            ]
            return OpSharding([REPLICATED, *shown[1:]], [])
        has_handle = node.inputs and node.inputs[0].dtype == tf.resource
        if has_handle and self.placement(node.inputs[0]) is PARTIAL:
            return self._on_summed_variable(node)
        if self.is_folded(node):
            return None
        rule = None if node in self._unsharded else self._known.rules.get(node)
        return (rule and self._follow_inputs(node, rule)) or self._linear(node)

    def _follow_inputs(self, node: Node, rule: Rule) -> OpSharding | None:
        """Returns the sharding that follows a sharded input, and leaves the least to gather."""
        shardings = []
        followed = node.inputs[:1] if rule.follows_first else node.inputs
        for value, labels in zip(followed, rule.inputs, strict=False):
            if isinstance(placement := self.placement(value), Sharded):
                shardings.append(self._sharding_from(node, rule, labels, placement))
        found = list(filter(None, shardings))
        if not found:
            return next(self._new_shardings(node, rule), None) if costs.is_heavy(node) else None

        def gathered(sharding: OpSharding) -> int:
            return sum(
                self._costs.elements(value)
                for value, wanted in zip(node.inputs, sharding.inputs, strict=True)
                if self.placement(value) not in (wanted, REPLICATED)
            )

        return found[0] if len(found) == 1 else min(found, key=gathered)

    def _new_shardings(self, node: Node, rule: Rule) -> Iterator[OpSharding]:
        """Yields shardings for a node whose data is replicated, such as noise or gathered rows."""
        axes = [
            (labels, axis, size)
            for value, labels in zip(node.inputs, rule.inputs, strict=False)
            if value in self._data
            for axis, size in enumerate(self._known.shapes[value] or ())
        ]
        candidates = [
            (x, Sharded(axis, 1, rows)) for x, axis, _ in axes for rows in self._batch_rows
        ]
        if self._costs.arithmetic(node) >= _MIN_ARITHMETIC or not all(
            isinstance(size, int) for _, _, size in axes
        ):
            candidates += [
                (labels, Sharded(axis, 1, size))
                for labels, axis, size in axes
                if not isinstance(size, int) or size >= self._pieces
            ]
        yield from filter(None, (self._sharding_from(node, rule, *each) for each in candidates))

    def _sharding_from(
        self, node: Node, rule: Rule, labels: Labels, given: Sharded
    ) -> OpSharding | None:
        """Returns the node's sharding in which the tensor with `labels` is placed as `given`.

        It returns `None` if the rule allows no such sharding.
        """
        label = labels[given.axis] if given.axis < len(labels) else None
        name, times, over = label if isinstance(label, Scaled) else Scaled(label)
        outer = sizes.over(sizes.times(given.outer, over), times)
        if name is None or name in rule.locked or not outer:
            return None
        padded = [*rule.inputs, *[()] * (len(node.inputs) - len(rule.inputs))]
        found = [
            self._placement_for(value, each, name, outer, given.rows)
            for value, each in zip(
                node.inputs + node.outputs, [*padded, *rule.outputs], strict=True
            )
        ]
        if None in found:
            return None
        unlabelled = REPLICATED if rule.merge else PARTIAL
        outputs = [unlabelled if x is REPLICATED or not x else x for x in found[len(padded) :]]
        return OpSharding(found[: len(padded)], outputs, given.rows)

    def _placement_for(
        self, value: Value, labels: Labels, name: Hashable, outer: Size, rows: Size
    ) -> Placement | None:
        """Returns a tensor's placement if the label `name` is sharded.

        It returns `None` if the tensor has that label, but can't be proved to hold those rows.
        """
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
        """Returns whether the placement's `outer x rows` provably divides the sharded axis."""
        if not isinstance(placement, Sharded):
            return True
        shape = self._shape(value)
        block = sizes.times(placement.outer, placement.rows)
        return placement.axis < len(shape) and bool(sizes.over(shape[placement.axis], block))

    def _shape(self, value: Value) -> tuple[Size, ...]:
        return self._known.shapes[value] or ()

    def _linear(self, node: Node) -> OpSharding | None:
        """Returns the sharding that keeps a sum partial, so it can share a later collective."""
        partial = [at for at, value in enumerate(node.inputs) if self.placement(value) is PARTIAL]
        if not partial or (node in self._unsharded and self._has_microbatches):
            return None
        if node.op in _SHAPE_ONLY:
            return OpSharding([PARTIAL], [REPLICATED])
        if not all(node.inputs[at] in self._stays_partial for at in partial):
            return None
        if node.op in _ADDITIVE:
            partial = list(_terms(node))
        elif len(partial) > 1:
            return None
        inputs = [PARTIAL if at in partial else REPLICATED for at in range(len(node.inputs))]
        return OpSharding(inputs, [PARTIAL] * len(node.outputs))

    def _find_linear_uses(self) -> set[Value]:
        """Returns the values that no op needs replicated.

        Only these stay partial. Any other partial sum is summed once, early.
        """
        found = {value for graph in self._graph.graphs() for value in graph.inputs}
        found |= {value for node in self._graph.walk() for value in node.outputs}
        for node in self._graph.walk():
            is_free = node.op in (*_SHAPE_ONLY, *ASSIGNS, "apply", "While") or self.is_folded(node)
            if is_free:
                continue
            for at, value in enumerate(node.inputs):
                if not self._is_linear(node, at):
                    found.discard(value)
        return found

    def _is_linear(self, node: Node, at: int) -> bool:
        """Returns whether the node can take input `at` as a partial sum, at no extra cost."""
        if at not in (_terms(node) if node.op in _ADDITIVE else _LINEAR.get(node.op, ())):
            return False
        given = node.inputs[at].dtype
        made = node.outputs[0].dtype
        if node.op in ("Cast", "Mean", "RealDiv", "DivNoNan") and not made.is_floating:
            return False
        # Narrow integers wrap around, and the parts of a narrower float would each be rounded.
        is_number = given.is_floating or given in (tf.int32, tf.int64)
        if not is_number or (node.op == "Cast" and made.size < min(given.size, 4)):
            return False
        before, after = map(self._costs.elements, (node.inputs[at], node.outputs[0]))
        return after <= before or node.op in _ASSEMBLING

    def _on_summed_variable(self, node: Node) -> OpSharding:
        """Returns the sharding of an op on a variable that is a partial sum, such as a metric's.

        Adding to such a variable takes no collective.
        """
        rest = len(node.inputs) - 1
        if node.op in ASSIGNS:
            return OpSharding([PARTIAL] * 2, [])
        is_read = node.op == "ReadVariableOp" and not self._has_microbatches
        outputs = [PARTIAL if is_read else REPLICATED] * len(node.outputs)
        return OpSharding([PARTIAL, *[REPLICATED] * rest], outputs)

    def _update(self, node: Node) -> OpSharding:
        """Returns the sharding of an optimizer's update, which takes gradients as partial sums.

        A sparse gradient is its values and its indices, which may both stay sharded.
        """
        inputs: list[Placement | None] = [PARTIAL] * len(node.inputs)
        for at in node.attrs["sparse"]:
            values, indices = node.inputs[at : at + 2]
            own = self.placement(values)
            is_kept = isinstance(own, Sharded) and not own.axis and self._can_hold(indices, own)
            inputs[at : at + 2] = [own if is_kept else REPLICATED] * 2
        return OpSharding(inputs, [])

    def _container(self, node: Node, access: containers.Access) -> OpSharding:
        """Returns the sharding of an op on a container. The first item put in decides it."""
        container = containers.containers_of(node)[0]
        item = containers.item_of(node, access)
        group = self._groups[container]
        wanted = self.placement(container)
        is_first = access.put is not None and group not in self._items
        if item and is_first and (sharded := self._first_item(item, is_stacked=access.is_stacked)):
            self._items[group] = sharded
            wanted = sharded
        if isinstance(wanted, Sharded):
            placed = Sharded(wanted.axis + access.is_stacked, wanted.outer, wanted.rows)
            if node in self._unsharded or (item and not self._can_hold(item, placed)):
                self._replicate_container(container)
            wanted = placed
        inputs = [wanted if at == access.put else REPLICATED for at in range(len(node.inputs))]
        outputs = [wanted if at == access.got else REPLICATED for at in range(len(node.outputs))]
        return OpSharding(inputs, outputs, wanted.rows if isinstance(wanted, Sharded) else None)

    def _first_item(self, item: Value, *, is_stacked: bool) -> Sharded | None:
        """Returns the placement of a container's items, given the first tensor put into it."""
        options = [self.placement(item)]
        if is_stacked:
            options += [
                Sharded(1, 1, rows) for rows in self._batch_rows if not isinstance(rows, int)
            ]
        for each in options:
            if isinstance(each, Sharded) and each.axis >= is_stacked and self._can_hold(item, each):
                return Sharded(each.axis - is_stacked, each.outer, each.rows)
        return None

    def _replicate_container(self, container: Value) -> None:
        """Makes a container's items replicated, and restarts if they were sharded."""
        was_sharded = self.placement(container) is not REPLICATED
        self._items[self._groups[container]] = REPLICATED
        if was_sharded:
            raise _RestartError

    def _loop(self, node: Node) -> OpSharding:
        """Propagates through a loop, until the placements of its variables settle.

        Each loop variable keeps its first placement that is not replicated.
        """
        condition, body = node.bodies
        carried: list[Placement] = [REPLICATED] * len(node.inputs)
        found: list[Placement] = [
            x if isinstance(x, Sharded) else REPLICATED for x in map(self.placement, node.inputs)
        ]
        loop_variables = list(
            zip(node.inputs, body.inputs, body.outputs, node.outputs, strict=True)
        )
        is_first = True
        while True:
            new = [
                each if old is REPLICATED and self._can_carry(node, values, each) else old
                for old, each, values in zip(carried, found, loop_variables, strict=True)
            ]
            if new == carried and not is_first:
                break
            carried = new
            is_first = False
            self.placements.update(zip(body.inputs, carried, strict=True))
            self._forwards(body)
            found = list(map(self.placement, body.outputs))
        self.placements.update(zip(condition.inputs, carried, strict=True))
        self._forwards(condition)
        return OpSharding(carried, carried)

    def _branches(self, node: Node) -> OpSharding:
        """Propagates through branches. A result takes the first usable placement of a branch."""
        for body in node.bodies:
            self._forwards(body)
        outputs = []
        for values in zip(node.outputs, *(body.outputs for body in node.bodies), strict=True):
            found = [x for x in map(self.placement, values[1:]) if x is not REPLICATED]
            outputs.append(next((x for x in found if self._can_carry(node, values, x)), REPLICATED))
        return OpSharding([REPLICATED], outputs)

    def _can_carry(self, node: Node, values: Sequence[Value], placement: Placement) -> bool:
        """Returns whether a loop variable or a branch's result can have this placement."""
        is_tensor = not values[0].is_handle and node not in self._unsharded
        return is_tensor and all(self._can_hold(value, placement) for value in values)

    def _backwards(self, graph: Graph, wanted: dict[Value, set[Placement]]) -> None:
        """Records in `wanted` how each value is used, and shards nodes that are only sliced."""
        for node in reversed(graph.nodes):
            if node not in self.shardings and (sharding := self._sliced(node, wanted)):
                self._record(node, sharding)
            sharding = self.sharding(node)
            for body in node.bodies:
                is_condition = node.op == "While" and body is node.bodies[0]
                results = [REPLICATED] if is_condition else sharding.outputs
                for value, placement in zip(body.outputs, results, strict=True):
                    wanted[value].add(placement)
                self._backwards(body, wanted)
            for value, taken in zip(node.inputs, sharding.inputs, strict=True):
                if taken is not None:
                    wanted[value].add(taken)

    def _sliced(self, node: Node, wanted: dict[Value, set[Placement]]) -> OpSharding | None:
        """Returns the sharding that computes only the used rows of a replicated node, if any."""
        rule = self._known.rules.get(node)
        used = [(at, wanted[value]) for at, value in enumerate(node.outputs) if wanted[value]]
        if (
            not (rule and used)
            or rule.follows_first
            or node in self._unsharded
            or self.is_folded(node)
        ):
            return None
        at, (first, *_) = used[0]
        sharding = isinstance(first, Sharded) and self._sharding_from(
            node, rule, rule.outputs[at], first
        )
        if not sharding or any(placements != {sharding.outputs[at]} for at, placements in used):
            return None
        return sharding if all(isinstance(each, Sharded) for each in sharding.outputs) else None

    def _find_data(self) -> set[Value]:
        """Returns the values that come from the batch or from noise, and not from weights alone."""
        found = {value for graph in self._graph.graphs() for value in graph.inputs}
        for node in self._graph.walk():
            is_source = "Random" in node.op or "Normal" in node.op or node.op == "python"
            has_data = is_source or node.bodies or not found.isdisjoint(node.inputs)
            if has_data and not self._is_constant(node):
                found.update(node.outputs)
        return found

    def _is_constant(self, node: Node) -> bool:
        shapes = [self._known.contents.get(output) for output in node.outputs]
        return all(x is not None and all(isinstance(n, int) for n in x.flat) for x in shapes)

    def _replicate_effects(self) -> None:
        """Replicates the nodes that write a resource, or read one that the step changes.

        A micro-batch's ops may be recomputed later, so they must use nothing that has changed.
        """
        nodes = list(self._graph.walk())
        written = set[int]()
        updated = set[int]()
        for node in nodes:
            # An update waits for the micro-batches, so it matters only if a read comes after it.
            if node.op == "apply":
                updated |= node.writes
                continue
            written |= updated & node.reads
            if node.op != "python":
                written |= node.writes
        for node in nodes:
            if node.writes or written & node.reads:
                self._unsharded.update(node.walk())

    def _communicates(self, body: Graph, wanted: dict[Value, set[Placement]]) -> bool:
        """Returns whether a branch or a loop's body would need a collective."""
        if any(map(self._merges, body.nodes)):
            return True
        return any(
            self.placement(value) is not REPLICATED
            and wanted[value] - {self.placement(value), PARTIAL}
            for value in body.own_values()
            if not value.is_handle
        )

    def _merges(self, node: Node) -> bool:
        """Returns whether the node reduces over a sharded axis with its rule's `Merge`."""
        rule = self._known.rules.get(node)
        sharding = self.sharding(node)
        return bool(
            rule and rule.merge and sharding.rows is not None and REPLICATED in sharding.outputs
        )

    def _rule_out(self, nodes: Collection[Node]) -> None:
        """Forbids sharding these nodes, and restarts."""
        assert not self._unsharded.issuperset(nodes)
        self._unsharded.update(nodes)
        raise _RestartError


def _has_opaque(sharding: OpSharding) -> bool:
    return any(isinstance(each, Opaque) for each in (*sharding.inputs, *sharding.outputs))


def _terms(node: Node) -> range:
    """Returns the indices of an additive op's inputs, without a concatenation's axis."""
    return range(len(node.inputs) - (node.op == "ConcatV2"))


def _container_groups(graph: Graph) -> dict[Value, Value]:
    """Maps each container to a representative of all those that may hold the same items."""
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
