"""Finds each tensor's shape in terms of the open sizes, and each node's rule."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from raydist.engine.partition import containers, contents, rules, sizes
from raydist.engine.partition.graph import Graph, Node, Value
from raydist.engine.partition.labels import OPAQUE, Labels, Rule, Scaled
from raydist.engine.partition.sizes import Axis, Shape, Size
from raydist.engine.types import Array

Sketch = Sequence[Size | None] | None
"""A shape of which some sizes may be unknown."""


@dataclasses.dataclass(frozen=True)
class _Facts:
    """What holds for a tensor in each branch or turn. For a container, it holds for each item."""

    shape: tuple[Size | None, ...] | None
    content: tuple[contents.Element, ...] | None = None


class Shapes:
    """What is known of a graph before it runs. All of it is proved, and none is guessed.

    Attributes:
        shapes: Of each value. A size that is known in no other way is that `Axis` itself.
        contents: Of the small integer tensors.
        rules: Of the nodes that have one.
    """

    def __init__(self, graph: Graph, inputs: Sequence[Sketch]) -> None:
        self.shapes: dict[Value, Shape] = {}
        self.contents: dict[Value, Array] = {}
        self.rules: dict[Node, Rule | None] = {}
        self._serials: dict[Value, int] = {}
        # A container that is known to be empty has `None`.
        self._items: dict[Value, _Facts | None] = {}
        for value, shape in zip(graph.inputs, inputs, strict=True):
            self._settle(value, shape)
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

    def _settle(self, value: Value, sketch: Sketch, content: Array | None = None) -> None:
        static = value.shape
        if sketch is None or (static is not None and len(static) != len(sketch)):
            sketch = static
        self.contents.pop(value, None)
        if content is not None and contents.is_small(value):
            self.contents[value] = content
            sketch = content.shape
        if sketch is None:
            self.shapes[value] = None
            return
        serial = self._serials.setdefault(value, len(self._serials))
        pairs = enumerate(zip(static or [None] * len(sketch), sketch, strict=True))
        self.shapes[value] = tuple(
            fixed
            if fixed is not None
            else sizes.of(Axis(value, at, serial))
            if size is None
            else size
            for at, (fixed, size) in pairs
        )

    def _plain(self, node: Node) -> None:
        rule = self.rules[node] = rules.rule_for(node, self)
        found = None
        if node.outputs and all(map(contents.is_small, node.outputs)):
            given = [self.contents.get(value) for value in node.inputs]
            found = contents.evaluate(node, given, [self.shapes[value] for value in node.inputs])
        for at, output in enumerate(node.outputs):
            self._settle(output, rule and self._by_rule(node, rule, at), found and found[at])  # type: ignore[arg-type]
            if containers.is_container(output):
                self._items[output] = _Facts(None)

    def _by_rule(self, node: Node, rule: Rule, at: int) -> Sketch:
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
        held = [self._items[value] for value in node.inputs if containers.is_container(value)]
        if access.put is not None:
            facts = self._facts(node.inputs[access.put])
            assert facts
            held.append(_Facts(facts.shape and facts.shape[1:]) if access.is_stacked else facts)
        items = functools.reduce(_joined, held, None)
        for at, output in enumerate(node.outputs):
            if containers.is_container(output) or (at == access.got and not access.is_stacked):
                self._adopt(output, items)
            elif at == access.got and items and items.shape is not None:
                self._settle(output, [None, *items.shape])
            else:
                self._settle(output, None)

    def _loop(self, node: Node) -> None:
        condition, body = node.bodies
        carried = list(map(self._facts, node.inputs))
        while True:
            for value, facts in zip(body.inputs, carried, strict=True):
                self._adopt(value, facts)
            self._walk(body)
            joined = list(map(_joined, carried, self._results(body)))
            if joined == carried:
                break
            carried = joined
        for value, facts in zip([*condition.inputs, *node.outputs], carried * 2, strict=True):
            self._adopt(value, facts)
        self._walk(condition)

    def _branches(self, node: Node) -> None:
        for body in node.bodies:
            self._walk(body)
        for output, *each in zip(node.outputs, *map(self._results, node.bodies), strict=True):
            self._adopt(output, functools.reduce(_joined, each))

    def _facts(self, value: Value) -> _Facts | None:
        if containers.is_container(value):
            return self._items[value]
        content = self.contents.get(value)
        return _Facts(self.shapes[value], None if content is None else tuple(content.flat))

    def _adopt(self, value: Value, facts: _Facts | None) -> None:
        if containers.is_container(value):
            self._items[value] = facts
            self._settle(value, None)
            return
        self._settle(value, facts.shape if facts else None)
        fixed: Any = self.shapes[value]
        if facts and facts.content and contents.numbers(contents.entries(fixed)) is not None:
            self._settle(value, None, np.reshape(contents.entries(facts.content), fixed))

    def _results(self, body: Graph) -> list[_Facts | None]:
        """Returns the facts of a body's outputs, without the sizes that mean nothing outside it."""
        inner = {*body.inputs, *(value for node in body.nodes for value in node.outputs)}

        def outside(entries: Sequence[Size | None] | None) -> tuple[Size | None, ...] | None:
            return None if entries is None else tuple(map(kept, entries))

        def kept(size: Size | None) -> Size | None:
            symbols = () if size is None else sizes.symbols_in(size)
            return None if any(isinstance(x, Axis) and x.value in inner for x in symbols) else size

        found = map(self._facts, body.outputs)
        return [each and _Facts(outside(each.shape), outside(each.content)) for each in found]


def _joined(one: _Facts | None, other: _Facts | None) -> _Facts | None:
    if one is None or other is None:
        return one or other

    def shared(left: Any, right: Any) -> tuple[Size | None, ...] | None:
        if left is None or right is None or len(left) != len(right):
            return None
        return tuple(x if x == y else None for x, y in zip(left, right, strict=True))

    return _Facts(shared(one.shape, other.shape), shared(one.content, other.content))
