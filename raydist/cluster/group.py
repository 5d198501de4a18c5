"""What the driver sees of its workers, and the group that needs no Ray."""

import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from raydist.cluster.worker import Worker
from raydist.messages import WorkerInfo


class Group(Protocol):
    """After any error from a call, the group must be closed."""

    workers: Sequence[WorkerInfo]
    has_run: bool

    def call(self, method: str, *args: Any) -> list[Any]:
        """Calls a `Worker` method on all workers at once."""

    def call_each(self, method: str, args: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """Calls a `Worker` method on the given ranks, each with its own arguments."""

    def try_call(self, method: str, *args: Any) -> None:
        """After an error: calls those workers that still answer, and doesn't wait long."""

    def close(self) -> None: ...


class Fleet(Protocol):
    """The resources that one group after another runs on."""

    def start(self, most: int | None) -> Group:
        """A group on as much as is there, with at most so many workers."""

    def tend(self, group: Group, most: int | None) -> str | None:
        """Call it between runs. Returns why the group should be replaced, if it should."""

    def close(self) -> None: ...


class LocalGroup:
    """One worker in this process. Exceptions and breakpoints work as in any other code."""

    has_run = False

    def __init__(self) -> None:
        self.workers: Sequence[WorkerInfo] = (WorkerInfo(0, os.getpid(), socket.gethostname()),)
        self._worker = Worker()
        self._worker.join(None)
        from raydist.engine import tf_private

        self._settings = tf_private.OwnSettings()

    def call(self, method: str, *args: Any) -> list[Any]:
        with self._settings:
            return [getattr(self._worker, method)(*args)]

    def call_each(self, method: str, args: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        return [self.call(method, *each)[0] for each in args.values()]

    def try_call(self, method: str, *args: Any) -> None:
        self.call(method, *args)

    def close(self) -> None:
        self._worker = Worker()


class LocalFleet:
    def start(self, most: int | None) -> Group:
        return LocalGroup()

    def tend(self, group: Group, most: int | None) -> str | None:
        return None

    def close(self) -> None:
        """It holds nothing."""
