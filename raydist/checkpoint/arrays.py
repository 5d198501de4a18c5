"""Arrays whose bytes lie elsewhere, in files or on other nodes, and are read a piece at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np

from raydist.errors import CheckpointError
from raydist.messages import Array

P = ParamSpec("P")
T = TypeVar("T")

# The most that is read, sent or written at once.
PIECE_BYTES = 8 << 20
# A state of up to this size is simply kept in the driver.
SMALL_BYTES = 32 << 20


class Unreadable(CheckpointError):
    """A piece that can't be had as it was. An older state may still be whole."""


class Lost(Unreadable):
    """A piece of a snapshot that no node has any more."""


class Holder(Protocol):
    """The node of a worker, which has pieces at hand."""

    rank: int
    node: str

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `fn` there. Raises `OSError` if that fails."""


class Piece(Protocol):
    """Some consecutive bytes of an array."""

    @property
    def size(self) -> int: ...

    @property
    def holder(self) -> Holder | None:
        return None

    def blocks(self) -> Iterator[Array]:
        """Its bytes. They are known to be right only once all are taken."""

    def check(self) -> None:
        """Reads it through and keeps nothing. Raises if it is `Unreadable`."""
        for _ in self.blocks():
            pass


@dataclass(frozen=True)
class MemoryPiece(Piece):
    data: Array

    @property
    def size(self) -> int:
        return len(self.data)

    def blocks(self) -> Iterator[Array]:
        yield self.data


@dataclass(frozen=True)
class LazyArray:
    """An array as its pieces, in order. `np.asarray` reads it whole.

    Attributes:
        checksum: That of its values, if it is known.
    """

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...] = ()
    checksum: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(flat(self, 0, math.prod(self.shape)).reshape(self.shape), dtype)


StateValue = Array | LazyArray


def flat(value: StateValue, start: int, stop: int) -> Array:
    """Its values from `start` to `stop`, in C order. Only the pieces that have some are read."""
    if not isinstance(value, LazyArray):
        return np.reshape(value, -1)[start:stop]
    found = np.empty((stop - start) * value.dtype.itemsize, np.uint8)
    at = -start * value.dtype.itemsize
    for piece in value.pieces:
        if at + piece.size <= 0 or at >= len(found):
            at += piece.size
            continue
        for block in piece.blocks():
            low, high = np.clip([at, at + len(block)], 0, len(found))
            found[low:high] = block[low - at : high - at]
            at += len(block)
    return found.view(value.dtype)


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def spans(start: int, stop: int) -> list[range]:
    """These bytes, cut into pieces."""
    return [range(at, min(at + PIECE_BYTES, stop)) for at in range(start, stop, PIECE_BYTES)]


def pieces_of(value: StateValue) -> tuple[Piece, ...]:
    if isinstance(value, LazyArray):
        return value.pieces
    data = as_bytes(value)
    return tuple(MemoryPiece(data[span.start : span.stop]) for span in spans(0, len(data)))


def checksum(array: Array) -> int:
    """A sum of its words, which runs at the speed of memory and changes with any one bit."""
    data = as_bytes(array)
    words, rest = np.split(data, [len(data) // 8 * 8])
    return int(words.view(np.uint64).sum()) + int.from_bytes(rest.tobytes(), "little")
