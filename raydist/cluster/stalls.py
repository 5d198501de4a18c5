"""Decides when a call has stalled, and which worker is to blame. It has no side effects."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass

from raydist.messages import COLD_SECS

LEAST_SECS = 30.0
# Calls whose length is known or is the user's to bound. Others may build, compile or copy a model.
STEADY = ("run", "pull", "call_hook", "try_all_reduce")
# Calls that only read or write variables, so that a worker has no reason to miss a probe for long.
COPYING = (
    "snapshot",
    "restore",
    "state_dict",
    "load_state_dict",
    "load_weights",
    "checksums",
    "learning_rates",
    "set_attributes",
    "restart_optimizers",
    "warm_start_targets",
    "begin_evaluation",
    "end_evaluation",
    "read_pieces",
    "reset_metrics",
)


@dataclass(frozen=True)
class ProbeReply:
    """Holds a worker's answer to a probe.

    Attributes:
        phase: What it is busy with: "compiling", "input" or "working".
        stack: Where it is in users' code, if it is in any.
        busy: The share of a core that it has used since the last probe.
        unreachable: The ranks, of those it tried, that it can't connect to.
    """

    phase: str
    stack: str = ""
    busy: float = 0.0
    unreachable: tuple[int, ...] = ()


class Timeouts:
    """Decides how long a call to workers may take: as the user said, or ten times a recent run."""

    def __init__(self, stall_secs: float | None) -> None:
        self._fixed = stall_secs
        # The seconds and steps of recent runs, by whether they trained.
        self._runs: dict[bool, collections.deque[tuple[float, int]]] = {
            each: collections.deque(maxlen=20) for each in (True, False)
        }
        self._training = True
        self._steps = 1

    def expect(self, steps: int, *, training: bool) -> None:
        """Notes how many steps the next run takes, and whether it trains."""
        self._training = training
        self._steps = steps

    def observe(self, method: str, seconds: float) -> None:
        """Notes how long a call took. Only runs count."""
        if method == "run":
            self._runs[self._training].append((seconds, self._steps))

    def limit(self, method: str, phases: Mapping[int, str] | None = None) -> float:
        """Returns a call's timeout. `phases` are what the workers were seen to do during it."""
        seen = set((phases or {}).values())
        cold = max(COLD_SECS, self._fixed or 0)
        if method not in STEADY or "compiling" in seen:
            return cold
        if self._fixed:
            return self._fixed
        runs = self._runs[self._training]
        if method != "run" or not runs or "input" in seen:
            return cold
        longest = max(runs)[0]
        seconds, steps = runs[-1]
        return max(LEAST_SECS, 10 * longest, 10 * seconds / steps * self._steps)

    def silence(self, method: str, limit: float) -> float:
        """Returns how long a worker may miss probes. Loading and tracing hold the GIL for long."""
        if self._fixed and method in COPYING:
            return self._fixed
        return min(limit, max(LEAST_SECS, self._fixed or 2 * LEAST_SECS))


def blame(statuses: Mapping[int, ProbeReply | None]) -> tuple[int, str]:
    """Returns the rank of the stuck worker, and a text that says what it is doing.

    `statuses` has the reply of each worker that hasn't finished, or `None` if it gave none.
    """
    answered = {rank: each for rank, each in statuses.items() if each}
    for rank in statuses.keys() - answered.keys():
        return (
            rank,
            "doesn't answer: it is frozen, cut off, or in native code that holds Python's lock",
        )
    missed = collections.Counter(peer for each in answered.values() for peer in each.unreachable)
    for rank, _ in missed.most_common(1):
        others = sorted(other for other, each in answered.items() if rank in each.unreachable)
        return rank, f"can't be reached by workers {others}: the network between them is cut"
    for rank, each in answered.items():
        if each.stack:
            return rank, f"is stuck in this code:\n{each.stack}"
    for rank, each in answered.items():
        if each.phase == "input":
            return rank, "is starved of input"
    rank = max(answered, key=lambda each: answered[each].busy)
    if answered[rank].busy > 0.5:
        return rank, "is still computing, in TensorFlow's own code"
    return min(answered), f"waits inside TensorFlow, as do all of workers {sorted(answered)}"
