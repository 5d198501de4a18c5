"""Shows one progress bar for a lazy Dataset, which doesn't say when a reading begins or ends."""

import sys
import threading

from tqdm import tqdm

# With no part for so long, the reader is taken to have stopped.
_QUIET_SECS = 2.0
# A log file gets an update only this often.
_LOG_SECS = 10.0


class RowsBar:
    """Counts predicted rows, of which there are `total`, if that is known."""

    def __init__(self, total: int | None, *, is_shown: bool) -> None:
        self._total = total
        self._is_shown = is_shown
        self._rows = 0
        self._bar: tqdm[None] | None = None
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()

    def begin_part(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            if self._is_shown and self._bar is None:
                self._bar = tqdm(
                    desc="predicting",
                    total=self._total,
                    initial=self._rows,
                    unit=" rows",
                    leave=False,
                    mininterval=0.1 if sys.stderr.isatty() else _LOG_SECS,
                )

    def end_part(self, rows: int) -> None:
        """Adds a part's rows. Only a bar that is full stays on the screen."""
        with self._lock:
            if self._bar is None:
                return
            self._rows += rows
            self._bar.update(rows)
            if self._total and self._rows >= self._total:
                self._bar.leave = True
                self._rows = 0
                self._close()
            else:
                self._timer = threading.Timer(_QUIET_SECS, self._close)
                self._timer.daemon = True
                self._timer.start()

    def _close(self) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.close()
            self._bar = None
