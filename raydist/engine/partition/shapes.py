"""Infers each tensor's shape in terms of symbolic sizes, and finds each node's rule."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from raydist.engine.partition import constant_folding, containers, rules, sizes
from raydist.engine.partition.graph import Graph, Node, Value
from raydist.engine.partition.rules.base import OPAQUE, Labels, Rule, Scaled
from raydist.engine.partition.sizes import Axis, Shape, Size
from raydist.engine.types import Array

PartialShape = Sequence[Size | None] | None
"""A partial shape is one of which some sizes, or even the rank, may be unknown."""


@dataclasses.dataclass(frozen=True)
class _Facts:
    """Holds what is true of a tensor in every branch or iteration, or of a container's items."""

    shape: tuple[Size | None, ...] | None
    content: tuple[constant_folding.Element, ...] | None = None


class Shapes:
    """Infers what is known of a graph before it runs. All of it is proved, and none is guessed.

    Attributes:
        shapes: Each value's global shape. A size that can't be inferred is a new `Axis` symbol.
        contents: The entries of the small integer tensors, from constant folding.
        rules: Each node's rule, or `None`. Control flow and container ops are left out.
    """

    def __init__(self, graph: Graph, inputs: Sequence[PartialShape]) -> None:
        self.shapes: dict[Value, Shape] = {}
        self.contents: dict[Value, Array] = {}
        self.rules: dict[Node, Rule | None] = {}
        self._serials: dict[Value, int] = {}
        # A container that is known to be empty has `None`.
        self._items: dict[Value, _Facts | None] = {}
        for value, shape in zip(graph.inputs, inputs, strict=True):
            self._record(value, shape)
        self._walk(graph)

    def _walk(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.op == "While":
                self._loop(node)
            elif node.bodies:
                self._branches(node)
            elif (access := containers.access_of(node)) is not None:
                self._container(node, access)
            else:
                self._plain(node)

    def _record(self, value: Value, inferred: PartialShape, content: Array | None = None) -> None:
        """Records a value's shape and content. Static sizes win, and unknown ones get symbols."""
        static = value.shape
        if inferred is None or (static is not None and len(static) != len(inferred)):
            inferred = static
        self.contents.pop(value, None)
        if content is not None and constant_folding.is_small(value):
            self.contents[value] = content
            inferred = content.shape
        if inferred is None:
            self.shapes[value] = None
            return
        serial = self._serials.setdefault(value, len(self._serials))
        shape: list[Size] = []
        for at, size in enumerate(inferred):
            fixed = static[at] if static else None
            if fixed is not None:
                shape.append(fixed)
            elif size is not None:
                shape.append(size)
            else:
                shape.append(sizes.of(Axis(value, at, serial)))
        self.shapes[value] = tuple(shape)

    def _plain(self, node: Node) -> None:
        rule = rules.rule_for(node, self)
        self.rules[node] = rule
        found = None
        if node.outputs and all(map(constant_folding.is_small, node.outputs)):
            given = [self.contents.get(value) for value in node.inputs]
            found = constant_folding.evaluate(
                node, given, [self.shapes[value] for value in node.inputs]
            )
        for at, output in enumerate(node.outputs):
            self._record(output, rule and self._by_rule(node, rule, at), found and found[at])  # type: ignore[arg-type]
            if containers.is_container(output):
                self._items[output] = _Facts(None)

    def _by_rule(self, node: Node, rule: Rule, at: int) -> PartialShape:
        """Returns the shape of output `at`, from the rule's shapes and its inputs' labels."""
        labels: Labels = rule.outputs[at]
        if labels is OPAQUE:
            return None
        shape: list[Size | None] = list(rule.shapes[at]) if rule.shapes else [None] * len(labels)
        if None in shape:
            lengths = {
                label: size
                for value, each in reversed(list(zip(node.inputs, rule.inputs, strict=False)))
                for label, size in zip(each, self.shapes[value] or (), strict=False)
                if label is not None and not isinstance(label, Scaled)
            }
            for axis, label in enumerate(labels[: len(shape)]):
                shape[axis] = lengths.get(label) if shape[axis] is None else shape[axis]
        return shape

    def _container(self, node: Node, access: containers.Access) -> None:
        stored = [self._items[value] for value in node.inputs if containers.is_container(value)]
        if access.put is not None:
            facts = self._facts(node.inputs[access.put])
            assert facts
            stored.append(_Facts(facts.shape and facts.shape[1:]) if access.is_stacked else facts)
        items = functools.reduce(_common_facts, stored, None)
        for at, output in enumerate(node.outputs):
            if containers.is_container(output) or (at == access.got and not access.is_stacked):
                self._adopt(output, items)
            elif at == access.got and items and items.shape is not None:
                self._record(output, [None, *items.shape])
            else:
                self._record(output, None)

    def _loop(self, node: Node) -> None:
        """Infers a loop's shapes, and repeats until the facts hold for every iteration."""
        condition, body = node.bodies
        carried = list(map(self._facts, node.inputs))
        while True:
            for value, facts in zip(body.inputs, carried, strict=True):
                self._adopt(value, facts)
            self._walk(body)
            merged = list(map(_common_facts, carried, self._results(body)))
            if merged == carried:
                break
            carried = merged
        for value, facts in zip([*condition.inputs, *node.outputs], carried * 2, strict=True):
            self._adopt(value, facts)
        self._walk(condition)

    def _branches(self, node: Node) -> None:
        for body in node.bodies:
            self._walk(body)
        for output, *each in zip(node.outputs, *map(self._results, node.bodies), strict=True):
            self._adopt(output, functools.reduce(_common_facts, each))

    def _facts(self, value: Value) -> _Facts | None:
        if containers.is_container(value):
            return self._items[value]
        content = self.contents.get(value)
        return _Facts(self.shapes[value], None if content is None else tuple(content.flat))

    def _adopt(self, value: Value, facts: _Facts | None) -> None:
        """Records facts as the shape and content of a value, or of a container's items."""
        if containers.is_container(value):
            self._items[value] = facts
            self._record(value, None)
            return
        self._record(value, facts.shape if facts else None)
        fixed: Any = self.shapes[value]
        if (
            facts
            and facts.content
            and constant_folding.numbers(constant_folding.entries(fixed)) is not None
        ):
            self._record(value, None, np.reshape(constant_folding.entries(facts.content), fixed))

    def _results(self, body: Graph) -> list[_Facts | None]:
        """Returns the facts of a body's outputs, without the sizes that mean nothing outside it."""
        inner = body.own_values()

        def outside(entries: Sequence[Size | None] | None) -> tuple[Size | None, ...] | None:
            return None if entries is None else tuple(map(kept, entries))

        def kept(size: Size | None) -> Size | None:
            symbols = () if size is None else sizes.symbols_in(size)
            return None if any(isinstance(x, Axis) and x.value in inner for x in symbols) else size

        found = map(self._facts, body.outputs)
        return [each and _Facts(outside(each.shape), outside(each.content)) for each in found]


def _common_facts(one: _Facts | None, other: _Facts | None) -> _Facts | None:
    """Returns the facts that both have in common. `None`, an empty container, adds nothing."""
    if one is None or other is None:
        return one or other

    def shared(left: Any, right: Any) -> tuple[Size | None, ...] | None:
        if left is None or right is None or len(left) != len(right):
            return None
        return tuple(x if x == y else None for x, y in zip(left, right, strict=True))

    return _Facts(shared(one.shape, other.shape), shared(one.content, other.content))
