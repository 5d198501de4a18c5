"""Which replica holds which values. It has no side effects."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from raydist.engine.comm.gradients import ALIGNED_VALUES

FixedShape = tuple[int, ...]


@dataclass(frozen=True)
class ShardLayout:
    """How a variable is cut. Replica r has the values from `bounds[r]` to `bounds[r + 1]`, in C order.

    Attributes:
        by_rows: Whether a shard has whole rows, and keeps their shape.
    """

    shape: FixedShape
    bounds: tuple[int, ...]
    by_rows: bool = False

    def span(self, replica: int) -> range:
        return range(self.bounds[replica], self.bounds[replica + 1])

    def is_whole(self, replica: int) -> bool:
        return len(self.span(replica)) == self.bounds[-1]

    def shape_of(self, replica: int) -> FixedShape:
        size = len(self.span(replica))
        if self.is_whole(replica):
            return self.shape
        return (size // math.prod(self.shape[1:]), *self.shape[1:]) if self.by_rows else (size,)

    def for_slot(self, shape: FixedShape) -> "ShardLayout":
        """A slot of another shape is of a weight that one replica has whole."""
        if shape == self.shape:
            return self
        return ShardLayout(shape, tuple(math.prod(shape) * bool(bound) for bound in self.bounds))


def by_rows(shape: FixedShape, replicas: int) -> ShardLayout:
    width = math.prod(shape[1:])
    return ShardLayout(
        shape, tuple(shape[0] * r // replicas * width for r in range(replicas + 1)), True
    )


def evenly(shapes: Sequence[FixedShape], replicas: int) -> list[ShardLayout]:
    """For variables that travel end to end in one buffer, of which each replica gets as much."""
    ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
    unit = ALIGNED_VALUES if ends[-1] >= 64 * ALIGNED_VALUES * replicas else 1
    cuts = [*(ends[-1] * r // replicas // unit * unit for r in range(replicas)), ends[-1]]
    return [
        ShardLayout(shape, tuple(min(max(cut, start), stop) - start for cut in cuts))
        for shape, (start, stop) in zip(shapes, itertools.pairwise(ends), strict=True)
    ]


def whole(shapes: Sequence[FixedShape], replicas: int) -> list[ShardLayout]:
    """Each goes to one replica: the largest first, to the one that has least."""
    loads, found = [0] * replicas, {}
    for at in sorted(range(len(shapes)), key=lambda at: -math.prod(shapes[at])):
        owner = loads.index(min(loads))
        size = math.prod(shapes[at])
        loads[owner] += size
        found[at] = ShardLayout(shapes[at], tuple(size * (r > owner) for r in range(replicas + 1)))
    return [found[at] for at in range(len(shapes))]


def joined(layouts: Sequence[ShardLayout]) -> list[int]:
    """The bounds in a buffer that has these end to end. Their replicas must come in order."""
    return list(map(sum, zip(*(layout.bounds for layout in layouts), strict=True)))
