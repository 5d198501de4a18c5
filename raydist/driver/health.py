"""Judges failures and the workers' pace. It has no side effects."""

import statistics
from collections.abc import Sequence

from raydist.errors import WorkerError, WorkerLostError

# A worker is slow if its own work takes this many times as long as the others' for this long.
SLOW_RATIO = 1.5
SLOW_SECS = 10.0


class Failures:
    """The failures since the job last got further than it had ever been.

    A want of memory is not forgotten with progress: the same job would meet it again and again.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._furthest = -1
        self.recent: list[str] = []
        self._out_of_memory = 0

    def add(self, error: WorkerLostError, safe_step: int) -> None:
        """`safe_step` is where the job can go on from. Raises if that was one failure too many."""
        if safe_step > self._furthest:
            self._furthest = safe_step
            self.recent = []
        self.recent.append(str(error))
        self._out_of_memory += error.is_out_of_memory
        if self._out_of_memory > self._most:
            fatal = WorkerError(
                f"Workers ran out of memory more often than max_failures={self._most} allows. The "
                f"last time: {error}"
            )
            fatal.rank = error.rank
            raise fatal from None
        if len(self.recent) > self._most:
            fatal = WorkerError(
                f"The job failed {len(self.recent)} time{'s' * (len(self.recent) > 1)} "
                f"with no progress past step {safe_step}, and max_failures is {self._most}:\n"
                + "\n".join(f"{number}. {text}" for number, text in enumerate(self.recent, 1))
                + "\nTraining again in the same model_dir goes on from its newest checkpoint."
            )
            fatal.rank = error.rank
            raise fatal from None


class Stragglers:
    """Finds a steadily slow worker: all end a run together, so it is the one that waits least."""

    def __init__(self) -> None:
        self._suspect = -1
        self._seconds = 0.0
        self._runs = 0
        self._named: set[int] = set()

    def observe(self, times: Sequence[tuple[float, float]]) -> tuple[int, float] | None:
        """From each worker's seconds in a run and in reducing: once, a slow rank and its ratio."""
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
        self._seconds = self._seconds + times[rank][0]
        self._runs = self._runs + 1
        if self._seconds < SLOW_SECS or self._runs < 5 or rank in self._named:
            return None
        self._named.add(rank)
        return rank, own[rank] / usual
