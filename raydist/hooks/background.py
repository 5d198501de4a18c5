"""Writes logs in a background thread, so that a slow or failing destination can't stop training."""

import collections
import threading
import time
from collections.abc import Callable

from raydist.util.log import logger

# How long one call may take before the logger counts as failing.
PATIENCE_SECS = 10.0
_MAX_QUEUED = 10_000
FAILING = "%s is failing, and may miss figures; the job goes on: %s"


class BackgroundWriter:
    """Runs calls in order on its own thread.

    Nothing waits long for a call that hangs, and all failures together cost one warning.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: collections.deque[Callable[[], object]] = collections.deque()
        self._changed = threading.Condition()
        self._call_began = 0.0
        self._has_warned = False
        self._is_closed = False
        threading.Thread(target=self._work, name="raydist-outbox", daemon=True).start()

    @property
    def is_idle(self) -> bool:
        return not self._calls

    def send(self, call: Callable[[], object]) -> None:
        """Queues a call, or drops it with a warning if the queue is full."""
        with self._changed:
            self._check_stuck()
            if not self._calls:
                self._call_began = time.monotonic()
            if len(self._calls) < _MAX_QUEUED:
                self._calls.append(call)
            else:
                self._warn("it can't keep up")
            self._changed.notify_all()

    def wait(self) -> None:
        """Waits until the queue is empty.

        It gives up if a call hangs. Once anything has failed, it waits for `PATIENCE_SECS` at most.
        """
        deadline = time.monotonic() + PATIENCE_SECS
        with self._changed:
            while self._calls and not self._check_stuck():
                if self._has_warned and time.monotonic() > deadline:
                    return
                self._changed.wait(0.1)

    def close(self) -> None:
        """Waits as `wait` does, drops the calls that are left, and ends the thread."""
        self.wait()
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._calls or self._is_closed)
                if self._is_closed:
                    return
            try:
                self._calls[0]()
            except Exception as error:
                self._warn(f"{type(error).__name__}: {error}")
            with self._changed:
                self._calls.popleft()
                self._call_began = time.monotonic()
                self._changed.notify_all()

    def _check_stuck(self) -> bool:
        """Returns whether the current call has taken too long, and warns if so."""
        is_stuck = bool(self._calls) and time.monotonic() - self._call_began > PATIENCE_SECS
        if is_stuck:
            self._warn(f"no answer came for {PATIENCE_SECS:g} s")
        return is_stuck

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(FAILING, self._name, cause)
