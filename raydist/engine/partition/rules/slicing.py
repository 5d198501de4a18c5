"""Holds the rules of ops that slice, split, concatenate, stack or pad tensors."""

import dataclasses
from collections.abc import Hashable, Sequence

from raydist.engine.partition import constant_folding, sizes
from raydist.engine.partition.rules.base import AxisCount, Labels, Op, Rule, Scaled, rule
from raydist.engine.partition.sizes import Size


def _in_blocks(rank: int, axis: int, lengths: Sequence[Size]) -> list[Labels]:
    """Returns the labels of tensors with these `lengths` along one axis.

    Each length is labelled as a multiple of the greatest block that divides them all.
    """
    block = sizes.common(*lengths)
    return [
        [Scaled(at, sizes.over(length, block) or 0) if at == axis else at for at in range(rank)]
        for length in lengths
    ]


def _replaced(shape: Sequence[Size], axis: int, size: Size | None) -> list[Size | None]:
    return [*shape[:axis], size, *shape[axis + 1 :]]


@rule("ConcatV2")
def _concat(op: Op) -> Rule:
    shapes = list(map(op.shape, range(op.input_count - 1)))
    (axis,) = op.axes_in(-1, len(shapes[0]))
    lengths = [shape[axis] for shape in shapes]
    total = sizes.plus(*lengths)
    *inputs, output = _in_blocks(len(shapes[0]), axis, [*lengths, total])
    # The axis can be sharded only if each length is a constant multiple of one block.
    is_even = all(isinstance(sizes.over(n, sizes.common(*lengths)), int) for n in lengths)
    shape = _replaced(shapes[0], axis, total)
    return Rule(inputs, [output], () if is_even else [axis], [shape])


@rule("Split SplitV")
def _split(op: Op) -> Rule:
    is_equal_split = op.node.op == "Split"
    shape = op.shape(1 if is_equal_split else 0)
    count = op.output_count
    (axis,) = op.axes_in(0 if is_equal_split else 2, len(shape))
    found = [sizes.over(shape[axis], count)] * count if is_equal_split else op.sizes(1)
    shapes = [_replaced(shape, axis, length) for length in found]
    lengths = [length for length in found if length is not None]
    if len(lengths) < count:
        source: Labels = [None if at == axis else at for at in range(len(shape))]
        return Rule([[], source] if is_equal_split else [source], [source] * count, shapes=shapes)
    source, *outputs = _in_blocks(len(shape), axis, [shape[axis], *lengths])
    entries = (
        {} if is_equal_split else {axis: [AxisCount(1, at, n) for at, n in enumerate(lengths)]}
    )
    return Rule(
        [[], source] if is_equal_split else [source], outputs, shapes=shapes, entries=entries
    )


@dataclasses.dataclass
class _SliceLabels:
    """Collects the labels of a slice's input and output, and its shape, one axis at a time."""

    source: list[Hashable] = dataclasses.field(default_factory=list)
    result: list[Hashable] = dataclasses.field(default_factory=list)
    shape: list[Size | None] = dataclasses.field(default_factory=list)

    def take(self, whole: Size, begin: Size | None, length: Size | None) -> bool:
        """Adds an axis of which a range is kept, and returns whether it may be sharded."""
        axis = len(self.source)
        self.shape.append(length)
        if begin is None or length is None:
            self.source.append(None)
            self.result.append(None)
            return False
        block = sizes.common(whole, begin, length)
        counts = [sizes.over(size, block) for size in (whole, begin, length)]
        is_even = all(isinstance(count, int) for count in counts)
        self.source.append(Scaled(axis, counts[0] or 0) if is_even else None)
        self.result.append(Scaled(axis, counts[2] or 0) if is_even else None)
        return is_even


@rule("Slice")
def _slice(op: Op) -> Rule:
    window = _SliceLabels()
    entries = {}
    bounds = zip(op.shape(0), op.sizes(1), op.entries(2), strict=True)
    for at, (whole, begin, length) in enumerate(bounds):
        if length == -1:
            length = None if begin is None else sizes.minus(whole, begin)
        if window.take(whole, begin, length) and begin is not None and length is not None:
            entries[at] = [AxisCount(1, at, begin), AxisCount(2, at, length)]
    return Rule([window.source], [window.result], shapes=[window.shape], entries=entries)


def _strided(
    op: Op, shape: Sequence[Size]
) -> tuple[_SliceLabels, list[tuple[int, int, list[AxisCount]]]]:
    """Returns a strided slice's labels, and the bounds to make local for each shardable axis.

    Each item of the list has the input's axis, the output's axis, and those bounds.
    """
    index = constant_folding.slice_index(op.node, *map(op.entries, (1, 2, 3)))
    if ... not in index:
        index.append(...)
    named = sum(item is not None and item is not ... for item in index)
    window = _SliceLabels()
    adjusted = []
    for position, item in enumerate(index):
        expanded = [slice(None, None, 1)] * (len(shape) - named) if item is ... else [item]
        for each in expanded:
            axis = len(window.source)
            if each is None:
                window.result.append(None)
                window.shape.append(1)
            elif not isinstance(each, slice):
                window.source.append(None)
            elif each.step == -1 and each.start is None and each.stop is None:
                window.take(shape[axis], None, shape[axis])
            else:
                begin, end = _bounds(each, shape[axis])
                length = None if begin is None or end is None else sizes.minus(end, begin)
                can_shard = window.take(shape[axis], begin, length)
                if can_shard and begin is not None and end is not None:
                    given = (1, each.start, begin), (2, each.stop, end)
                    found = [
                        AxisCount(at, position, n) for at, bound, n in given if bound is not None
                    ]
                    adjusted.append((axis, len(window.result) - 1, found))
    return window, adjusted


def _bounds(item: slice, size: Size) -> tuple[Size | None, Size | None]:
    """Returns where a slice begins and ends, if it is known to lie within the axis."""
    start = 0 if item.start is None else item.start
    stop = size if item.stop is None else item.stop
    bounds = start, stop
    if item.step != 1 or constant_folding.UNKNOWN in bounds:
        return None, None
    if isinstance(size, int) and all(isinstance(bound, int) for bound in bounds):
        begin, end, _ = slice(*bounds).indices(size)
        return begin, max(begin, end)
    is_inside = all(
        bound == 0 or (not isinstance(bound, int) and sizes.minus(size, bound) is not None)
        for bound in bounds
    )
    return bounds if is_inside else (None, None)


@rule("StridedSlice")
def _strided_slice(op: Op) -> Rule:
    window, adjusted = _strided(op, op.shape(0))
    entries = {axis: found for _, axis, found in adjusted}
    return Rule([window.source], [window.result], shapes=[window.shape], entries=entries)


@rule("StridedSliceGrad")
def _strided_slice_grad(op: Op) -> Rule | None:
    shape = [size for size in op.sizes(0) if size is not None]
    if len(shape) < len(op.sizes(0)):
        return None
    window, adjusted = _strided(op, shape)
    entries = {axis: [*found, AxisCount(0, axis, shape[axis])] for axis, _, found in adjusted}
    return Rule([[], [], [], [], window.result], [window.source], shapes=[shape], entries=entries)


@rule("Pack")
def _pack(op: Op) -> Rule:
    axes = op.axes(0)
    axis = op.attrs["axis"] % (len(op.shape(0)) + 1)
    shape = [*[None] * axis, op.input_count, *[None] * (len(axes) - axis)]
    return Rule([axes] * op.input_count, [[*axes[:axis], None, *axes[axis:]]], shapes=[shape])


@rule("Unpack")
def _unpack(op: Op) -> Rule:
    axis = op.attrs["axis"] % len(op.shape(0))
    return Rule([op.axes(0)], [[at for at in op.axes(0) if at != axis]] * op.output_count, [axis])


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(op: Op) -> Rule:
    widths = op.entries(1)
    labels = [at if widths[2 * at : 2 * at + 2] == [0, 0] else None for at in op.axes(0)]
    return Rule([labels], [labels])
