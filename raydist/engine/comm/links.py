"""Connects a worker to its neighbours in small rings, through shared memory or plain TCP."""

import contextlib
import hmac
import math
import mmap
import os
import select
import socket
import time
from collections.abc import Sequence

import numpy as np

from raydist.messages import Array, WorkerConfig

# Small enough to stay in the processor's cache between being written and being added.
_PIECE_BYTES = 1 << 20
_GREETING_SECS = 10
# Small messages are busy-waited for. Batch norm sends two of them for each layer in a step.
_SPIN_BYTES = 1 << 16
_SPIN_SECS = 0.001


class Link:
    """Sends to the next worker of one ring, and receives from the previous one.

    Attributes:
        size: The workers in its ring.
        place: This worker's index among them.
        sent: The bytes that it has sent.
    """

    def __init__(self, size: int, place: int, out: socket.socket, into: socket.socket) -> None:
        self.size = size
        self.place = place
        self.sent = 0
        self._out = out
        self._in = into
        self._shared: tuple[Array, Array] | None = None
        self._turn = 0
        self._arrival = select.poll()
        self._arrival.register(self._in, select.POLLIN)
        self._out.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def is_shared(self) -> bool:
        return self._shared is not None

    def hop(self, sent: Array, into: Array, plus: Array | None, longest: int) -> None:
        """Sends `sent`, and fills `into` with what it receives, added to `plus` if there is one.

        `longest` is the most values that any worker of the ring sends in this hop.
        """
        self.sent += sent.nbytes
        if self._shared is None:
            self._send_and_receive(sent.view(np.uint8).data, into.view(np.uint8).data)
            if plus is not None:
                into += plus
            return
        size = _PIECE_BYTES // sent.itemsize
        for at in range(0, longest, size):
            piece = slice(at, at + size)
            self._turn = (self._turn + 1) % len(self._shared[0])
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

    def share_memory(self, secret: bytes) -> None:
        """Switches to shared memory, if all workers of the ring can.

        The memory has no name, so it is freed with the processes.
        """
        # A worker can't get a whole lap ahead of its neighbour, so no piece is written too soon.
        size = (self.size + 1) * _PIECE_BYTES
        descriptor = -1
        boxes = []
        with contextlib.suppress(OSError, AttributeError):
            descriptor = os.memfd_create("raydist-ring")
            os.ftruncate(descriptor, size)
            os.pwrite(descriptor, secret, 0)
            boxes.append(mmap.mmap(descriptor, size))
        pid, theirs = self._exchange(os.getpid(), descriptor)
        with contextlib.suppress(OSError), open(f"/proc/{pid}/fd/{theirs}", "rb") as file:
            if os.pread(file.fileno(), len(secret), 0) == secret:
                boxes.append(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
        # Each worker needs both boxes: its own outbox, and the previous worker's as its inbox.
        fewest = len(boxes)
        for _ in range(self.size - 1):
            fewest = min(fewest, *self._exchange(fewest))
        if fewest == 2:
            outbox, inbox = (np.frombuffer(box, np.uint8) for box in boxes)
            self._shared = outbox.reshape(-1, _PIECE_BYTES), inbox.reshape(-1, _PIECE_BYTES)
        if descriptor >= 0:
            os.close(descriptor)

    def _exchange(self, *numbers: int) -> list[int]:
        """Sends some integers to the next worker, and returns those of the previous one."""
        theirs = np.empty(len(numbers), np.int64)
        self.hop(np.array(numbers, np.int64), theirs, None, len(numbers))
        return list(map(int, theirs))

    def _send_and_receive(self, unsent: memoryview, unfilled: memoryview) -> None:
        """Sends and receives at once, since a full socket buffer would block the whole ring."""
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
        """Busy-waits briefly for a message, which is faster than waking a sleeping core."""
        deadline = time.perf_counter() + _SPIN_SECS
        while not self._arrival.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()

    def _receive(self, unfilled: memoryview) -> memoryview:
        if not (count := self._in.recv_into(unfilled)):
            raise ConnectionResetError("a neighbour has gone")
        return unfilled[count:]


def prime_factors(workers: int) -> list[int]:
    """Returns the prime factors of a count. As the sizes of levels, they take the fewest hops."""
    found: list[int] = []
    for factor in range(2, workers + 1):
        while workers % factor == 0:
            found.append(factor)
            workers //= factor
    return found


def levels(workers: int) -> list[int]:
    """Returns the size of the rings on each level, for large arrays.

    Levels send no more between nodes than one ring only if the first ones fill a node. With 24
    workers that would take knowing whether nodes hold 6 or 8, and placement must not change a sum.
    """
    factors = prime_factors(workers)
    return factors if len(set(factors)) == 1 else [workers]


def hops(workers: int) -> int:
    """Returns how many hops a large reduce-scatter takes. An all-gather takes as many."""
    return sum(size - 1 for size in levels(workers))


def connect(
    config: WorkerConfig, listener: socket.socket, channels: Sequence[Sequence[int]]
) -> list[list[Link]]:
    """Waits for the neighbours, and returns a link for each level of each channel.

    `channels` has the size of the rings on each level. The first level, which carries the most
    bytes, has consecutive ranks, as a node's workers do.
    """
    rings = []
    outs = []
    for sizes in channels:
        for level, size in enumerate(sizes):
            stride = math.prod(sizes[:level])
            first = config.rank - config.rank // stride % size * stride
            rings.append(range(first, first + size * stride, stride))
    for number, ranks in enumerate(rings):
        successor = ranks[(ranks.index(config.rank) + 1) % len(ranks)]
        outs.append(call(config.ring[successor], config.secret, number))
    with listener:
        ins = dict(accept(listener, config.secret) for _ in rings)
    links = []
    for number, (ranks, out) in enumerate(zip(rings, outs, strict=True)):
        links.append(Link(len(ranks), ranks.index(config.rank), out, ins[number]))
        if len({config.nodes[rank] for rank in ranks}) == 1:
            links[-1].share_memory(config.secret)
    return [[links.pop(0) for _ in sizes] for sizes in channels]


def call(address: tuple[str, int], secret: bytes, number: int = 0) -> socket.socket:
    """Connects to another worker, and sends the group's secret and the number of a link."""
    connection = socket.create_connection(address)
    connection.sendall(secret + bytes([number]))
    return connection


def accept(listener: socket.socket, secret: bytes) -> tuple[int, socket.socket]:
    """Waits for a caller that knows the group's secret.

    Returns its link's number, and its socket.
    """
    while True:
        caller = listener.accept()[0]
        caller.settimeout(_GREETING_SECS)
        with contextlib.suppress(OSError):
            greeting = caller.recv(len(secret) + 1, socket.MSG_WAITALL)
            if hmac.compare_digest(greeting[:-1], secret):
                caller.settimeout(None)
                return greeting[-1], caller
        caller.close()
