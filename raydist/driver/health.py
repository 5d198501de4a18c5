"""Judges how a job is doing: where its time goes, which worker is slow, and when to give up."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from raydist.errors import WorkerError, WorkerLostError

# A worker is slow if its own work takes `SLOW_RATIO` times as long as the others' for `SLOW_SECS`.
SLOW_RATIO = 1.5
SLOW_SECS = 10.0


class FailureCounter:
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


class StragglerDetector:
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


KINDS = ("input", "compute", "communication", "hooks", "checkpoints", "evaluation", "start")

_ADVICE = {
    "input": "waiting for input: add CPUs to the cluster, make the transform cheaper, or use Parquet",
    "communication": (
        "summing gradients: use a larger batch_size or fewer workers, or across hosts "
        'Config(gradient_dtype="bfloat16"), or "float16" on GPUs'
    ),
    "hooks": "hooks: call them less often, with every_steps or every_secs",
    "checkpoints": "saving: save less often, or to a faster store",
    "evaluation": "evaluating: do it less often, or on fewer batches with eval_steps",
}
# A shorter job says little about a long one.
_ADVICE_SECS = 30.0


class Times:
    """Counts a job's seconds by kind. A second counts once, for the innermost `spending` block."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._seconds = dict.fromkeys(KINDS, 0.0)
        self._kind = "start"
        self._since = clock()
        self._has_advised = False

    @contextlib.contextmanager
    def spending(self, kind: str) -> Iterator[None]:
        """Counts the block's time as `kind`."""
        outer = self._switch(kind)
        try:
            yield
        finally:
            self._switch(outer)

    def move(self, kind: str, seconds: float) -> None:
        """Moves seconds from the current kind to `kind`, as when workers report a wait."""
        self._switch(self._kind)
        seconds = min(seconds, self._seconds[self._kind])
        self._seconds[self._kind] -= seconds
        self._seconds[kind] += seconds

    def seconds(self) -> dict[str, float]:
        """Returns the seconds so far, by kind."""
        self._switch(self._kind)
        return dict(self._seconds)

    def new_advice(self) -> str | None:
        """Returns the advice on speed the first time that there is any, and otherwise `None`."""
        line = None if self._has_advised else speed_advice(self.seconds())
        self._has_advised |= bool(line)
        return line

    def _switch(self, kind: str) -> str:
        """Starts counting for `kind`, and returns the kind that was counted until now."""
        now = self._clock()
        before = self._kind
        self._seconds[before] += now - self._since
        self._kind = kind
        self._since = now
        return before


def speed_advice(seconds: Mapping[str, float]) -> str | None:
    """Returns a line of advice if something takes longer than computing does, or else `None`."""
    steady = {kind: each for kind, each in seconds.items() if kind != "start"}
    kind = max(steady, key=steady.__getitem__)
    total = sum(steady.values())
    if kind == "compute" or total < _ADVICE_SECS:
        return None
    return f"{steady[kind] / total:.0%} of the time goes into {_ADVICE[kind]}"
