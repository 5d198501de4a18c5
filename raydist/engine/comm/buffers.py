"""Memory for the ring's results, which is used again once TensorFlow has let go of it."""

import mmap
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from raydist.messages import Array

Total = Callable[[Array], Array]
"""Sums an array over all workers."""

LARGE_BYTES = 1 << 20
# TensorFlow takes over an array without copying it only if it is aligned like this.
_ALIGN = 64
# One has the weights, one those of the step before, and one is being written.
_MOST_IN_COMMON = 3


@dataclass
class _Buffer:
    memory: memoryview
    _lent: Callable[[], object] = lambda: None

    @property
    def is_used(self) -> bool:
        return self._lent() is not None

    def lend(self, size: int) -> Array:
        lent = np.frombuffer(self.memory, np.uint8, size)
        self._lent = weakref.ref(lent)
        return lent


class Buffers:
    """One worker's."""

    def __init__(self, is_chief: bool) -> None:
        self._is_chief = is_chief
        self._lock = threading.Lock()
        self._own: dict[int, list[_Buffer]] = {}
        self._common: dict[Hashable, list[_Buffer]] = {}

    def clear(self) -> None:
        """On all workers, for a new model."""
        self._own = {}
        self._common = {}

    def own(self, size: int) -> Array:
        """So many bytes. A large array that was new in each step might be paged in each time."""
        if size < LARGE_BYTES:
            return _aligned(size)
        # Sizes that vary from step to step fall into a few classes.
        unit = 1 << size.bit_length() - 4
        with self._lock:
            buffers = self._own.setdefault(rounded := -(-size // unit) * unit, [])
            free = next((buffer for buffer in buffers if not buffer.is_used), None)
            if free is None:
                buffers.append(free := _Buffer(_aligned(rounded).data))
            return free.lend(size)

    def common(self, key: Hashable, size: int, total: Total) -> Array | None:
        """The same bytes for all workers, who are on one node and must all ask, unless none are free."""
        buffers = self._common.setdefault((key, size), [])
        users = total(np.array([*(buffer.is_used for buffer in buffers), False], np.int64))
        if (at := int(np.argmin(users))) == _MOST_IN_COMMON:
            return None
        if at == len(buffers):
            buffers.append(_Buffer(self._mapped(size, total)))
        return buffers[at].lend(size)

    def _mapped(self, size: int, total: Total) -> memoryview:
        """It has no name, so it goes with its processes however they end."""
        own = os.memfd_create("raydist-weights") if self._is_chief else 0
        if self._is_chief:
            os.ftruncate(own, size)
        pid, descriptor = total(np.array([os.getpid() * self._is_chief, own]))
        with open(f"/proc/{pid}/fd/{descriptor}", "r+b") as file:
            memory = mmap.mmap(file.fileno(), size)
        total(np.zeros(1))
        if self._is_chief:
            os.close(own)
        return memoryview(memory)


def _aligned(size: int) -> Array:
    raw = np.empty(size + _ALIGN, np.uint8)
    start = -raw.ctypes.data % _ALIGN
    return raw[start : start + size]
