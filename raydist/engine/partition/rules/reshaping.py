"""Holds the rules of ops that give the same values another shape, or repeat them."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence

from raydist.engine.partition import sizes
from raydist.engine.partition.rules import local_ops
from raydist.engine.partition.rules.base import (
    AxisCount,
    Labels,
    Op,
    Rule,
    Scaled,
    rule,
    shape_entries,
)
from raydist.engine.partition.sizes import Size


@rule("Transpose ConjugateTranspose")
def _transpose(op: Op) -> Rule:
    return Rule([op.axes(0)], [op.axes_in(1, len(op.shape(0)))])


@rule("ExpandDims")
def _expand_dims(op: Op) -> Rule:
    shape = op.shape(0)
    axes = op.axes(0)
    (axis,) = op.axes_in(1, len(shape) + 1)
    labels = [*axes[:axis], None, *axes[axis:]]
    return Rule([axes], [labels], shapes=[[*shape[:axis], 1, *shape[axis:]]])


@rule("Squeeze")
def _squeeze(op: Op) -> Rule | None:
    shape = op.shape(0)
    squeezed = [axis % len(op.shape(0)) for axis in op.attrs["squeeze_dims"]]
    if not squeezed and not all(isinstance(size, int) for size in shape):
        return None
    squeezed = squeezed or [at for at, size in enumerate(shape) if size == 1]
    # A shard may have just one row, and that axis must not be squeezed with the others.
    local_fn = functools.partial(local_ops.squeeze, squeezed)
    return Rule(
        [op.axes(0)], [[at for at in op.axes(0) if at not in squeezed]], squeezed, local_fn=local_fn
    )


@rule("Reshape")
def _reshape(op: Op) -> Rule:
    """Labels every axis as a part of the flattened tensor, so a shard can move to another axis."""
    given = op.entries(1)
    wanted = op.sizes(1)
    if wanted.count(None) == 1 and -1 in given:
        others = sizes.times(*(size for size in wanted if size is not None))
        wanted[given.index(-1)] = sizes.over(sizes.times(*op.shape(0)), others)

    def labels(shape: Sequence[Size | None]) -> Labels:
        known: list[Size] = list(itertools.takewhile(lambda size: size is not None, shape))  # type: ignore[arg-type]
        found = [Scaled("flat", over=sizes.times(*known[:at])) for at in range(len(known))]
        # With no axis to hold the rows, the output must still not pass for a partial sum.
        return found or [Scaled("flat", over=0)]

    entries = shape_entries(1, wanted)
    return Rule([labels(op.shape(0))], [labels(wanted)], shapes=[wanted], entries=entries)


@rule("BroadcastTo")
def _broadcast_to(op: Op) -> Rule:
    wanted = op.sizes(1)
    shape = op.shape(0)
    axes = range(len(wanted) - len(shape), len(wanted))
    labels = [None if size == 1 else at for at, size in zip(axes, shape, strict=True)]
    locked = [at for at, size in enumerate(wanted) if size is None]
    return Rule([labels], [range(len(wanted))], locked, [wanted], shape_entries(1, wanted))


@rule("Tile")
def _tile(op: Op) -> Rule:
    inputs: list[Hashable] = []
    outputs: list[Hashable] = []
    shape: list[Size | None] = []
    entries = {}
    for at, (size, count) in enumerate(zip(op.shape(0), op.sizes(1), strict=True)):
        shape.append(None if count is None else sizes.times(size, count))
        inputs.append(None if count is None or size == 1 else at)
        if count is None:
            outputs.append(None)
        elif size == 1:
            outputs.append(at)
            entries[at] = [AxisCount(1, at, count)]
        else:
            outputs.append(Scaled(at, count))
    return Rule([inputs], [outputs], shapes=[shape], entries=entries)


@rule("SpaceToBatchND BatchToSpaceND")
def _blocks_as_rows(op: Op) -> Rule:
    """Labels the long batch axis as one copy of the rows for each position in a block."""
    count = math.prod(op.numbers(1))
    rank = len(op.shape(0))
    grows = op.node.op == "SpaceToBatchND"
    rows = op.shape(0)[0]
    short = [Scaled("row")]
    long = [Scaled("row", count)]
    shape = [sizes.times(rows, count) if grows else sizes.over(rows, count), *[None] * (rank - 1)]
    return Rule([short if grows else long], [long if grows else short], shapes=[shape])
