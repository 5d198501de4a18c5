"""Turns Ctrl-C and SIGTERM into a request to stop, so that the job can be saved first."""

import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import NoReturn, Self

from raydist.util.log import logger

# `ray job stop` kills 3 s after its SIGTERM. If a run takes longer than this, a snapshot is saved.
_PATIENCE_SECS = 1.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_Handler = Callable[[int, FrameType | None], object] | int | None


class _Interrupt(KeyboardInterrupt, SystemExit):
    """With Ray loaded, a plain KeyboardInterrupt would end the program with the status 1."""

    code = 128 + signal.SIGINT


class Signals:
    """The handler of SIGINT and SIGTERM during training.

    A signal raises at once unless `deferred` is set, and a second one always does.

    Args:
        save_snapshot: Called in another thread, if stopping takes long.
    """

    def __init__(self, save_snapshot: Callable[[], None]) -> None:
        self._timer = threading.Timer(_PATIENCE_SECS, save_snapshot)
        self._timer.daemon = True
        self._before: dict[int, _Handler] = {}
        self.deferred = self.insists = False
        self.pending: int | None = None

    def __enter__(self) -> Self:
        self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        self.settle()
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def listen(self) -> None:
        """Call it again once Ray has started, since that sets a handler of its own."""
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (self._handle, signal.SIG_IGN, None):
                self._before[number] = signal.signal(number, self._handle)

    def settle(self) -> None:
        self._timer.cancel()
        if self._timer.is_alive() and not self.insists:
            self._timer.join()

    def check(self) -> None:
        if self.pending:
            self.leave()

    def leave(self) -> NoReturn:
        """With the status that the signal would have given. A program's own handler is called."""
        assert self.pending
        handler = self._before.get(self.pending)
        is_users = not getattr(handler, "__module__", "ray.").startswith("ray.")
        if callable(handler) and is_users and handler is not signal.default_int_handler:
            handler(self.pending, None)
        if self.pending != signal.SIGINT:
            raise SystemExit(128 + self.pending)
        ipython = sys.modules.get("IPython")
        is_interactive = hasattr(sys, "ps1") or (ipython and ipython.get_ipython())
        raise KeyboardInterrupt if is_interactive else _Interrupt

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self.insists = self.pending is not None
        self.pending = number
        if self.insists or not self.deferred:
            self.leave()
        logger.warning(
            "%s: saving and stopping; a second one stops without saving",
            signal.Signals(number).name,
        )
        self._timer.start()
