"""Describes a worker's variables as pieces, and reads those pieces."""

import bisect
import itertools
import math
from collections.abc import Callable

import numpy as np

from raydist.checkpoint import arrays
from raydist.checkpoint.arrays import LazyArray, OnWorker, Piece
from raydist.engine.comm import copies
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import tf_compat
from raydist.engine.model.variables import Variables
from raydist.engine.sharding import storage as sharding
from raydist.engine.types import Array


class PieceReader:
    """Reads variables a piece at a time. Another thread may call `read` between runs.

    Attributes:
        sharded: The storage of each sharded variable, by key.
        fetch_from_peer: Reads a piece from the worker of another rank. It is set only if the
            model has sharded variables.
    """

    fetch_from_peer: Callable[[int, Piece], Array]

    def __init__(self, variables: Variables, replicas: Replicas) -> None:
        self._by_key = variables.by_key
        self._replicas = replicas
        storages = {key: sharding.of(variable) for key, variable in self._by_key.items()}
        self.sharded = {key: storage for key, storage in storages.items() if storage}

    def lazy(self, key: str, *, readable: bool = False) -> LazyArray:
        """Returns a variable as pieces that name the worker that has each, and reads nothing.

        If the result is `readable`, this process can read it, but it can't be sent to another.
        """
        dtype = self._dtype(key)
        if storage := self.sharded.get(key):
            shape = tuple(storage.layout.shape)
            bounds = list(storage.layout.bounds)
        else:
            shape = tuple(copies.of(self._by_key[key], 0).shape)
            bounds = [0, math.prod(shape)]
        pieces = []
        for replica, (start, stop) in enumerate(itertools.pairwise(bounds)):
            location = OnWorker(replica // self._replicas.local, self._fetch if readable else None)
            for span in arrays.spans(start * dtype.itemsize, stop * dtype.itemsize):
                pieces.append(Piece(key, span.start, span.stop, location))
        return LazyArray(dtype, shape, tuple(pieces))

    def read(self, piece: Piece) -> Array:
        """Returns the bytes of one of this worker's pieces, maybe as the variable's own memory."""
        itemsize = self._dtype(piece.key).itemsize
        start = piece.start // itemsize
        stop = piece.stop // itemsize
        first = 0
        if storage := self.sharded.get(piece.key):
            replica = bisect.bisect_right(storage.layout.bounds, start) - 1
            first = storage.layout.bounds[replica]
            copy = storage.shards[replica - self._replicas.first]
        else:
            copy = copies.of(self._by_key[piece.key], 0)
        return arrays.as_bytes(tf_compat.peek(copy, start - first, stop - first))

    def _dtype(self, key: str) -> np.dtype[np.generic]:
        dtype: np.dtype[np.generic] = np.dtype(
            copies.backing(self._by_key[key]).dtype.as_numpy_dtype
        )
        return dtype

    def _fetch(self, rank: int, piece: Piece) -> Array:
        is_own = rank == self._replicas.rank
        return self.read(piece) if is_own else self.fetch_from_peer(rank, piece)
