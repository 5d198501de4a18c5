"""The table of rules, and what several families of them share."""

from collections.abc import Callable, Hashable, Sequence

from raydist.engine.partition import sizes
from raydist.engine.partition.graph import Node
from raydist.engine.partition.labels import AxisCount, Known, Op, Rule, UnknownError
from raydist.engine.partition.sizes import Size

MakeRule = Callable[[Op], Rule | None]
RULES: dict[str, MakeRule] = {}


def rule_for(node: Node, known: Known) -> Rule | None:
    make = RULES.get(node.op)
    try:
        return make(Op(node, known)) if make else None
    except UnknownError:
        return None


def rule(names: str) -> Callable[[MakeRule], MakeRule]:
    """Enters a function in the table, for the ops that have these names."""

    def enter(make: MakeRule) -> MakeRule:
        RULES.update(dict.fromkeys(names.split(), make))
        return make

    return enter


def aligned(*shapes: Sequence[Size]) -> tuple[list[list[Hashable]], list[Size]]:
    """Returns the labels of shapes that are broadcast, and the result's shape."""
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    labels: list[list[Hashable]] = []
    for shape in shapes:
        axes = range(rank - len(shape), rank)
        for axis, size in zip(axes, shape, strict=True):
            result[axis] = sizes.broadcast(result[axis], size)
        labels.append([None if n == 1 else axis for axis, n in zip(axes, shape, strict=True)])
    return labels, result


def shape_entries(operand: int, shape: Sequence[Size | None]) -> dict[int, list[AxisCount]]:
    """Returns the entries of an operand that is the output's shape."""
    return {at: [AxisCount(operand, at, size)] for at, size in enumerate(shape) if size is not None}


def where_known(shape: Sequence[Size | None]) -> list[Hashable]:
    return [None if size is None else axis for axis, size in enumerate(shape)]
