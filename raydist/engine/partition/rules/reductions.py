"""Holds the rules of ops that reduce some axes or work along them, and of matrix products."""

import functools
import string
from collections.abc import Hashable, Sequence

from raydist.engine.partition.rules import local_ops
from raydist.engine.partition.rules.base import Labels, Op, Rule, aligned, rule, shape_entries
from raydist.engine.partition.sizes import Size


def _reduced(op: Op) -> tuple[list[int], Labels, list[Size | None]]:
    """Returns the axes that a reduction reduces, and its output's labels and shape."""
    reduced = op.axes_in(1, len(op.shape(0)))
    shape = op.shape(0)
    kept = [at for at in op.axes(0) if at not in reduced or op.attrs.get("keep_dims")]
    labels = [None if at in reduced else at for at in kept]
    return reduced, labels, [1 if at in reduced else shape[at] for at in kept]


@rule("Sum Mean")
def _sum(op: Op) -> Rule:
    reduced, labels, shape = _reduced(op)
    is_mean = op.node.op == "Mean"
    # A mean of integers is rounded, so it is no weighted sum of local means.
    locked = reduced if is_mean and op.node.inputs[0].dtype.is_integer else ()
    return Rule([op.axes(0)], [labels], locked, [shape], is_mean=is_mean)


@rule("Max Min Any All")
def _extreme(op: Op) -> Rule:
    reduced, labels, shape = _reduced(op)
    merge = local_ops.extreme(op.node.op, reduced, bool(op.attrs.get("keep_dims")))
    return Rule([op.axes(0)], [labels], shapes=[shape], merge=merge)


@rule("Prod ArgMax ArgMin EuclideanNorm ReduceJoin")
def _other_reduction(op: Op) -> Rule:
    reduced, labels, shape = _reduced(op)
    return Rule([op.axes(0)], [labels], reduced, [shape])


@rule("L2Loss")
def _l2_loss(op: Op) -> Rule:
    return Rule([op.axes(0)], [[]])


@rule("moments")
def _moments(op: Op) -> Rule:
    reduced, labels, shape = _reduced(op)
    return Rule([op.axes(0)], [labels] * 2, shapes=[shape] * 2, merge=local_ops.moments(reduced))


@rule("sum_to")
def _sum_to(op: Op) -> Rule | None:
    shape = op.shape(0)
    wanted = op.sizes(1)
    extra = len(shape) - len(wanted)
    if None in wanted or extra < 0:
        return None
    padded = [*[1] * extra, *wanted]
    labels = [None if size == 1 else at for at, size in enumerate(padded)][extra:]
    made = Rule([op.axes(0)], [labels], shapes=[wanted], entries=shape_entries(1, wanted))
    if all(isinstance(new, int) or new == old for new, old in zip(padded, shape, strict=True)):
        reduced = [at for at, size in enumerate(padded) if size == 1 and shape[at] != 1]
        made.fn = functools.partial(local_ops.sum_over, reduced, extra)
    return made


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2")
def _along_axes(op: Op) -> Rule:
    return Rule([op.axes(0)], [op.axes(0)], locked=op.axes_in(1, len(op.shape(0))))


@rule("Roll")
def _roll(op: Op) -> Rule:
    return Rule([op.axes(0)], [op.axes(0)], op.axes_in(2, len(op.shape(0))))


@rule("ReverseSequence")
def _reverse_sequence(op: Op) -> Rule:
    rank = len(op.shape(0))
    rows = op.attrs.get("batch_dim", 0) % rank
    steps = op.attrs["seq_dim"] % rank
    return Rule([op.axes(0), [rows]], [op.axes(0)], [steps])


@rule("group_sum")
def _group_sum(op: Op) -> Rule:
    """Shards batch norm's sum over a group of rows as the layer's input is sharded."""
    return Rule([["row"], ["row"]], [["row"]], shapes=[op.shape(1)], follows_first=True)


def _contraction(op: Op, inputs: Sequence[str], output: str) -> Rule | None:
    """Returns the rule of an einsum. A "." in the letters stands for the broadcast batch axes."""
    if any(len(set(each)) < len(each) for each in (*inputs, output)):
        return None
    batch_shapes = []
    for at, letters in enumerate(inputs):
        start = max(letters.find("."), 0)
        count = len(op.shape(at)) - len(letters) + 1 if "." in letters else 0
        batch_shapes.append(op.shape(at)[start : start + count])
    batch_labels, shape = aligned(*batch_shapes)

    def expanded(letters: str, middle: Sequence[Hashable]) -> list[Hashable]:
        return [each for letter in letters for each in (middle if letter == "." else [letter])]

    shapes = [[each if each is None else shape[each] for each in _numbered(output, len(shape))]]
    labels = list(map(expanded, inputs, batch_labels))
    return Rule(labels, [expanded(output, range(len(shape)))], shapes=shapes)


def _numbered(letters: str, count: int) -> list[int | None]:
    """Returns for each output axis its number among the `count` batch axes, or else `None`."""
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
