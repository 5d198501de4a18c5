"""Sums and gathers arrays around a ring of CPU workers, several times faster than gRPC does.

Workers on one node pass them through shared memory, and others through plain TCP. Both add in the
same order, so where workers are placed doesn't change a bit of the result.
"""

import contextlib
import hmac
import mmap
import os
import select
import socket
import time
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from raydist.engine.comm import buffers
from raydist.messages import RING_BROKEN, Array, WorkerConfig

# Small enough to stay in the processor's cache between being written and being added.
_PIECE_BYTES = 1 << 20
_GREETING_SECS = 10
# Batch norm sends two such messages for each layer in a step.
_SPIN_BYTES, _SPIN_SECS = 1 << 16, 0.001


class Ring:
    """One worker's links to its two neighbours, for which making it waits.

    All workers must make the same calls in one order.

    Attributes:
        seconds: The time spent in calls, which includes waiting for slower workers.
        sent: The bytes passed on.
    """

    def __init__(self, config: WorkerConfig, listener: socket.socket) -> None:
        self._rank, self._count = config.rank, len(config.ring)
        self.seconds, self.sent = 0.0, 0
        self._shared: tuple[Array, Array] | None = None
        self._turn = 0
        self.buffers = buffers.Buffers(self._rank == 0)
        with _breaking():
            self._out = socket.create_connection(config.ring[(self._rank + 1) % self._count])
            self._out.sendall(config.secret)
            self._in = _accept(listener, config.secret)
            self._arrival = select.poll()
            self._arrival.register(self._in, select.POLLIN)
            self._out.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if config.on_one_node:
                self._share_memory(config.secret)

    def sum(self, array: Array) -> Array:
        """Every worker gets the same bits."""
        local, total = np.ascontiguousarray(array).reshape(-1), self._empty(array.size, array.dtype)
        count, size = self._count, -(-array.size // self._count)

        def chunk(of: Array, back: int) -> Array:
            at = (self._rank - back) % count * size
            return of[at : at + size]

        with self._timed():
            if count == 2:
                # The same bytes as two hops of half each, with half the waiting.
                self._hop(local, total, local, array.size)
                return total.reshape(array.shape)
            for hop in range(count - 1):
                sent = chunk(total if hop else local, hop)
                self._hop(sent, chunk(total, hop + 1), chunk(local, hop + 1), size)
            for hop in range(count - 1):
                self._hop(chunk(total, hop - 1), chunk(total, hop), None, size)
        return total.reshape(array.shape)

    def gather(self, local: Array) -> Array:
        """A row for each worker. Their vectors must be equally long."""
        bounds = [rank * local.size for rank in range(self._count + 1)]
        return self._pass_around(local, bounds).reshape(self._count, local.size)

    def reduce_scatter(self, vector: Array, bounds: Sequence[int]) -> Array:
        """The sum from `bounds[rank]` to `bounds[rank + 1]`. With `join` it sends what `sum` does."""
        chunks = np.split(vector, bounds[1:-1])
        summed = chunks[self._rank - 1]
        with self._timed():
            for hop in range(self._count - 1):
                sent, own = summed, chunks[self._rank - hop - 2]
                summed = self._empty(len(own), vector.dtype)
                self._hop(sent, summed, own, max(map(len, chunks)))
        return summed

    def join(self, own: Array, bounds: Sequence[int], key: Hashable = None) -> Array:
        """All workers' vectors, end to end. On one node they write a large one together, and share it."""
        size = bounds[-1] * own.itemsize
        is_common = self._shared and size >= buffers.LARGE_BYTES
        common = self.buffers.common(key, size, self.sum) if is_common else None
        if common is None:
            return self._pass_around(own, bounds)
        with self._timed():
            common.view(own.dtype)[bounds[self._rank] : bounds[self._rank + 1]] = own
        self.sent += own.nbytes
        self.sum(np.zeros(1))
        return common.view(own.dtype)

    def _empty(self, size: int, dtype: np.dtype[Any]) -> Array:
        return self.buffers.own(size * dtype.itemsize).view(dtype)

    def _pass_around(self, own: Array, bounds: Sequence[int]) -> Array:
        whole = self._empty(bounds[-1], own.dtype)
        chunks = np.split(whole, bounds[1:-1])
        with self._timed():
            chunks[self._rank][:] = own
            for hop in range(self._count - 1):
                sent, into = chunks[self._rank - hop], chunks[self._rank - hop - 1]
                self._hop(sent, into, None, max(map(len, chunks)))
        return whole

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        # An overflow is the step's to find and report.
        with _breaking(), np.errstate(all="ignore"):
            yield
        self.seconds += time.perf_counter() - started

    def _hop(self, sent: Array, into: Array, plus: Array | None, longest: int) -> None:
        """Passes `sent` on, and fills `into` with what comes in, added to `plus`."""
        self.sent += sent.nbytes
        if self._shared is None:
            self._swap(sent.view(np.uint8).data, into.view(np.uint8).data)
            if plus is not None:
                into += plus
            return
        size = _PIECE_BYTES // sent.itemsize
        for at in range(0, longest, size):
            piece, self._turn = slice(at, at + size), (self._turn + 1) % len(self._shared[0])
            outbox, inbox = (box[self._turn].view(sent.dtype) for box in self._shared)
            outbox[: len(sent[piece])] = sent[piece]
            self._out.sendall(b".")
            self._spin()
            if not self._in.recv(1):
                raise ConnectionResetError("a neighbour has gone")
            if plus is None:
                into[piece] = inbox[: len(into[piece])]
            else:
                np.add(inbox[: len(into[piece])], plus[piece], out=into[piece])

    def _swap(self, unsent: memoryview, unfilled: memoryview) -> None:
        """Both at once, since a full buffer would otherwise block the whole ring."""
        while len(unsent):
            with contextlib.suppress(BlockingIOError):
                unsent = unsent[self._out.send(unsent, socket.MSG_DONTWAIT) :]
            if len(unsent):
                ready = select.poll()
                ready.register(self._out, select.POLLOUT)
                if len(unfilled):
                    ready.register(self._in, select.POLLIN)
                if self._in.fileno() in dict(ready.poll()):
                    unfilled = self._receive(unfilled)
        if 0 < len(unfilled) <= _SPIN_BYTES:
            self._spin()
        while len(unfilled):
            unfilled = self._receive(unfilled)

    def _spin(self) -> None:
        """Waits awake for what is about to come, which takes less time than waking a core does."""
        deadline = time.perf_counter() + _SPIN_SECS
        while not self._arrival.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()

    def _receive(self, unfilled: memoryview) -> memoryview:
        if not (count := self._in.recv_into(unfilled)):
            raise ConnectionResetError("a neighbour has gone")
        return unfilled[count:]

    def _share_memory(self, secret: bytes) -> None:
        """The memory has no name, so it goes with its processes however they end."""
        # A worker can't get a whole lap ahead of its neighbour, so no piece is written too soon.
        size, descriptor, boxes = (self._count + 1) * _PIECE_BYTES, -1, []
        with contextlib.suppress(OSError, AttributeError):
            descriptor = os.memfd_create("raydist-ring")
            os.ftruncate(descriptor, size)
            os.pwrite(descriptor, secret, 0)
            boxes.append(mmap.mmap(descriptor, size))
        pid, theirs = self.gather(np.array([os.getpid(), descriptor]))[self._rank - 1]
        with contextlib.suppress(OSError), open(f"/proc/{pid}/fd/{theirs}", "rb") as file:
            if os.pread(file.fileno(), len(secret), 0) == secret:
                boxes.append(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
        if self.sum(np.array(len(boxes))) == 2 * self._count:
            outbox, inbox = (np.frombuffer(box, np.uint8) for box in boxes)
            self._shared = outbox.reshape(-1, _PIECE_BYTES), inbox.reshape(-1, _PIECE_BYTES)
        if descriptor >= 0:
            os.close(descriptor)


def _accept(listener: socket.socket, secret: bytes) -> socket.socket:
    """The first caller that knows the group's secret. The port is closed after that."""
    with listener:
        while True:
            caller = listener.accept()[0]
            caller.settimeout(_GREETING_SECS)
            with contextlib.suppress(OSError):
                if hmac.compare_digest(caller.recv(len(secret), socket.MSG_WAITALL), secret):
                    caller.settimeout(None)
                    return caller
            caller.close()


@contextlib.contextmanager
def _breaking() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConnectionError(f"{RING_BROKEN}: {error}") from None
