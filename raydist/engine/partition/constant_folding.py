"""Constant-folds the small integer tensors of a graph, which are its shapes, axes and bounds.

A tensor's content is a NumPy array of objects. Each entry is a number, a `Product` of symbolic
sizes, or `None` where it is not known.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from raydist.engine.partition import sizes
from raydist.engine.partition.graph import Node, Value
from raydist.engine.partition.sizes import Formula, Product, Shape, Size
from raydist.engine.types import Array

Element = Size | None
MAX_ENTRIES = 32


def is_small(value: Value) -> bool:
    """Returns whether a tensor holds integers, and may have few enough of them to be folded."""
    shape = value.shape
    if value.dtype not in (tf.int32, tf.int64):
        return False
    return shape is None or math.prod(size or 1 for size in shape) <= MAX_ENTRIES


def entries(values: Any) -> Array:
    """Returns the values as a content: an array of objects."""
    return np.array(values, object)


def numbers(content: Array | None) -> list[int] | None:
    """Returns the flattened entries if all are plain numbers, and otherwise `None`."""
    if content is None:
        return None
    flat = list(content.flat)
    return flat if all(isinstance(each, int) for each in flat) else None


def evaluate(
    node: Node, given: Sequence[Array | None], shapes: Sequence[Shape]
) -> Sequence[Array | None] | None:
    """Returns the contents of a node's outputs, from the contents and shapes of its inputs."""
    op = node.op
    if op in ("Const", "constant"):
        value = node.attrs["value"]
        return [entries(np.asarray(tf.make_ndarray(value) if op == "Const" else value).tolist())]
    if op in _FROM_SHAPES:
        return [None if each is None else entries(_FROM_SHAPES[op](each)) for each in shapes]
    # A tensor whose values are unknown may still have its place among others that are known.
    given = [_unknown(s) if x is None else x for x, s in zip(given, shapes, strict=True)]
    if op not in _FROM_CONTENTS or any(each is None for each in given):
        return None
    try:
        made = _FROM_CONTENTS[op](node, *given)
    except (_CannotFoldError, ArithmeticError, IndexError, ValueError):
        return None  # If the op itself is at fault, TensorFlow says so when it runs.
    found = [entries(each) for each in (made if isinstance(made, list) else [made])]
    # Python's integers don't wrap around as TensorFlow's do, so an overflow isn't folded.
    factors = (x.factor if isinstance(x, Product) else x or 0 for each in found for x in each.flat)
    return found if all(abs(x) <= node.outputs[0].dtype.max for x in factors) else None


def _unknown(shape: Shape) -> Array | None:
    """Returns a content of `None` entries, if the shape is constant and small."""
    fixed = numbers(None if shape is None else entries(shape))
    return None if fixed is None or math.prod(fixed) > MAX_ENTRIES else np.full(fixed, None)


class _CannotFoldError(Exception):
    """Signals that an op can't be folded, as when an input such as an axis is not constant."""


def _constant(content: Array) -> Array:
    """Returns a content as int64, and raises unless all its entries are constant."""
    if numbers(content) is None:
        raise _CannotFoldError
    return content.astype(np.int64)


def _arithmetic(of_numbers: Callable[[int, int], int], of_sizes: Callable[..., Element]) -> Any:
    """Returns an elementwise function of two contents, from those for numbers and for sizes."""

    def apply(left: Element, right: Element) -> Element:
        if isinstance(left, int) and isinstance(right, int):
            return of_numbers(left, right)
        is_size = (isinstance(x, Product) or (x is not None and x >= 0) for x in (left, right))
        return of_sizes(left, right) if all(is_size) else None

    return np.frompyfunc(apply, 2, 1)


def _quotient(size: Size, divisor: Size) -> Element:
    # A symbolic divisor may be 0, and then the step must fail as it does in one process.
    if not isinstance(divisor, int) or not divisor:
        return None
    return sizes.over(size, divisor) or sizes.of(Formula("quotient", (size, divisor)))


_times = _arithmetic(int.__mul__, sizes.times)
_ARITHMETIC = {
    "Mul": _times,
    "AddV2": _arithmetic(int.__add__, sizes.plus),
    "Sub": _arithmetic(int.__sub__, sizes.minus),
    "FloorDiv": _arithmetic(int.__floordiv__, _quotient),
    "FloorMod": _arithmetic(int.__mod__, lambda *_: None),
    "Maximum": _arithmetic(max, lambda one, other: one if other in (one, 0) else None),
    "Minimum": _arithmetic(min, lambda one, other: one if other == one else None),
}


def _product(node: Node, values: Array, axes: Array) -> Any:
    if values.ndim != 1 or _constant(axes).size != 1:
        raise _CannotFoldError
    total = functools.reduce(_times, values, 1)
    return entries([total] if node.attrs["keep_dims"] else total)


def slice_index(node: Node, *bounds: Sequence[Element]) -> list[Any]:
    """Returns a `StridedSlice`'s index as Python writes it. An unknown bound is `UNKNOWN`."""
    index: list[Any] = []
    for at, (begin, end, stride) in enumerate(zip(*bounds, strict=True)):
        has = {name: node.attrs[f"{name}_mask"] >> at & 1 for name in _MASKS}
        begin, end, stride = (UNKNOWN if each is None else each for each in (begin, end, stride))
        if has["ellipsis"] or has["new_axis"]:
            index.append(... if has["ellipsis"] else None)
        elif has["shrink_axis"]:
            index.append(begin)
        else:
            index.append(
                slice(None if has["begin"] else begin, None if has["end"] else end, stride)
            )
    return index


UNKNOWN = "unknown"
_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")


def _stitch(node: Node, *operands: Array) -> Array:
    places = operands[: len(operands) // 2]
    values = operands[len(operands) // 2 :]
    pairs = zip(map(_constant, places), values, strict=True)
    found = {int(at): x for some, each in pairs for at, x in zip(some.flat, each.flat, strict=True)}
    return entries([found.get(at) for at in range(max(found, default=-1) + 1)])


def _offsets(node: Node, axis: Array, *shapes: Array) -> list[Array]:
    made = []
    start = 0
    for shape in shapes:
        made.append(np.zeros_like(shape))
        made[-1][_constant(axis)] = start
        start = _ARITHMETIC["AddV2"](start, shape[_constant(axis)])
    return made


def _broadcast_axes(node: Node, *shapes: Array) -> list[Array]:
    """Returns for each of two shapes the axes along which it is broadcast to the other."""
    rank = max(map(len, shapes))
    left, right = ([1] * (rank - len(shape)) + list(shape) for shape in shapes)
    if any(
        None in pair or not (1 in pair or pair[0] == pair[1])
        for pair in zip(left, right, strict=True)
    ):
        raise _CannotFoldError
    return [entries([at for at in range(rank) if each[at] == 1]) for each in (left, right)]


def _range(node: Node, *bounds: Array) -> Any:
    found = range(*map(int, map(_constant, bounds)))
    if len(found) > MAX_ENTRIES:
        raise _CannotFoldError
    return entries(list(found))


def _fill(node: Node, shape: Array, value: Array) -> Array:
    if _constant(shape).prod() > MAX_ENTRIES:
        raise _CannotFoldError
    return np.full(_constant(shape), value.item(), object)


def _gather(node: Node, values: Array, places: Array, axis: Array) -> Any:
    if node.attrs["batch_dims"] or (_constant(places) < 0).any():
        raise _CannotFoldError
    return np.take(values, _constant(places), int(_constant(axis)))


def _slice(node: Node, values: Array, begin: Array, size: Array) -> Any:
    pairs = zip(_constant(begin), _constant(size), strict=True)
    return values[tuple(slice(start, None if n < 0 else start + n) for start, n in pairs)]


def _split(node: Node, values: Array, lengths: Array, axis: Array) -> list[Array]:
    if (_constant(lengths) < 0).any():
        raise _CannotFoldError
    return np.split(values, np.cumsum(_constant(lengths))[:-1], int(_constant(axis)))


def _difference(node: Node, values: Array, others: Array) -> list[Array]:
    (places,) = np.nonzero(~np.isin(_constant(values), _constant(others)))
    return [values[places], entries(places.tolist())]


def _cast(node: Node, values: Array) -> Array:
    if not node.inputs[0].dtype.is_integer:
        raise _CannotFoldError
    return values


_FROM_SHAPES: dict[str, Callable[[tuple[Size, ...]], Any]] = {
    "Shape": list,
    "ShapeN": list,
    "Size": lambda shape: sizes.times(*shape),
    "Rank": len,
}
_FROM_CONTENTS: dict[str, Callable[..., Any]] = {
    **{op: lambda _, x, y, fn=fn: fn(x, y) for op, fn in _ARITHMETIC.items()},
    "Cast": _cast,
    "Prod": _product,
    "Pack": lambda node, *parts: np.stack(parts, node.attrs["axis"]),
    "Unpack": lambda node, x: list(np.moveaxis(x, node.attrs["axis"], 0)),
    "ConcatV2": lambda _, *x: np.concatenate(x[:-1], int(_constant(x[-1]))),
    "ConcatOffset": _offsets,
    "StridedSlice": lambda node, x, *bounds: x[
        tuple(slice_index(node, *(_constant(each).tolist() for each in bounds)))
    ],
    "Slice": _slice,
    "GatherV2": _gather,
    "Reshape": lambda _, x, shape: x.reshape(_constant(shape)),
    "ExpandDims": lambda _, x, axis: np.expand_dims(x, _constant(axis).item()),
    "Squeeze": lambda node, x: x.squeeze(tuple(node.attrs["squeeze_dims"]) or None),
    "BroadcastGradientArgs": _broadcast_axes,
    "Transpose": lambda _, x, order: x.transpose(_constant(order)),
    "ListDiff": _difference,
    "SplitV": _split,
    "ZerosLike": lambda _, x: np.full(x.shape, 0, object),
    "OnesLike": lambda _, x: np.full(x.shape, 1, object),
    "Range": _range,
    "Fill": _fill,
    "DynamicStitch": _stitch,
    "InvertPermutation": lambda _, x: entries(np.argsort(_constant(x)).tolist()),
}
