"""Sums and gathers arrays around rings of CPU workers, several times faster than gRPC does.

One ring of 64 would take 126 hops. So there are levels of small rings, each of which works on the
part that the level before has left it: 11 hops, and as many bytes. With 2, 4, 8... workers that is
recursive halving and doubling. The order of a sum follows from its size and the number of workers, so
where they are placed doesn't change a bit of the result.
"""

import contextlib
import mmap
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydist.engine.comm import links
from raydist.engine.comm.links import Link
from raydist.messages import RING_BROKEN, Array, WorkerConfig

AllReduce = Callable[[Array], Array]
"""Sums an array over all workers."""

# Up to this size, hops cost more time than bytes do.
_SMALL_BYTES = 1 << 18
# From this size on, a result's memory is reused, and may be shared.
_LARGE_BYTES = 1 << 20
# TensorFlow takes over an array without copying it only if it is aligned like this.
_ALIGN = 64
# Shared buffers for one key: this step's weights, the last step's, and those being written.
_MOST_SHARED = 3


class Ring:
    """Runs collectives on NumPy arrays over one worker's links to its neighbours.

    Making it waits for those neighbours. All workers must make the same calls in one order. If the
    group spans nodes, concatenation has a channel of its own, and so an order of its own: new
    weights can then travel while gradients still do.
    """

    def __init__(self, config: WorkerConfig, listener: socket.socket) -> None:
        self._rank = config.rank
        self._count = len(config.ring)
        self.spans_nodes = config.spans_nodes
        self.buffers = BufferPool(self._rank == 0)
        self._waits = _WaitTimer(config.threads if self.spans_nodes else None)
        sizes = links.levels(self._count)
        # The ranks, ordered so that the parts which each level keeps together are adjacent.
        self._order = np.arange(self._count).reshape(sizes[::-1]).T.reshape(-1)
        factors = links.prime_factors(self._count)
        small_sizes = factors if factors != sizes else []
        concat_sizes = sizes if self.spans_nodes else []
        with _reporting_lost_links():
            self._channels = links.connect(config, listener, [sizes, small_sizes, concat_sizes])
        # A channel is one link for each level. One that has no links uses the main channel's.
        self._links = self._channels[0]
        self._for_small = self._channels[1] or self._links
        self._for_concat = self._channels[2] or self._links
        is_shared = np.array(int(all(link.is_shared for link in self._links)))
        self._is_shared = self.sum(is_shared) == self._count

    @property
    def seconds(self) -> float:
        """Returns how long calls have held up computing, with the waits for slower workers."""
        return self._waits.seconds

    @property
    def sent(self) -> int:
        """Returns how many bytes this worker has sent."""
        return sum(link.sent for channel in self._channels for link in channel)

    def sum(self, array: Array) -> Array:
        """Returns the array's sum over all workers. Every worker gets the same bits."""
        local = np.ascontiguousarray(array).reshape(-1)
        total = self._empty(array.size, array.dtype)
        with self._timed():
            channel = self._for_small if array.nbytes <= _SMALL_BYTES else self._links
            self._sum(local, total, *channel)
        return total.reshape(array.shape)

    def gather(self, local: Array) -> Array:
        """Returns a matrix with each worker's vector as a row. The vectors must be equally long."""
        bounds = [rank * local.size for rank in range(self._count + 1)]
        return self._all_gather(local, bounds, self._links).reshape(self._count, local.size)

    def gather_rows(self, matrix: Array) -> Array:
        """Returns the rows of all workers' matrices, or no rows if any worker has none."""
        sizes = self.gather(np.array([matrix.size]))[:, 0]
        if not sizes.all():
            return matrix[:0]
        bounds = [0, *np.cumsum(sizes).tolist()]
        whole = self._all_gather(matrix.reshape(-1), bounds, self._links)
        return whole.reshape(-1, matrix.shape[1])

    def reduce_scatter(self, vector: Array, bounds: Sequence[int]) -> Array:
        """Returns the values from `bounds[rank]` to `bounds[rank + 1]` of the vector's sum.

        This and the concatenation of the parts together send as many bytes as `sum` does.
        """
        sizes = np.diff(bounds)
        with self._timed():
            summed = self._reordered(vector, sizes, self._order)
            sizes = sizes[self._order]
            for link in self._links:
                chunks, sizes = _split_for(summed, sizes, link)
                summed = chunks[link.place - 1]
                for hop in range(link.size - 1):
                    sent = summed
                    own = chunks[link.place - hop - 2]
                    summed = self._empty(len(own), vector.dtype)
                    link.hop(sent, summed, own, max(map(len, chunks)))
        return summed

    def concat(self, own: Array, bounds: Sequence[int], key: Hashable = None) -> Array:
        """Returns all workers' vectors, concatenated.

        Workers on one node write a large result into shared memory, and all read it from there.
        """
        size = bounds[-1] * own.itemsize
        can_share = self._is_shared and size >= _LARGE_BYTES
        shared = self.buffers.shared(key, size, self.sum) if can_share else None
        if shared is None:
            return self._all_gather(own, bounds, self._for_concat)
        with self._timed():
            shared.view(own.dtype)[bounds[self._rank] : bounds[self._rank + 1]] = own
        self._links[0].sent += own.nbytes
        self.sum(np.zeros(1))  # A barrier: all have written their parts.
        return shared.view(own.dtype)

    def _sum(self, local: Array, total: Array, link: Link, *further: Link) -> None:
        """All-reduces into `total`: reduce-scatter on `link`, sum on `further`, all-gather."""
        if link.size == 2 and not further:
            # The same bytes as two hops of half each, with half the waiting.
            link.hop(local, total, local, local.size)
            return
        size = -(-local.size // link.size)

        def chunk(of: Array, back: int) -> Array:
            at = (link.place - back) % link.size * size
            return of[at : at + size]

        for hop in range(link.size - 1):
            sent = chunk(total if hop else local, hop)
            link.hop(sent, chunk(total, hop + 1), chunk(local, hop + 1), size)
        if further:
            own = chunk(total, -1)
            term = self._empty(own.size, own.dtype)
            term[:] = own
            self._sum(term, own, *further)
        for hop in range(link.size - 1):
            link.hop(chunk(total, hop - 1), chunk(total, hop), None, size)

    def _all_gather(self, own: Array, bounds: Sequence[int], channel: Sequence[Link]) -> Array:
        """Returns all workers' vectors, concatenated, by passing them around each level's ring."""
        whole = self._empty(bounds[-1], own.dtype)
        ordered = np.diff(bounds)[self._order]
        part = whole
        sizes = ordered
        by_level = []
        for link in channel:
            chunks, sizes = _split_for(part, sizes, link)
            part = chunks[link.place]
            by_level.append((link, chunks))
        with self._timed():
            part[:] = own
            for link, chunks in reversed(by_level):
                for hop in range(link.size - 1):
                    sent = chunks[link.place - hop]
                    into = chunks[link.place - hop - 1]
                    link.hop(sent, into, None, max(map(len, chunks)))
            return self._reordered(whole, ordered, np.argsort(self._order))

    def _reordered(self, vector: Array, sizes: Array, order: Array) -> Array:
        """Splits a vector into parts of these `sizes`, and concatenates them in that `order`."""
        if len(self._links) == 1:
            return vector
        parts = np.split(vector, np.cumsum(sizes)[:-1])
        out = self._empty(vector.size, vector.dtype)
        return np.concatenate([parts[at] for at in order], out=out)

    def _empty(self, size: int, dtype: np.dtype[Any]) -> Array:
        return self.buffers.private(size * dtype.itemsize).view(dtype)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        # NumPy needn't warn of an overflow, which the step finds and reports.
        with self._waits, _reporting_lost_links(), np.errstate(all="ignore"):
            yield


class _WaitTimer:
    """Adds up the time in the ring's calls, less what the worker's `cores` compute meanwhile."""

    def __init__(self, cores: int | None) -> None:
        self.seconds = 0.0
        self._cores = cores
        self._calls = 0
        self._lock = threading.Lock()
        self._began = 0.0
        self._spent = 0.0

    def __enter__(self) -> None:
        with self._lock:
            if not self._calls:
                self._began = time.perf_counter()
                self._spent = 0.0
            self._spent -= self._spent_elsewhere(is_outermost=not self._calls)
            self._calls += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._calls -= 1
            self._spent += self._spent_elsewhere(is_outermost=not self._calls)
            if not self._calls:
                self.seconds += max(time.perf_counter() - self._began - self._spent, 0)

    def _spent_elsewhere(self, *, is_outermost: bool) -> float:
        if self._cores is None:
            return 0.0
        return (is_outermost * time.process_time() - time.thread_time()) / self._cores


def _split_for(vector: Array, sizes: Array, link: Link) -> tuple[list[Array], Array]:
    """Splits a vector into a chunk of whole parts for each worker of the link's ring.

    Returns the chunks, and the sizes of the parts in this worker's chunk.
    """
    by_place = sizes.reshape(link.size, -1)
    return np.split(vector, np.cumsum(by_place.sum(1))[:-1]), by_place[link.place]


@contextlib.contextmanager
def _reporting_lost_links() -> Iterator[None]:
    """Turns a socket's error into the one by which the driver knows that a neighbour is lost."""
    try:
        yield
    except OSError as error:
        raise ConnectionError(f"{RING_BROKEN}: {error}") from None


@dataclass
class _Buffer:
    """Holds some memory, and knows whether an array still refers to it."""

    memory: memoryview
    _array: Callable[[], object] = lambda: None

    @property
    def is_used(self) -> bool:
        return self._array() is not None

    def take(self, size: int) -> Array:
        """Returns the first `size` bytes. The buffer is in use for as long as that array lives."""
        array = np.frombuffer(self.memory, np.uint8, size)
        self._array = weakref.ref(array)
        return array


class BufferPool:
    """Holds one worker's private buffers, and those that it shares with the others on its node."""

    def __init__(self, is_chief: bool) -> None:
        self._is_chief = is_chief
        self._lock = threading.Lock()
        self._private: dict[int, list[_Buffer]] = {}
        self._shared: dict[Hashable, list[_Buffer]] = {}

    def clear(self) -> None:
        """Drops all buffers. All workers must call it together, before a new model is built."""
        self._private = {}
        self._shared = {}

    def private(self, size: int) -> Array:
        """Returns `size` bytes of private memory.

        Large buffers are reused, because a new one in each step might be paged in each time.
        """
        if size < _LARGE_BYTES:
            return _aligned(size)
        # Sizes that vary from step to step fall into a few classes.
        unit = 1 << size.bit_length() - 4
        rounded = -(-size // unit) * unit
        with self._lock:
            buffers = self._private.setdefault(rounded, [])
            free = next((buffer for buffer in buffers if not buffer.is_used), None)
            if free is None:
                free = _Buffer(_aligned(rounded).data)
                buffers.append(free)
            return free.take(size)

    def shared(self, key: Hashable, size: int, all_reduce: AllReduce) -> Array | None:
        """Returns `size` bytes that all workers share, or `None` if no buffer is free.

        The workers must be on one node, and must all call it.
        """
        buffers = self._shared.setdefault((key, size), [])
        # The last entry stands for a new buffer, which is made if all others are in use.
        users = all_reduce(np.array([*(buffer.is_used for buffer in buffers), False], np.int64))
        at = int(np.argmin(users))
        if at == _MOST_SHARED:
            return None
        if at == len(buffers):
            buffers.append(_Buffer(self._map_shared(size, all_reduce)))
        return buffers[at].take(size)

    def _map_shared(self, size: int, all_reduce: AllReduce) -> memoryview:
        """Maps new shared memory into every worker.

        It has no name, so it is freed with the processes however they end.
        """
        own = os.memfd_create("raydist-weights") if self._is_chief else 0
        if self._is_chief:
            os.ftruncate(own, size)
        pid, descriptor = all_reduce(np.array([os.getpid() * self._is_chief, own]))
        with open(f"/proc/{pid}/fd/{descriptor}", "r+b") as file:
            memory = mmap.mmap(file.fileno(), size)
        all_reduce(np.zeros(1))  # A barrier: all have opened the chief's descriptor.
        if self._is_chief:
            os.close(own)
        return memoryview(memory)


def _aligned(size: int) -> Array:
    raw = np.empty(size + _ALIGN, np.uint8)
    start = -raw.ctypes.data % _ALIGN
    return raw[start : start + size]
