"""Reads variables a part at a time: from this worker, or of a sharded one from whoever has it."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from raydist.checkpoint import arrays
from raydist.checkpoint.arrays import LazyArray, Piece
from raydist.engine.comm import copies
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import tf_compat
from raydist.engine.model.variables import Variables
from raydist.engine.sharding import variable as sharding
from raydist.engine.types import Array
from raydist.messages import Part

ReadFrom = Callable[[int, Part], Array]
"""Gives the bytes of a part that the worker of some rank has."""


@dataclasses.dataclass(frozen=True)
class _LivePiece(Piece):
    read: ReadFrom
    rank: int
    part: Part

    @property
    def size(self) -> int:
        return self.part.stop - self.part.start

    def blocks(self) -> Iterator[Array]:
        yield self.read(self.rank, self.part)


class Parts:
    """One worker's way to the variables' bytes. Another thread may `read` between runs.

    Attributes:
        sharded: By key.
        read_from: Is set once the workers know each other, which they do only if it is needed.
    """

    read_from: ReadFrom

    def __init__(self, variables: Variables, replicas: Replicas) -> None:
        self._by_key = variables.by_key
        self._replicas = replicas
        found = {key: sharding.of(variable) for key, variable in self._by_key.items()}
        self.sharded = {key: each for key, each in found.items() if each}

    def described(self, key: str) -> LazyArray:
        """With no pieces."""
        stored = copies.backing(self._by_key[key])
        shape = (
            self.sharded[key].layout.shape if key in self.sharded else copies.of(stored, 0).shape
        )
        return LazyArray(np.dtype(stored.dtype.as_numpy_dtype), tuple(shape))

    def held(self, key: str) -> list[tuple[int, Part]]:
        """The parts of a sharded variable, each with the rank that has it."""
        size = self.described(key).dtype.itemsize
        bounds = self.sharded[key].layout.bounds
        return [
            (replica // self._replicas.local, Part(key, span.start, span.stop))
            for replica, (start, stop) in enumerate(itertools.pairwise(bounds))
            for span in arrays.spans(start * size, stop * size)
        ]

    def live(self, key: str) -> LazyArray:
        """A sharded variable, as it is when it is read."""
        pieces = (_LivePiece(self._read_from, rank, part) for rank, part in self.held(key))
        return dataclasses.replace(self.described(key), pieces=tuple(pieces))

    def read(self, parts: Sequence[Part]) -> list[Array]:
        """The bytes of each. They may be the variable's own memory."""
        return list(map(self._read, parts))

    def _read(self, part: Part) -> Array:
        size = self.described(part.key).dtype.itemsize
        start = part.start // size
        stop = part.stop // size
        first = 0
        if sharded := self.sharded.get(part.key):
            replica = bisect.bisect_right(sharded.layout.bounds, start) - 1
            first = sharded.layout.bounds[replica]
            copy = sharded.shards[replica - self._replicas.first]
        else:
            copy = copies.of(self._by_key[part.key], 0)
        return arrays.as_bytes(tf_compat.peek(copy, start - first, stop - first))

    def _read_from(self, rank: int, part: Part) -> Array:
        return self._read(part) if rank == self._replicas.rank else self.read_from(rank, part)
