"""Describes arrays whose bytes are in files or on other nodes, and reads them a piece at a time."""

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
    """Means that a piece can't be read as it was written. An older state may still be whole."""


class Lost(Unreadable):
    """Means that no node has a piece of a snapshot any more."""


class WorkerNode(Protocol):
    """Runs functions on the node of a worker, where that worker's pieces are at hand."""

    rank: int
    node: str

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `fn` on the node. Raises `OSError` if that fails."""


class Location(Protocol):
    """A location is where a piece's bytes are: memory, a worker, Ray's object store or a file."""

    @property
    def worker_node(self) -> WorkerNode | None:
        """Returns the node that can save the piece without the driver's help, if there is one."""
        return None

    def read(self, piece: "Piece") -> Iterator[Array]:
        """Yields the piece's bytes in blocks. They are known to be right only after the last."""


@dataclass(frozen=True)
class Piece:
    """A piece is the bytes from `start` to `stop` of the array `key`, and where to find them.

    Attributes:
        checksum: The result of `checksum` for these bytes, if it is known.
    """

    key: str
    start: int
    stop: int
    location: Location
    checksum: int | None = None

    @property
    def size(self) -> int:
        return self.stop - self.start

    def blocks(self) -> Iterator[Array]:
        """Yields the bytes in blocks, from wherever they are."""
        return self.location.read(self)

    def check(self) -> None:
        """Reads the bytes and keeps none. Raises `Unreadable` if they are lost or damaged."""
        for _ in self.blocks():
            pass


@dataclass(frozen=True)
class InMemory(Location):
    """Holds a piece's bytes in this process."""

    data: Array

    def read(self, piece: Piece) -> Iterator[Array]:
        yield self.data


@dataclass(frozen=True)
class OnWorker(Location):
    """Refers to bytes that are still in a worker's variable, and so change with the next step.

    Attributes:
        fetch: Reads a piece from the worker of a rank. The driver has no such function: it has
            the workers copy their pieces out first.
    """

    rank: int
    fetch: Callable[[int, Piece], Array] | None = None

    def read(self, piece: Piece) -> Iterator[Array]:
        assert self.fetch
        yield self.fetch(self.rank, Piece(piece.key, piece.start, piece.stop, OnWorker(self.rank)))


@dataclass(frozen=True)
class LazyArray:
    """A lazy array is a list of pieces, in order. `np.asarray` reads them all."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def checksum(self) -> int | None:
        """Returns the sum of the pieces' checksums, or `None` unless all are known."""
        known = [piece.checksum for piece in self.pieces if piece.checksum is not None]
        return sum(known) % 2**64 if len(known) == len(self.pieces) else None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(flat(self, 0, math.prod(self.shape)).reshape(self.shape), dtype)


StateValue = Array | LazyArray


def flat(value: StateValue, start: int, stop: int) -> Array:
    """Returns the values from `start` to `stop` in C order, reading only the pieces needed."""
    if not isinstance(value, LazyArray):
        return np.reshape(value, -1)[start:stop]
    found = np.empty((stop - start) * value.dtype.itemsize, np.uint8)
    for piece in value.pieces:
        at = piece.start - start * value.dtype.itemsize
        if at + piece.size <= 0 or at >= len(found):
            continue
        for block in piece.blocks():
            low, high = np.clip([at, at + len(block)], 0, len(found))
            found[low:high] = block[low - at : high - at]
            at += len(block)
    return found.view(value.dtype)


def as_bytes(array: Array) -> Array:
    """Returns a flat `uint8` view of an array, or of a copy if it isn't contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def spans(start: int, stop: int) -> list[range]:
    """Cuts a range of bytes into ranges of at most `PIECE_BYTES`."""
    return [range(at, min(at + PIECE_BYTES, stop)) for at in range(start, stop, PIECE_BYTES)]


def pieces_of(key: str, value: StateValue) -> tuple[Piece, ...]:
    """Returns a lazy array's pieces, or cuts an ordinary array into pieces without copying it."""
    if isinstance(value, LazyArray):
        return value.pieces
    data = as_bytes(value)
    return tuple(
        Piece(key, span.start, span.stop, InMemory(data[span.start : span.stop]))
        for span in spans(0, len(data))
    )


def checksum(array: Array) -> int:
    """Returns the sum of an array's 64-bit words, which is fast and changes with any one bit."""
    data = as_bytes(array)
    words, rest = np.split(data, [len(data) // 8 * 8])
    return int(words.view(np.uint64).sum()) + int.from_bytes(rest.tobytes(), "little")
