"""Rules of matrix products and einsums."""

import string
from collections.abc import Hashable, Sequence

from raydist.engine.partition.labels import Op, Rule
from raydist.engine.partition.rules.table import aligned, rule


def _contraction(op: Op, inputs: Sequence[str], output: str) -> Rule | None:
    """Returns the rule of an einsum. A "." stands for the axes that are broadcast."""
    if any(len(set(each)) < len(each) for each in (*inputs, output)):
        return None
    spread = []
    for at, letters in enumerate(inputs):
        start = max(letters.find("."), 0)
        count = len(op.shape(at)) - len(letters) + 1 if "." in letters else 0
        spread.append(op.shape(at)[start : start + count])
    between, shape = aligned(*spread)

    def expanded(letters: str, middle: Sequence[Hashable]) -> list[Hashable]:
        return [each for letter in letters for each in (middle if letter == "." else [letter])]

    shapes = [[each if each is None else shape[each] for each in _numbered(output, len(shape))]]
    labels = list(map(expanded, inputs, between))
    return Rule(labels, [expanded(output, range(len(shape)))], shapes=shapes)


def _numbered(letters: str, count: int) -> list[int | None]:
    return [each for letter in letters for each in (range(count) if letter == "." else [None])]


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(op: Op) -> Rule | None:
    names = ("transpose_a", "transpose_b") if op.node.op == "MatMul" else ("adj_x", "adj_y")
    left, right = (op.attrs.get(name) for name in names)
    return _contraction(op, [".ji" if left else ".ij", ".kj" if right else ".jk"], ".ik")


@rule("Einsum")
def _einsum(op: Op) -> Rule | None:
    inputs, output = op.attrs["equation"].replace("...", ".").split("->")
    assert set(inputs) <= set(string.ascii_letters + ".,")
    return _contraction(op, inputs.split(","), output)
