"""Represents symbolic sizes, unknown while a step is traced, as products that can be divided."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Literal

from raydist.engine.partition.graph import Value


@dataclasses.dataclass(frozen=True)
class Axis:
    """Stands for the length of one axis of the tensor in which that length first appears.

    Attributes:
        serial: That tensor's position in the graph, by which all processes order symbols alike.
    """

    value: Value
    axis: int
    serial: int


@dataclasses.dataclass(frozen=True)
class Formula:
    """A formula is a size that follows from others. A "broadcast" is any operand that is not 1."""

    op: Literal["sum", "quotient", "broadcast"]
    operands: "tuple[Size, ...] | frozenset[Size]"


Symbol = Axis | Formula | str
"""A symbol is an unknown size. A string names one that a step is given, like the batch's rows."""


@dataclasses.dataclass(frozen=True)
class Product:
    """A product is a positive number times powers of symbols. Its value is never negative."""

    factor: int
    powers: frozenset[tuple[Symbol, int]]


Size = int | Product
Shape = tuple[Size, ...] | None


def of(symbol: Symbol) -> Product:
    """Returns the size that is just this symbol."""
    return Product(1, frozenset([(symbol, 1)]))


def _parts(size: Size) -> tuple[int, collections.Counter[Symbol]]:
    if isinstance(size, Product):
        return size.factor, collections.Counter(dict(size.powers))
    return size, collections.Counter()


def _from_parts(factor: int, powers: collections.Counter[Symbol]) -> Size:
    return Product(factor, frozenset(powers.items())) if powers and factor else factor


def times(*sizes: Size) -> Size:
    if all(isinstance(size, int) for size in sizes):
        return math.prod(sizes)  # type: ignore[arg-type]
    factors, powers = zip(*map(_parts, sizes), strict=True)
    return _from_parts(math.prod(factors), sum(powers, collections.Counter()))


def over(size: Size, divisor: Size) -> Size | None:
    """Returns the quotient if it is an integer for all values of the symbols, or else `None`."""
    if divisor == 1:
        return size
    factor, powers = _parts(size)
    by, lower = _parts(divisor)
    if not by or factor % by or (factor and lower - powers):
        return None
    return _from_parts(factor // by, powers - lower)


def common(*sizes: Size) -> Size:
    """Returns the greatest size that is known to divide all the sizes."""
    parts = [_parts(size) for size in sizes if size != 0] or [_parts(1)]
    shared = parts[0][1]
    for _, powers in parts[1:]:
        shared &= powers
    return _from_parts(math.gcd(*(factor for factor, _ in parts)), shared)


def plus(*sizes: Size) -> Size:
    unit = common(*sizes)
    terms = [over(size, unit) or 0 for size in sizes]
    if all(isinstance(term, int) for term in terms):
        return times(unit, sum(terms))  # type: ignore[arg-type]
    terms = [term for term in terms if term != 0]
    return times(unit, of(Formula("sum", tuple(terms))))


def minus(size: Size, other: Size) -> Size | None:
    """Returns the difference if it is a number or a non-negative multiple of a common size.

    Otherwise it returns `None`.
    """
    unit = common(size, other)
    left = over(size, unit)
    right = over(other, unit)
    if not (isinstance(left, int) and isinstance(right, int)):
        return None
    return times(unit, left - right) if left >= right or isinstance(unit, int) else None


def broadcast(size: Size, other: Size) -> Size:
    """Returns the length that results from broadcasting two axes with these lengths."""
    if other in (1, size) or (isinstance(size, int) and size != 1):
        return size
    if size == 1 or isinstance(other, int):
        return other
    unit = common(size, other)
    rest = {each for one in (size, other) for each in _broadcast_from(over(one, unit) or 1)} - {1}
    return times(unit, rest.pop() if len(rest) == 1 else of(Formula("broadcast", frozenset(rest))))


def _broadcast_from(size: Size) -> frozenset[Size]:
    """Returns the operands of a size that is a broadcast, and otherwise the size itself."""
    match list(symbols_in(size, deep=False)):
        case [Formula("broadcast", operands) as formula] if size == of(formula):
            return frozenset(operands)
    return frozenset([size])


def symbols_in(size: Size, *, deep: bool = True) -> Iterator[Symbol]:
    """Yields the symbols of a size. With `deep`, a formula is replaced by its operands' symbols."""
    if not isinstance(size, Product):
        return
    for symbol, _ in size.powers:
        if deep and isinstance(symbol, Formula):
            for operand in symbol.operands:
                yield from symbols_in(operand)
        else:
            yield symbol
