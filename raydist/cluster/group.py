"""What the driver sees of its workers, and the group that needs no Ray."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from raydist.cluster.worker import Worker


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's rank (0 is the chief), process id and the address or name of its node."""

    rank: int
    pid: int
    node: str


class Group(Protocol):
    """After any error from a call, the group must be closed."""

    workers: Sequence[WorkerInfo]

    def call(self, method: str, *args: Any) -> list[Any]:
        """Calls a `Worker` method on all workers at once."""

    def call_each(self, method: str, args: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """Calls a `Worker` method on the given ranks, each with its own arguments."""

    def close(self) -> None: ...


class LocalGroup:
    """One worker in this process. Exceptions and breakpoints work as in any other code."""

    def __init__(self) -> None:
        self.workers: Sequence[WorkerInfo] = (WorkerInfo(0, os.getpid(), socket.gethostname()),)
        self._worker = Worker()
        self._worker.join(None)

    def call(self, method: str, *args: Any) -> list[Any]:
        return [getattr(self._worker, method)(*args)]

    def call_each(self, method: str, args: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        return self.call(method, *args[0])

    def close(self) -> None:
        self._worker = Worker()
