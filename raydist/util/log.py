"""Sets up raydist's logger, reports long waits, and keeps libraries from cluttering the output."""

import contextlib
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

from raydist.util.redact import redacted


class _LastResortHandler(logging.Handler):
    """Prints other libraries' warnings as Python does when no handler is set."""

    def emit(self, record: logging.LogRecord) -> None:
        is_shown = record.levelno >= logging.WARNING and record.name != logger.name
        if is_shown and logging.lastResort and not _is_set_up():
            logging.lastResort.handle(record)


def _is_set_up() -> bool:
    """Returns whether the program has given the root logger a handler."""
    return any(not isinstance(each, _LastResortHandler) for each in logging.getLogger().handlers)


class _FallbackHandler(logging.Handler):
    """Prints above any progress bar, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if _is_set_up() or len(logger.handlers) > 1:
            return
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        # A log on a full disk must not end the job.
        with contextlib.suppress(OSError):
            tqdm.write(f"raydist: {level}{record.getMessage()}", file=sys.stderr)


def _redact(record: logging.LogRecord) -> bool:
    if "://" in (text := record.getMessage()):
        record.msg = redacted(text)
        record.args = None
    return True


logger = logging.getLogger("raydist")
logger.addHandler(_FallbackHandler())
logger.addFilter(_redact)
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


class Waiting:
    """Logs a long wait, after `first_secs` and then each minute. Call `tick` while it lasts."""

    def __init__(self, first_secs: float = 30, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._start = clock()
        self._due = first_secs

    def tick(self, what: Callable[[], str]) -> None:
        """Logs what is being waited for, if a message is due. `what` is called only then."""
        waited = self._clock() - self._start
        if waited >= self._due:
            logger.info("waiting for %s (%.0f s so far)", what(), waited)
            self._due = waited + 60


@contextlib.contextmanager
def quiet_start() -> Iterator[None]:
    """Captures what native code prints while a library starts, and shows it only on failure."""
    with tempfile.TemporaryFile() as captured:
        saved = {fd: os.dup(fd) for fd in (1, 2)}
        failed = True
        try:
            _redirect(dict.fromkeys(saved, captured.fileno()))
            yield
            failed = False
        finally:
            _redirect(saved)
            for copy in saved.values():
                os.close(copy)
            if failed:
                captured.seek(0)
                sys.stderr.write(captured.read().decode(errors="replace"))


def _redirect(targets: dict[int, int]) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    for fd, target in targets.items():
        os.dup2(target, fd)


@contextlib.contextmanager
def preserve_root_logger() -> Iterator[None]:
    """Keeps absl, which TensorFlow logs through, from setting up the root logger.

    It does so whenever that logger has no handler, so a placeholder is added meanwhile.
    """
    root = logging.getLogger()
    placeholder = _LastResortHandler()
    root.addHandler(placeholder)
    try:
        yield
    finally:
        root.removeHandler(placeholder)
