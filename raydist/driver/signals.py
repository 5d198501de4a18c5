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
    """Exits with Ctrl-C's status. With Ray loaded, a plain `KeyboardInterrupt` would give 1."""

    code = 128 + signal.SIGINT


class Signals:
    """Handles SIGINT and SIGTERM during training.

    While `is_deferred` is set, the first signal is only noted, and the loop stops after its run.
    Any other signal raises at once.

    Args:
        save_snapshot: Called in another thread, if stopping takes long.

    Attributes:
        pending: The number of the signal that has come, if one has.
        is_repeated: Whether a second signal has come, which means to stop without saving.
    """

    def __init__(self, save_snapshot: Callable[[], None]) -> None:
        self._timer = threading.Timer(_PATIENCE_SECS, save_snapshot)
        self._timer.daemon = True
        self._previous_handlers: dict[int, _Handler] = {}
        self.is_deferred = False
        self.is_repeated = False
        self.pending: int | None = None

    def __enter__(self) -> Self:
        self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_timer()
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def listen(self) -> None:
        """Installs the handlers. Call it again once Ray has started, since that sets its own."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in _SIGNALS:
            if signal.getsignal(number) not in (self._handle, signal.SIG_IGN, None):
                self._previous_handlers[number] = signal.signal(number, self._handle)

    def stop_timer(self) -> None:
        """Cancels the save in the other thread, or waits for it unless the signal was repeated."""
        self._timer.cancel()
        if self._timer.is_alive() and not self.is_repeated:
            self._timer.join()

    def check(self) -> None:
        """Raises if a signal has come."""
        if self.pending:
            self._exit()

    def _exit(self) -> NoReturn:
        """Calls the program's own handler, if any, and raises to exit with the signal's status."""
        assert self.pending
        handler = self._previous_handlers.get(self.pending)
        is_from_user = not getattr(handler, "__module__", "ray.").startswith("ray.")
        if callable(handler) and is_from_user and handler is not signal.default_int_handler:
            handler(self.pending, None)
        if self.pending != signal.SIGINT:
            raise SystemExit(128 + self.pending)
        ipython = sys.modules.get("IPython")
        is_interactive = hasattr(sys, "ps1") or (ipython and ipython.get_ipython())
        raise KeyboardInterrupt if is_interactive else _Interrupt

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self.is_repeated = self.pending is not None
        self.pending = number
        if self.is_repeated or not self.is_deferred:
            self._exit()
        logger.warning(
            "%s: saving and stopping; a second one stops without saving",
            signal.Signals(number).name,
        )
        self._timer.start()
