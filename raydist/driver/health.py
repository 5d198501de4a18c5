"""Judges how a job is doing: where its time goes, which worker is slow, and when to give up."""

import statistics
from collections.abc import Sequence

from raydist.errors import WorkerError, WorkerLostError

# A worker is slow if its own work takes `SLOW_RATIO` times as long as the others' for `SLOW_SECS`.
SLOW_RATIO = 1.5
SLOW_SECS = 10.0


class Failures:
    """Counts failures, and gives up after more than `most` with no progress in between.

    Progress doesn't reset the count of out-of-memory failures, since the same job would meet them
    again and again.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._furthest = -1
        self.recent: list[str] = []
        self._out_of_memory = 0

    def add(self, error: WorkerLostError, safe_step: int) -> None:
        """Counts a failure, and raises if it is one too many. The job goes on from `safe_step`."""
        if safe_step > self._furthest:
            self._furthest = safe_step
            self.recent = []
        self.recent.append(str(error))
        self._out_of_memory += error.is_out_of_memory
        count = len(self.recent)
        if self._out_of_memory > self._most:
            fatal = WorkerError(
                f"Workers ran out of memory more often than max_failures={self._most} allows. The "
                f"last time: {error}"
            )
        elif count > self._most:
            fatal = WorkerError(
                f"The job failed {count} time{'s' if count > 1 else ''} "
                f"with no progress past step {safe_step}, and max_failures is {self._most}:\n"
                + "\n".join(f"{number}. {text}" for number, text in enumerate(self.recent, 1))
                + "\nTraining again in the same model_dir goes on from its newest checkpoint."
            )
        else:
            return
        fatal.rank = error.rank
        raise fatal from None


class Stragglers:
    """Finds a steadily slow worker. All end a run together, so it is the one that waits least."""

    def __init__(self) -> None:
        self._suspect = -1
        self._seconds = 0.0
        self._runs = 0
        self._reported: set[int] = set()

    def observe(self, times: Sequence[tuple[float, float]]) -> tuple[int, float] | None:
        """Returns a slow worker's rank and how many times as long it takes, once for each worker.

        `times` has, by rank, the seconds of one run and the seconds of it that went into reducing.
        """
        if len(times) < 2:
            return None
        own = [max(seconds - reducing, 1e-9) for seconds, reducing in times]
        rank = own.index(max(own))
        usual = statistics.median(own[:rank] + own[rank + 1 :])
        is_slow = own[rank] > SLOW_RATIO * usual and own[rank] - usual > times[rank][0] / 4
        if not is_slow or rank != self._suspect:
            self._suspect = rank if is_slow else -1
            self._seconds = 0.0
            self._runs = 0
            return None
        self._seconds += times[rank][0]
        self._runs += 1
        if self._seconds < SLOW_SECS or self._runs < 5 or rank in self._reported:
            return None
        self._reported.add(rank)
        return rank, own[rank] / usual
