"""Where reading and dealing run: in a thread of this process, or as Ray tasks."""

from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, Protocol

from raydist.log import Waiting

Compute = Callable[..., Sequence[Any]]


class Handle(Protocol):
    """A value that may be elsewhere, or not computed yet."""

    def get(self) -> Any: ...

    def wait(self, seconds: float) -> bool:
        """Whether the value is ready, without fetching it. Raises if computing it failed."""


class Tasks(Protocol):
    def put(self, value: Any) -> Handle: ...

    def submit(
        self, fn: Compute, inputs: Sequence[Handle], *, returns: int, queued: bool = False
    ) -> list[Handle]:
        """Starts `fn(*inputs)`, which gives `returns` values. Few `queued` tasks run at once."""


def wait_for(handle: Handle, what: str) -> None:
    waiting = Waiting()
    while not handle.wait(1):
        waiting.tick(lambda: what)


@dataclass(frozen=True)
class _Local:
    future: futures.Future[Sequence[Any]]
    index: int

    def get(self) -> Any:
        return self.future.result()[self.index]

    def wait(self, seconds: float) -> bool:
        if not futures.wait([self.future], seconds).done:
            return False
        self.future.result()
        return True


class ThreadTasks:
    """One thread runs tasks in order, so a task's inputs are ready when it starts."""

    def __init__(self) -> None:
        self._pool = futures.ThreadPoolExecutor(1, "raydist-input")

    def put(self, value: Any) -> Handle:
        future: futures.Future[Sequence[Any]] = futures.Future()
        future.set_result([value])
        return _Local(future, 0)

    def submit(
        self, fn: Compute, inputs: Sequence[Handle], *, returns: int, queued: bool = False
    ) -> list[Handle]:
        future = self._pool.submit(lambda: fn(*(each.get() for each in inputs)))
        return [_Local(future, index) for index in range(returns)]
