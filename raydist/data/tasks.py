"""Defines how reading and splitting run as tasks, and runs them in a thread of this process.

`executor/` runs them on Ray Data.
"""

import math
import os
import pickle
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, Protocol

from raydist.errors import WorkerLostError
from raydist.util.log import Waiting

Compute = Callable[..., Sequence[Any]]
Produce = Callable[[], Iterable[tuple[Any, Any]]]


class SmallResult:
    """Marks a task's result as small. It is sent to the driver, and so outlasts any node."""


class Handle(Protocol):
    """Refers to a value that may be elsewhere, or not computed yet."""

    @property
    def seconds(self) -> float:
        """Returns how long the value took to compute, once it is ready."""

    def get(self) -> Any:
        """Waits for the value, and fetches it."""

    def wait(self, seconds: float) -> bool:
        """Waits up to `seconds`, and returns whether the value is ready.

        Raises if its task failed.
        """

    def if_ready(self) -> "Handle | None":
        """Returns a handle that can be sent to a worker, or `None` if there is no value yet."""


class Tasks(Protocol):
    """Runs tasks, `parallelism` of them at once, with `memory` bytes for their values."""

    memory: int

    @property
    def parallelism(self) -> int: ...

    def put(self, value: object) -> Handle:
        """Stores a value where tasks can read it."""

    def submit(
        self,
        fn: Compute,
        inputs: Sequence[Handle],
        *,
        returns: int,
        set_up: Callable[[], None] | None = None,
    ) -> list[Handle]:
        """Starts `fn(*inputs)`, which gives `returns` values.

        With `set_up` it runs in a process that lasts, and that has called `set_up` first.
        """

    def produce(self, producers: Sequence[Produce]) -> Iterator[tuple[Handle, Any]]:
        """Runs generators of `(value, summary)`, and yields `(handle, summary)` in order."""

    def cancel(self) -> None:
        """Cancels all tasks that have not ended."""


class InputWait:
    """Logs a long wait for the input, and raises after `most_secs` of no progress."""

    def __init__(self, what: str, most_secs: float = math.inf) -> None:
        self._what = what
        self._most_secs = most_secs
        self._waiting = Waiting()
        self._progress = None
        self._since = time.monotonic()

    def tick(self, progress: Any = None) -> None:
        """Logs or raises if it is time to. A change in `progress` restarts the timeout."""
        if progress != self._progress:
            self._progress = progress
            self._since = time.monotonic()
        if time.monotonic() - self._since > self._most_secs:
            problem = f"the input is starved: no rows came for {self._most_secs:g} s"
            raise WorkerLostError(problem, of_input=True)
        self._waiting.tick(lambda: self._what)


def wait_for(handle: Handle, what: str, most_secs: float = math.inf) -> None:
    """Waits until the handle's value is ready. `what` names it in the log of a long wait."""
    input_wait = InputWait(what, most_secs)
    while not handle.wait(0.25):
        input_wait.tick()


def result_of(handle: Handle, what: str) -> Any:
    wait_for(handle, what)
    return handle.get()


@dataclass(frozen=True)
class Ready:
    """Holds its value itself, as a `Handle`."""

    value: Any
    seconds = 0.0

    def get(self) -> Any:
        return self.value

    def wait(self, seconds: float) -> bool:
        return True

    def if_ready(self) -> "Ready":
        return self


@dataclass(frozen=True)
class Pickled:
    """Holds a value as the standard pickler's bytes, as a `Handle`.

    For plain data of many small parts, that pickler is several times as fast as Ray's.
    """

    data: bytes
    seconds = 0.0

    @classmethod
    def of(cls, value: object) -> "Pickled":
        return cls(pickle.dumps(value, 5))

    def get(self) -> Any:
        return pickle.loads(self.data)

    def wait(self, seconds: float) -> bool:
        return True

    def if_ready(self) -> "Pickled":
        return self


class Pending(futures.Future[Handle]):
    """Serves as the `Handle` of a task's result, and forwards to the real one once that exists."""

    def __reduce__(self) -> Any:
        return self.result(0).__reduce__()

    @property
    def seconds(self) -> float:
        return self.result(0).seconds

    def get(self) -> Any:
        return self.result().get()

    def wait(self, seconds: float) -> bool:
        return bool(futures.wait([self], seconds).done) and self.result().wait(0)

    def if_ready(self) -> Handle | None:
        return self.result() if self.done() and not self.exception() else None


def set_outcome(results: Sequence[Pending], outcome: Sequence[Handle] | BaseException) -> None:
    """Gives a task's results their values, or its error.

    The first result is set last, since callers take its readiness for that of all.
    """
    for at, result in reversed(list(enumerate(results))):
        if isinstance(outcome, BaseException):
            result.set_exception(outcome)
        else:
            result.set_result(outcome[at])


class ThreadTasks:
    """Runs `Tasks` in one thread, in order, so that a task's inputs are ready when it starts.

    Args:
        keep: Puts a task's result where its users can get it.
    """

    parallelism = 1

    def __init__(self, keep: Callable[[Any], Handle] = Ready) -> None:
        self._pool = futures.ThreadPoolExecutor(1, "raydist-input")
        self._keep = keep
        # This is what Ray would give its object store.
        self.memory = int(0.3 * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))

    def cancel(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def put(self, value: object) -> Handle:
        return Ready(value)

    def submit(
        self,
        fn: Compute,
        inputs: Sequence[Handle],
        *,
        returns: int,
        set_up: Callable[[], None] | None = None,
    ) -> list[Handle]:
        results = [Pending() for _ in range(returns)]

        def run() -> None:
            try:
                values = fn(*(each.get() for each in inputs))
                set_outcome(results, [self._keep(value) for value in values])
            except BaseException as error:
                set_outcome(results, error)

        self._pool.submit(run)
        return list(results)

    def produce(self, producers: Sequence[Produce]) -> Iterator[tuple[Handle, Any]]:
        for producer in producers:
            yield from ((Ready(value), summary) for value, summary in producer())
