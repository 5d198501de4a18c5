"""Sums and gathers arrays around rings of CPU workers, several times faster than gRPC does.

One ring of 64 would take 126 hops. So there are levels of small rings, each of which works on the
part that the level before has left it: 11 hops, and as many bytes. With 2, 4, 8... workers that is
recursive halving and doubling. The order of a sum follows from its size and the number of workers, so
where they are placed doesn't change a bit of the result.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from raydist.engine.comm import buffers, links
from raydist.engine.comm.links import Link
from raydist.messages import RING_BROKEN, Array, WorkerConfig

# Up to this size, hops cost more time than bytes do.
_SMALL_BYTES = 1 << 18


class Ring:
    """One worker's links to its neighbours, for which making it waits.

    All workers must make the same calls in one order. Between nodes `join` has a lane of its own,
    and so an order of its own: new weights travel while gradients still do.
    """

    def __init__(self, config: WorkerConfig, listener: socket.socket) -> None:
        self._rank = config.rank
        self._count = len(config.ring)
        self.spans_nodes = config.spans_nodes
        self.buffers = buffers.Buffers(self._rank == 0)
        self._waits = _Waits(config.threads if self.spans_nodes else None)
        sizes = links.levels(self._count)
        # The ranks whose parts each level keeps together.
        self._order = np.arange(self._count).reshape(sizes[::-1]).T.reshape(-1)
        factors = links.prime_factors(self._count)
        lanes = [sizes, factors if factors != sizes else [], sizes if self.spans_nodes else []]
        with _breaking():
            self._lanes = links.connect(config, listener, lanes)
        self._links, self._for_small, self._for_joins = (
            lane or self._lanes[0] for lane in self._lanes
        )
        is_shared = np.array(int(all(link.is_shared for link in self._links)))
        self._is_shared = self.sum(is_shared) == self._count

    @property
    def seconds(self) -> float:
        """The time that calls have held up computing, which includes waiting for slower workers."""
        return self._waits.seconds

    @property
    def sent(self) -> int:
        """The bytes passed on."""
        return sum(link.sent for lane in self._lanes for link in lane)

    def sum(self, array: Array) -> Array:
        """Every worker gets the same bits."""
        local = np.ascontiguousarray(array).reshape(-1)
        total = self._empty(array.size, array.dtype)
        with self._timed():
            lane = self._for_small if array.nbytes <= _SMALL_BYTES else self._links
            self._sum(local, total, *lane)
        return total.reshape(array.shape)

    def gather(self, local: Array) -> Array:
        """A row for each worker. Their vectors must be equally long."""
        bounds = [rank * local.size for rank in range(self._count + 1)]
        return self._pass_around(local, bounds, self._links).reshape(self._count, local.size)

    def gather_rows(self, matrix: Array) -> Array:
        """All workers' rows, or none if any worker has none."""
        sizes = self.gather(np.array([matrix.size]))[:, 0]
        if not sizes.all():
            return matrix[:0]
        bounds = [0, *np.cumsum(sizes).tolist()]
        whole = self._pass_around(matrix.reshape(-1), bounds, self._links)
        return whole.reshape(-1, matrix.shape[1])

    def reduce_scatter(self, vector: Array, bounds: Sequence[int]) -> Array:
        """The sum from `bounds[rank]` to `bounds[rank + 1]`. With `join` it sends what `sum` does."""
        sizes = np.diff(bounds)
        with self._timed():
            summed = self._reordered(vector, sizes, self._order)
            sizes = sizes[self._order]
            for link in self._links:
                chunks, sizes = _cut(summed, sizes, link)
                summed = chunks[link.place - 1]
                for hop in range(link.size - 1):
                    sent, own = summed, chunks[link.place - hop - 2]
                    summed = self._empty(len(own), vector.dtype)
                    link.hop(sent, summed, own, max(map(len, chunks)))
        return summed

    def join(self, own: Array, bounds: Sequence[int], key: Hashable = None) -> Array:
        """All workers' vectors, end to end. On one node they write a large one together, and share it."""
        size = bounds[-1] * own.itemsize
        is_common = self._is_shared and size >= buffers.LARGE_BYTES
        common = self.buffers.common(key, size, self.sum) if is_common else None
        if common is None:
            return self._pass_around(own, bounds, self._for_joins)
        with self._timed():
            common.view(own.dtype)[bounds[self._rank] : bounds[self._rank + 1]] = own
        self._links[0].sent += own.nbytes
        self.sum(np.zeros(1))
        return common.view(own.dtype)

    def _sum(self, local: Array, total: Array, link: Link, *further: Link) -> None:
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

    def _pass_around(self, own: Array, bounds: Sequence[int], lane: Sequence[Link]) -> Array:
        whole = self._empty(bounds[-1], own.dtype)
        ordered = np.diff(bounds)[self._order]
        part = whole
        sizes = ordered
        by_level = []
        for link in lane:
            chunks, sizes = _cut(part, sizes, link)
            part = chunks[link.place]
            by_level.append((link, chunks))
        with self._timed():
            part[:] = own
            for link, chunks in reversed(by_level):
                for hop in range(link.size - 1):
                    sent, into = chunks[link.place - hop], chunks[link.place - hop - 1]
                    link.hop(sent, into, None, max(map(len, chunks)))
            return self._reordered(whole, ordered, np.argsort(self._order))

    def _reordered(self, vector: Array, sizes: Array, order: Array) -> Array:
        """Its parts, which have these sizes, in that order."""
        if len(self._links) == 1:
            return vector
        parts = np.split(vector, np.cumsum(sizes)[:-1])
        out = self._empty(vector.size, vector.dtype)
        return np.concatenate([parts[at] for at in order], out=out)

    def _empty(self, size: int, dtype: np.dtype[Any]) -> Array:
        return self.buffers.own(size * dtype.itemsize).view(dtype)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        # An overflow is the step's to find and report.
        with self._waits, _breaking(), np.errstate(all="ignore"):
            yield


class _Waits:
    """Adds up the time in calls, less what the worker's `cores` spend on other work meanwhile."""

    def __init__(self, cores: int | None) -> None:
        self.seconds = 0.0
        self._cores = cores
        self._calls = 0
        self._lock = threading.Lock()
        self._began = self._spent = 0.0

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


def _cut(vector: Array, sizes: Array, link: Link) -> tuple[list[Array], Array]:
    """A chunk of whole parts for each worker of the link's ring, and the sizes of this one's parts."""
    by_place = sizes.reshape(link.size, -1)
    return np.split(vector, np.cumsum(by_place.sum(1))[:-1]), by_place[link.place]


@contextlib.contextmanager
def _breaking() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConnectionError(f"{RING_BROKEN}: {error}") from None
