"""Defines the driver's interface to its workers, and the group that needs no Ray."""

import abc
import os
import socket
from collections.abc import Callable, Sequence
from typing import Concatenate, Literal, ParamSpec, TypeVar

from raydist.checkpoint.arrays import Piece
from raydist.data.replay import RunShards
from raydist.messages import HookCall, RunRequest, RunResult, WorkerInfo
from raydist.worker.worker import Worker

P = ParamSpec("P")
T = TypeVar("T")
Method = Callable[Concatenate[Worker, P], T]
# Where the pieces of a snapshot are put. All but the first are in the object store: on each
# worker's own node alone, or also on another worker's node, or also on the driver's.
SnapshotPlace = Literal["driver's memory", "own node", "second node", "driver's node"]


class WorkerGroup(abc.ABC):
    """A worker group is the workers that take steps together. After a failed call, see `is_sound`.

    A group in the driver's process has no shards and no large snapshots, so it needs no
    `connect_peers`, `copy_out` or `relay`.
    """

    workers: Sequence[WorkerInfo] = ()
    has_run = False

    def call(self, method: Method[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Calls a method of `Worker` on all workers at once, and returns the results by rank."""
        return self.call_on(range(len(self.workers)), method, *args, **kwargs)

    @abc.abstractmethod
    def call_on(
        self, ranks: Sequence[int], method: Method[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]: ...

    @abc.abstractmethod
    def run(self, request: RunRequest, rows: Sequence[RunShards]) -> list[RunResult]:
        """Has each worker take a run of steps on its own `rows`."""

    def connect_peers(self) -> None:
        """Lets the workers read each other's shards."""
        raise NotImplementedError

    def copy_out(
        self, by_rank: Sequence[Sequence[Piece]], destination: SnapshotPlace
    ) -> list[Piece]:
        """Has each worker copy its pieces to where they outlive it, and returns the copies."""
        raise NotImplementedError

    def relay(self, piece: Piece, rank: int) -> list[Piece]:
        """Reads a piece in this process, and puts it within a worker's reach."""
        raise NotImplementedError

    @abc.abstractmethod
    def end_hooks(self, call: HookCall) -> None:
        """Ends the hooks after an error, on the workers that still answer. It doesn't wait long."""

    def is_sound(self) -> bool:
        """Returns whether the workers can serve further calls, after an exception."""
        return False

    @abc.abstractmethod
    def close(self) -> None: ...


class LocalGroup(WorkerGroup):
    """Runs one worker in this process, where exceptions and breakpoints work as in any code."""

    def __init__(self) -> None:
        from raydist.engine.compat import tf_compat

        self.workers = (WorkerInfo(0, os.getpid(), socket.gethostname()),)
        self._worker = Worker()
        self._worker.join(None)
        self._settings = tf_compat.IsolatedSettings()

    def call_on(
        self, ranks: Sequence[int], method: Method[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        with self._settings:
            return [method(self._worker, *args, **kwargs) for _ in ranks]

    def run(self, request: RunRequest, rows: Sequence[RunShards]) -> list[RunResult]:
        return self.call(Worker.run, request, rows[0])

    def end_hooks(self, call: HookCall) -> None:
        self.call(Worker.end_hooks, call)

    def close(self) -> None:
        self._worker = Worker()
