"""Computes which replica stores which values of a sharded variable. It has no side effects."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from raydist.engine.comm.gradients import ALIGNED_VALUES

FixedShape = tuple[int, ...]


@dataclass(frozen=True)
class ShardLayout:
    """Describes how a variable is split into shards.

    Replica r has the values from `bounds[r]` to `bounds[r + 1]`, in C order.

    Attributes:
        by_rows: Whether a shard has whole rows, and keeps their shape.
    """

    shape: FixedShape
    bounds: tuple[int, ...]
    by_rows: bool = False

    def span(self, replica: int) -> range:
        """Returns the flat positions of a replica's values."""
        return range(self.bounds[replica], self.bounds[replica + 1])

    def is_whole(self, replica: int) -> bool:
        """Returns whether a replica's shard is the whole variable."""
        return len(self.span(replica)) == self.bounds[-1]

    def shape_of(self, replica: int) -> FixedShape:
        """Returns a shard's shape, which is flat unless it is the whole variable or whole rows."""
        size = len(self.span(replica))
        if self.is_whole(replica):
            return self.shape
        return (size // math.prod(self.shape[1:]), *self.shape[1:]) if self.by_rows else (size,)

    def for_slot(self, shape: FixedShape) -> "ShardLayout":
        """Returns the layout of one of this weight's slots.

        A slot has another shape only if one replica has the whole weight, and then goes to that
        replica.
        """
        if shape == self.shape:
            return self
        return ShardLayout(shape, tuple(math.prod(shape) * bool(bound) for bound in self.bounds))


def by_rows(shape: FixedShape, replicas: int) -> ShardLayout:
    """Returns a layout that gives each replica consecutive rows, as equally many as can be."""
    width = math.prod(shape[1:])
    bounds = tuple(shape[0] * r // replicas * width for r in range(replicas + 1))
    return ShardLayout(shape, bounds, by_rows=True)


def evenly(shapes: Sequence[FixedShape], replicas: int) -> list[ShardLayout]:
    """Returns layouts that split a buffer of these variables, end to end, into equal parts."""
    ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
    unit = ALIGNED_VALUES if ends[-1] >= 64 * ALIGNED_VALUES * replicas else 1
    cuts = [*(ends[-1] * r // replicas // unit * unit for r in range(replicas)), ends[-1]]
    return [
        ShardLayout(shape, tuple(min(max(cut, start), stop) - start for cut in cuts))
        for shape, (start, stop) in zip(shapes, itertools.pairwise(ends), strict=True)
    ]


def whole(shapes: Sequence[FixedShape], replicas: int) -> list[ShardLayout]:
    """Returns layouts that give each variable whole to one replica.

    The largest variable goes first, each to the replica that has the fewest values so far.
    """
    loads = [0] * replicas
    found = {}
    for at in sorted(range(len(shapes)), key=lambda at: -math.prod(shapes[at])):
        owner = loads.index(min(loads))
        size = math.prod(shapes[at])
        loads[owner] += size
        found[at] = ShardLayout(shapes[at], tuple(size * (r > owner) for r in range(replicas + 1)))
    return [found[at] for at in range(len(shapes))]


def buffer_bounds(layouts: Sequence[ShardLayout]) -> list[int]:
    """Returns the replicas' bounds in a buffer that has these variables end to end.

    In that buffer, the values of one replica must come before those of the next.
    """
    return list(map(sum, zip(*(layout.bounds for layout in layouts), strict=True)))
