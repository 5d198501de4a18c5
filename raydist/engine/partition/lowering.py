"""Builds the graph that each replica runs, from a plan. It is the same graph for all of them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from raydist.engine.partition import containers, doubts, glue, own_rows, shares
from raydist.engine.partition.builder import Builder
from raydist.engine.partition.division import Division, Layout, RowGroupDivision
from raydist.engine.partition.graph import OUTSIDE, Graph, Node, Value, like
from raydist.engine.partition.labels import Merge, Rule
from raydist.engine.partition.placement import ASSIGNS, Plan, Way
from raydist.engine.partition.reading import resource_number
from raydist.engine.partition.shapes import Shapes
from raydist.engine.partition.shares import PARTIAL, REPLICATED, Padding, Placement, Sharded
from raydist.engine.partition.sizes import Size

# These have a handle, but it is of a summary writer or an iterator, which the job has only once.
_ONCE = ("Write", "IteratorGetNext")


@dataclasses.dataclass
class Origins:
    """What the parts of a replica's graph stand for in the old one, whose sizes are known.

    Attributes:
        values: For those that go to a collective, the old value and how much of it they hold.
        loops: The old loops, by the new conditions.
    """

    values: dict[Value, tuple[Value, Placement | None]] = dataclasses.field(default_factory=dict)
    loops: dict[Graph, Node] = dataclasses.field(default_factory=dict)


class Lowering:
    """One replica's graph. Its outputs are that replica's terms of the old graph's.

    Args:
        aggregated: As in a `Partition`.
    """

    def __init__(
        self,
        graph: Graph,
        known: Shapes,
        plan: Plan,
        layout: Layout,
        blocks: dict[Size, RowGroupDivision],
        aggregated: Mapping[int, str],
    ) -> None:
        self._known = known
        self._plan = plan
        self._layout = layout
        self._aggregated = aggregated
        self._versions: dict[tuple[Value, object], Value] = {}
        self.origins = Origins()
        self._packed: dict[object, Value] = {}
        self._homes: dict[Node, Graph] = {}
        self._of_batch = own_rows.made_from_inputs(graph) if aggregated else set()
        self._of_others = own_rows.made_from_others_rows(graph) if aggregated else set()
        self._batch_rows = next((rows for rows in blocks if blocks[rows].is_batch), 0)
        self._may_differ = doubts.in_doubt(graph, plan) if layout.replicas > 1 else set()
        self._builder = builder = Builder(lambda value: self._get(value, plan.placement(value)))
        self._call = builder.call
        is_even = min(layout.replicas, layout.microbatches) > 1 and any(
            node.op == "group_sum" and node.attrs["spans_replicas"] for node in graph.walk()
        )
        self._division = Division(builder, layout, blocks, is_even=is_even)
        self.graph = builder.top
        self.graph.inputs = list(map(self._input, graph.inputs))
        self._lower(graph)
        self.graph.outputs = list(map(self._term, graph.outputs))
        self.graph.prune()

    def _input(self, value: Value) -> Value:
        own = self._plan.placement(value)
        given = self._new(value, own)
        if not isinstance(own, Sharded):
            self._versions[value, own] = given
            return given
        where = self._division.block(own.rows), self._builder.sharded(own)
        term = self._call(shares.place, *where, given, gives=like(value))
        self._versions[value, "term"] = term
        if part := self._division.part(given, own.rows, self._new(value, own)):
            self._versions[value, own] = part
        return given

    def _new(self, value: Value, placement: Placement | None) -> Value:
        shape = self._known.shapes[value]
        if shape is None:
            return like(value)
        axis = placement.axis if isinstance(placement, Sharded) else None
        static = [n if isinstance(n, int) and at != axis else None for at, n in enumerate(shape)]
        return Value(value.dtype, tuple(static))

    def _get(self, value: Value, wanted: Placement | None) -> Value:
        """Returns the tensor that holds a value in some placement, and makes it if need be."""
        own = self._plan.placement(value)
        if value.dtype in (tf.variant, tf.resource):
            return self._versions[value, "handle"]
        if (value, wanted) not in self._versions:
            gives = self._new(value, wanted)
            if isinstance(wanted, Sharded):
                whole = self._get(value, REPLICATED)
                made = self._call(shares.take, *self._where(wanted), whole, gives=gives)
            elif wanted is REPLICATED:
                made = self._all_sum(self._term(value))
            elif isinstance(own, Sharded):
                made = self._call(
                    shares.place, *self._where(own), self._get(value, own), gives=gives
                )
            else:
                made = self._first_only(self._division.piece, self._get(value, REPLICATED))
            self._versions[value, wanted] = made
        return self._versions[value, wanted]

    def _term(self, value: Value) -> Value:
        """Returns a replica's term of a value, over all its micro-batches."""
        if (value, "term") not in self._versions:
            if self._plan.placement(value) is REPLICATED:
                made = self._first_only(self._division.replica, self._get(value, REPLICATED))
            else:
                made = self._collect("sum", self._get(value, PARTIAL))
            self._versions[value, "term"] = made
        self.origins.values[self._versions[value, "term"]] = value, PARTIAL
        return self._versions[value, "term"]

    def _agreed(self, value: Value) -> Value:
        """Returns a whole value, which is the first replica's if theirs may differ in the last bits."""
        is_safe = value not in self._may_differ or value.dtype in (tf.variant, tf.resource)
        return self._get(value, REPLICATED) if is_safe else self._all_sum(self._term(value))

    def _first_only(self, index: int | Value, tensor: Value) -> Value:
        if isinstance(index, int):
            return tensor
        return self._call(glue.first_only, index, tensor, gives=like(tensor))  # type: ignore[no-any-return]

    def _collect(self, how: str, tensor: Value) -> Value:
        if self._layout.microbatches == 1:
            return tensor
        assert self._builder.home(tensor) is self.graph
        return self._builder.hoist(Node("collect", [tensor], [like(tensor)], {"how": how}))[0]

    def _all_sum(self, term: Value, op: str = "all_sum") -> Value:
        if self._layout.replicas == 1:
            return term
        # A loop or a branch may be a micro-batch's, and then so are the sums in it.
        if self._layout.microbatches > 1 and self._builder.home(term) is not self.graph:
            op = "sum_now"
        name = self._builder.source.name
        return self._builder.hoist(Node(op, [term], [like(term)], name=name))[0]

    def _where(self, placement: Sharded) -> tuple[shares.Share, Sharded]:
        return self._division.share(placement.rows), self._builder.sharded(placement)

    def _keep(
        self, values: Sequence[Value], placements: Sequence[Placement], made: Sequence[Value]
    ) -> None:
        for value, placement, each in zip(values, placements, made, strict=True):
            is_handle = value.dtype in (tf.variant, tf.resource)
            self._versions[value, "handle" if is_handle else placement] = each

    def _lower(self, graph: Graph) -> None:
        for node in graph.nodes:
            self._builder.source, way = node, self._plan.way(node)
            self._homes[node] = self._builder.graph
            self._keep(node.outputs, way.outputs, self._node(node, way))

    def _node(self, node: Node, way: Way) -> Sequence[Value]:
        if node.op not in ("Const", "constant") and self._plan.is_folded(node):
            return list(map(self._folded, node.outputs))
        if node.bodies:
            return self._control_flow(node, way)
        if node.op == "apply":
            return self._update(node, way)
        if node.inputs and node.inputs[0].dtype == tf.resource:
            if node.writes and (how := self._aggregated.get(resource_number(node.inputs[0]))):
                inputs = [self._own(value, how) for value in node.inputs]
                return self._copy(node, inputs, [], op="write", attrs={"op": node.op})
            if way.inputs[0] is PARTIAL:
                return self._of_summed(node, way)
        if node.writes:
            return self._effect(node, way)
        inputs = list(map(self._get, node.inputs, way.inputs))
        rule = self._known.rules.get(node)
        if way.rows is None:
            return self._copy(node, inputs, way.outputs, fn=(rule and rule.fn) or node.fn)
        if (access := containers.access_of(node)) is not None:
            return self._container(node, way, access, inputs)
        assert rule
        return self._divided(node, way, rule, inputs)

    def _copy(
        self, node: Node, inputs: Sequence[Value], outputs: Sequence[Placement], **changes: Any
    ) -> list[Value]:
        made = list(map(self._new, node.outputs, outputs))
        return self._builder.add(
            dataclasses.replace(node, inputs=list(inputs), outputs=made, **changes)
        )

    def _folded(self, value: Value) -> Value:
        content = self._known.contents[value]
        gives = self._new(value, REPLICATED)
        if all(isinstance(size, int) for size in content.flat):
            attrs = {"value": np.array(content, value.dtype.as_numpy_dtype)}
            return self._builder.hoist(Node("constant", [], [gives], attrs))[0]
        key = tuple(content.flat), content.shape, value.dtype
        if key not in self._packed:
            entries = [self._builder.size(size, value.dtype) for size in content.flat]
            arguments = entries, content.shape, value.dtype
            self._packed[key] = self._builder.on_host(glue.pack, *arguments, gives=gives)
        return self._packed[key]

    def _divided(self, node: Node, way: Way, rule: Rule, inputs: list[Value]) -> Sequence[Value]:
        sharded = next(x for x in (*way.outputs, *way.inputs) if isinstance(x, Sharded))
        share, placement = self._where(sharded)
        if node.op == "group_sum":
            return self._group_sum(node, sharded, inputs[1])
        if isinstance(way.outputs[0], Sharded):
            for entry in rule.entries.get(way.outputs[0].axis, ()):
                inputs[entry.operand] = self._with_local(
                    inputs[entry.operand], entry.position, entry.size, share
                )
        elif rule.merge:
            return self._merged(node, rule.merge, sharded, inputs)
        if PARTIAL in way.outputs and share.padding is Padding.FIXED:
            for at, each in enumerate(way.inputs):
                if isinstance(each, Sharded):
                    inputs[at] = self._call(
                        shares.unpadded, *self._where(each), inputs[at], gives=like(inputs[at])
                    )
        if rule.local_fn:
            gives = list(map(self._new, node.outputs, way.outputs))
            made = self._call(rule.local_fn, share, placement, *inputs, gives=gives, stays=True)
        else:
            made = self._copy(node, inputs, way.outputs, fn=rule.fn or node.fn)
        is_plain = not rule.is_mean and share.padding is not Padding.STAND_IN
        return [
            self._call(glue.as_term, share, rule.is_mean, each, gives=like(each))
            if placement is PARTIAL and not is_plain
            else each
            for each, placement in zip(made, way.outputs, strict=True)
        ]

    def _group_sum(self, node: Node, sharded: Sharded, part: Value) -> Sequence[Value]:
        """The group is the rows that one replica, or all, compute at once."""
        gives = Value(part.dtype, part.shape and (1, *part.shape[1:]))
        term = self._call(glue.sum_of_rows, *self._where(sharded), part, gives=gives)
        total = self._all_sum(term, "sum_now") if node.attrs["spans_replicas"] else term
        return [self._call(glue.spread, total, part, gives=like(part))]

    def _merged(
        self, node: Node, merge: Merge, sharded: Sharded, inputs: list[Value]
    ) -> Sequence[Value]:
        each = self._new(node.outputs[0], REPLICATED).shape
        length = merge.length or self._layout.pieces
        term = Value(merge.dtype or inputs[0].dtype, None if each is None else (length, *each))
        self._call(merge.terms, *self._where(sharded), *inputs, gives=term, stays=True)
        term = self._collect("sum", term)
        results = list(map(like, node.outputs))
        self.origins.values[term] = node.outputs[0], PARTIAL
        shape = list(map(self._builder.size, self._known.shapes[node.inputs[0]] or ()))
        self._call(merge.finish, self._all_sum(term), shape, inputs[0].dtype, gives=results)
        return results

    def _with_local(self, operand: Value, position: int, size: Size, share: shares.Share) -> Value:
        arguments = operand, position, self._builder.size(size), share
        return self._builder.on_host(glue.with_local_length, *arguments, gives=like(operand))  # type: ignore[no-any-return]

    def _container(
        self, node: Node, way: Way, access: containers.Access, inputs: list[Value]
    ) -> Sequence[Value]:
        """A container's own idea of its items' shape leaves the sharded axis open."""
        own = self._plan.placement(containers.containers_of(node)[0])
        assert isinstance(own, Sharded)
        item = containers.item_of(node, access)
        share = self._division.share(own.rows)
        shape = (self._known.shapes[item] or ())[access.is_stacked :] if item else ()
        if access.shape is not None:
            operand = inputs[access.shape]
            length = self._builder.size(shape[own.axis]) if item else -1
            arguments = operand, own.axis, len(shape), length, share
            gives = Value(operand.dtype)
            inputs[access.shape] = self._builder.on_host(glue.item_shape, *arguments, gives=gives)
        changes = {}
        if node.op == "OptionalGetValue":
            shapes = [self._new(node.outputs[0], way.outputs[0]).shape]
            changes["definition"] = node.definition.with_shapes("output_shapes", shapes)
        made = self._copy(node, inputs, way.outputs, **changes)
        if node.op == "TensorListElementShape":
            return [
                self._call(glue.item_shape, made[0], own.axis, 0, -1, share, gives=like(made[0]))
            ]
        return made

    def _control_flow(self, node: Node, way: Way) -> Sequence[Value]:
        """Replicas may meet inside, so all must go the same way."""
        is_loop = node.op == "While"
        inputs = (
            list(map(self._get, node.inputs, way.inputs))
            if is_loop
            else [self._agreed(node.inputs[0])]
        )
        bodies = []
        for old in node.bodies:
            with self._builder.body(list(map(self._new, old.inputs, way.inputs))) as body:
                self._keep(old.inputs, way.inputs[: len(old.inputs)], body.inputs)  # type: ignore[arg-type]
                self._lower(old)
                if is_loop and old is node.bodies[0]:
                    body.outputs = [self._agreed(old.outputs[0])]
                else:
                    body.outputs = list(map(self._get, old.outputs, way.outputs))
            bodies.append(body)
        self.origins.loops[bodies[0]] = node
        return self._copy(node, inputs, way.outputs, bodies=bodies)

    def _update(self, node: Node, way: Way) -> Sequence[Value]:
        """Gradients go to the update as terms, unless all are known to be the same everywhere."""
        count = node.attrs["gradients"]
        gradients = node.inputs[:count]
        handles = [self._get(x, None) for x in node.inputs[count:]]
        is_summed = all(self._plan.placement(x) is REPLICATED for x in gradients)
        is_summed = is_summed and self._may_differ.isdisjoint(gradients)
        inputs = [self._get(x, REPLICATED) for x in gradients] if is_summed else []
        sparse = {at + part: part for at in node.attrs["sparse"] for part in (0, 1)}
        for at, (value, own) in enumerate(
            [] if is_summed else zip(gradients, way.inputs, strict=False)
        ):
            if at not in sparse:
                inputs.append(self._term(value))
                continue
            part = self._get(value, own)
            gives = Value(value.dtype, part.shape and (None, *part.shape[1:]))
            if isinstance(own, Sharded):
                real = self._call(glue.real_rows, *self._where(own), part, gives=gives)
                inputs.append(self._collect("concat", real))
            else:
                arguments = self._division.replica, bool(self._layout.fixed_rows), part
                inputs.append(self._call(glue.first_rows_only, *arguments, gives=gives))
            self.origins.values[inputs[-1]] = value, own
        attrs = node.attrs | {"is_summed": is_summed}
        return self._copy(node, inputs + handles, [], attrs=attrs, is_compiled=False)

    def _of_summed(self, node: Node, way: Way) -> Sequence[Value]:
        """For any op but a read or an assignment, the variable is made whole for a moment."""
        handle = self._get(node.inputs[0], None)
        if node.op in ASSIGNS:
            return self._copy(node, [handle, self._term(node.inputs[1])], [])
        if node.op == "ReadVariableOp":
            (term,) = self._copy(node, [handle], way.outputs)
            return [term if way.outputs[0] is PARTIAL else self._all_sum(term)]
        inputs = [self._get(value, REPLICATED) for value in node.inputs]
        number = resource_number(node.inputs[0])
        effects = frozenset([number])

        def rewrite(change: Any) -> None:
            own = like(self._plan.summed[number])
            read = functools.partial(glue.read, own.dtype)
            self._builder.add(Node("read", [handle], [own], fn=read, reads=effects))
            self._builder.add(
                Node("assign", [handle, change(own)], [], fn=glue.assign, writes=effects)
            )

        rewrite(self._all_sum)
        made = self._copy(node, inputs, way.outputs)
        rewrite(functools.partial(self._first_only, self._division.replica))
        return made

    def _effect(self, node: Node, way: Way) -> Sequence[Value]:
        """Each replica writes to its own variables. Anything else happens once, on the first."""
        if node.op == "Assert":
            shown = map(self._get, node.inputs[1:], way.inputs[1:])
            return self._copy(node, [self._agreed(node.inputs[0]), *shown], [])
        has_handles = any(x.dtype in (tf.resource, tf.variant) for x in node.inputs + node.outputs)
        is_outside = OUTSIDE in node.writes and not has_handles
        outputs = [REPLICATED] * len(node.outputs)
        if self._layout.replicas == 1 or not (is_outside or node.op.startswith(_ONCE)):
            return self._copy(node, list(map(self._agreed, node.inputs)), outputs)
        inputs = [self._get(value, REPLICATED) for value in node.inputs]
        replica = self._division.replica
        is_first = self._builder.on_host(shares.is_zero, replica, gives=Value(tf.bool, ()))
        with self._builder.body() as first:
            first.outputs = self._copy(node, inputs, outputs)
        with self._builder.body() as others:
            zeros = [functools.partial(tf.zeros, (), value.dtype) for value in node.outputs]
            others.outputs = [
                self._builder.add(Node("zero", [], [Value(value.dtype, ())], fn=fn))[0]
                for value, fn in zip(node.outputs, zeros, strict=True)
            ]
        made = [Value(value.dtype) for value in node.outputs]
        effects = {"reads": node.reads, "writes": node.writes}
        self._builder.add(Node("If", [is_first], made, bodies=[first, others], **effects))  # type: ignore[arg-type]
        return list(map(self._broadcast, made, node.outputs))

    def _broadcast(self, own: Value, value: Value) -> Value:
        """The others learn the first replica's shape, and then its values."""
        call = functools.partial(self._call, is_compiled=False)
        header = self._all_sum(call(glue.header, own, gives=Value(tf.int64, (glue.HEADER,))))
        flat = call(
            glue.flat_term, self._division.replica, header, own, gives=Value(own.dtype, (None,))
        )
        return call(glue.shaped, header, self._all_sum(flat), gives=self._new(value, REPLICATED))  # type: ignore[no-any-return]

    def _own(self, value: Value, aggregation: str) -> Value:
        """Returns what a replica would get if it ran the old graph on its own rows alone."""
        own = self._plan.placement(value)
        node = value.node
        meaning = own_rows.meaning_of(node)
        if meaning == "first_row":
            first = self._division.block(self._batch_rows).first
            return self._builder.on_host(tf.convert_to_tensor, first, gives=like(value))  # type: ignore[no-any-return]
        if meaning:
            return self._term(value) if meaning == "term" else self._get(value, REPLICATED)
        is_opaque = not node or not node.inputs or node.reads or node.writes or node.bodies
        if isinstance(own, Sharded) and (is_opaque or value not in self._of_others):
            return self._get(value, own)
        if not node or is_opaque:
            # What a branch, a loop or Python makes of the whole batch is counted once.
            is_once = aggregation == "sum" and node and (node.bodies or node.op == "python")
            is_term = is_once and value in self._of_batch and value.dtype.is_numeric
            return self._term(value) if is_term else self._get(value, REPLICATED)
        if (value, aggregation) not in self._versions:
            inputs = [self._own(each, aggregation) for each in node.inputs]
            outputs = [Value(each.dtype) for each in node.outputs]
            again = dataclasses.replace(node, inputs=inputs, outputs=outputs)
            self._builder.add(again, self._homes[node])
            for old, new in zip(node.outputs, outputs, strict=True):
                self._versions[old, aggregation] = new
        return self._versions[value, aggregation]
