"""Sizes that are open while a step is traced, as products that can be compared and divided."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Literal

from raydist.engine.partition.graph import Value


@dataclasses.dataclass(frozen=True)
class Axis:
    """The length of an axis of the tensor in which that length first appears.

    Attributes:
        serial: That tensor's place in the graph, by which all processes order symbols alike.
    """

    value: Value
    axis: int
    serial: int


@dataclasses.dataclass(frozen=True)
class Formula:
    """A size that follows from others. A "broadcast" is that of any that is not 1."""

    op: Literal["sum", "quotient", "broadcast"]
    operands: "tuple[Size, ...] | frozenset[Size]"


Symbol = Axis | Formula | str
"""An open size. A string names one that a step is given, such as the batch's rows."""


@dataclasses.dataclass(frozen=True)
class Product:
    """A positive number times some symbols. It is never negative."""

    factor: int
    powers: frozenset[tuple[Symbol, int]]


Size = int | Product
Shape = tuple[Size, ...] | None


def of(symbol: Symbol) -> Product:
    return Product(1, frozenset([(symbol, 1)]))


def _parts(size: Size) -> tuple[int, collections.Counter[Symbol]]:
    if isinstance(size, Product):
        return size.factor, collections.Counter(dict(size.powers))
    return size, collections.Counter()


def _joined(factor: int, powers: collections.Counter[Symbol]) -> Size:
    return Product(factor, frozenset(powers.items())) if powers and factor else factor


def times(*sizes: Size) -> Size:
    if all(isinstance(size, int) for size in sizes):
        return math.prod(sizes)  # type: ignore[arg-type]
    factors, powers = zip(*map(_parts, sizes), strict=True)
    return _joined(math.prod(factors), sum(powers, collections.Counter()))


def over(size: Size, divisor: Size) -> Size | None:
    """Returns the quotient if it is whole for all values of the symbols, and otherwise `None`."""
    if divisor == 1:
        return size
    (factor, powers), (by, lower) = _parts(size), _parts(divisor)
    if not by or factor % by or (factor and lower - powers):
        return None
    return _joined(factor // by, powers - lower)


def common(*sizes: Size) -> Size:
    """Returns the greatest size that is known to divide them all."""
    parts = [_parts(size) for size in sizes if size != 0] or [_parts(1)]
    shared = parts[0][1]
    for _, powers in parts[1:]:
        shared &= powers
    return _joined(math.gcd(*(factor for factor, _ in parts)), shared)


def plus(*sizes: Size) -> Size:
    unit = common(*sizes)
    terms = [over(size, unit) or 0 for size in sizes]
    if all(isinstance(term, int) for term in terms):
        return times(unit, sum(terms))  # type: ignore[arg-type]
    terms = [term for term in terms if term != 0]
    return times(unit, of(Formula("sum", tuple(terms))))


def minus(size: Size, other: Size) -> Size | None:
    """Returns the difference, if it is a number or a multiple of what both have in common."""
    unit = common(size, other)
    left = over(size, unit)
    right = over(other, unit)
    if not (isinstance(left, int) and isinstance(right, int)):
        return None
    return times(unit, left - right) if left >= right or isinstance(unit, int) else None


def broadcast(size: Size, other: Size) -> Size:
    """Returns the length of an axis along which these two are broadcast."""
    if other in (1, size) or (isinstance(size, int) and size != 1):
        return size
    if size == 1 or isinstance(other, int):
        return other
    unit = common(size, other)
    rest = {each for one in (size, other) for each in _broadcast_from(over(one, unit) or 1)} - {1}
    return times(unit, rest.pop() if len(rest) == 1 else of(Formula("broadcast", frozenset(rest))))


def _broadcast_from(size: Size) -> frozenset[Size]:
    match list(symbols_in(size, deep=False)):
        case [Formula("broadcast", operands) as formula] if size == of(formula):
            return frozenset(operands)
    return frozenset([size])


def symbols_in(size: Size, *, deep: bool = True) -> Iterator[Symbol]:
    """Yields the symbols of a size. If it is `deep`, a formula gives those that it is made of."""
    for symbol, _ in size.powers if isinstance(size, Product) else ():
        if deep and isinstance(symbol, Formula):
            for operand in symbol.operands:
                yield from symbols_in(operand)
        else:
            yield symbol
