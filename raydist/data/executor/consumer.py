"""Runs one plan of Ray Data in the background, and pauses it while no more output is wanted."""

import abc
import atexit
import math
import threading
import time
from collections.abc import Sequence
from typing import Any

from raydist.data.executor.nodes import Nodes
from raydist.data.executor.objects import plain_error
from raydist.errors import RaydistError, WorkerLostError
from raydist.runtime.ray_data_compat import THREAD_NAME, Execution

_CLOSE_SECS = 2.0
_IDLE_SECS = 0.01
# Ray aborts this process if a task is cancelled while its reply is being handled, and an input
# closes right after its last result. So running tasks get this long to end by themselves.
_ENDING_SECS = 0.5


class ExecutionConsumer(abc.ABC):
    """Runs an `Execution` in a thread and takes its blocks. It sleeps while there is no work.

    Attributes:
        changed: Guards the subclass's state, and is notified whenever that changes.
        error: Why the execution has ended, if it ended early.
    """

    def __init__(self, nodes: Nodes, name: str, *, kills: bool) -> None:
        self.changed = threading.Condition()
        self.error: RaydistError | None = None
        self.has_ended = False
        self._nodes = nodes
        self._closed_at = math.inf
        self._thread = threading.Thread(
            target=self._run, name=THREAD_NAME, args=(name, kills), daemon=True
        )
        # Ray's own exit handler is older, so it runs after this one.
        atexit.register(self.close)
        self._thread.start()

    @abc.abstractmethod
    def _plan(self) -> tuple[Any, Sequence[Any]]:
        """Returns the plan's last operator, and its callbacks."""

    @abc.abstractmethod
    def _has_work(self) -> bool:
        """Returns whether the execution should go on just now."""

    @abc.abstractmethod
    def receive(self, ref: Any, metadata: Any) -> None:
        """Takes the next block."""

    def close(self, *, wait: bool = True) -> None:
        """Has the execution end soon. With `wait`, waits up to `_CLOSE_SECS` for that."""
        with self.changed:
            self._closed_at = min(self._closed_at, time.monotonic())
            self.changed.notify_all()
        if wait:
            self._thread.join(_CLOSE_SECS)

    def after_step(self, execution: Execution) -> None:
        """Pauses Ray Data's thread while there is no work, and ends the execution once closed.

        That thread would spin whenever it has no task to wait for.
        """
        with self.changed:
            if self._has_work() and not execution.is_busy:
                self.changed.wait(_IDLE_SECS)
            self.changed.wait_for(lambda: self._closed_at < math.inf or self._has_work())
        if not self._nodes.is_connected():
            raise WorkerLostError("Ray was shut down", of_input=True)
        if self._closed_at < math.inf:
            execution.may_start_tasks = False
            if not execution.is_busy or time.monotonic() > self._closed_at + _ENDING_SECS:
                raise StopIteration

    def _execute(self, name: str, kills: bool) -> None:
        last, callbacks = self._plan()
        Execution(last, name, self._nodes, kills=kills).run_to_end(self, callbacks)
        if self._closed_at < math.inf:
            raise WorkerLostError("the input was closed", of_input=True)

    def _run(self, name: str, kills: bool) -> None:
        try:
            self._execute(name, kills)
        except Exception as error:
            self.error = plain_error(error)
        finally:
            with self.changed:
                self._end()
            atexit.unregister(self.close)

    def _end(self) -> None:
        self.has_ended = True
        self.changed.notify_all()
