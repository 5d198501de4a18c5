"""Finds a stalled worker. The driver probes the workers of a long call, and each answers."""

import time
from collections.abc import Sequence
from typing import Any

import ray

from raydist.cluster import stalls

POLL_SECS = 0.2


class Watchdog:
    """Watches one call for a stalled worker. It sends no probe during a quick call."""

    def __init__(self, actors: Sequence[Any], timeouts: stalls.Timeouts, method: str) -> None:
        self._actors = actors
        self._timeouts = timeouts
        self._method = method
        self._started = time.monotonic()
        # By rank: the open probe and the last answer, each with its time.
        self._asked: dict[int, tuple[Any, float]] = {}
        self._answers: dict[int, tuple[stalls.ProbeReply, float]] = {}
        self._phases: dict[int, str] = {}

    def stall(self, ranks: Sequence[int]) -> tuple[int, str] | None:
        """Returns the stalled worker among these unfinished ranks and what it does, or `None`."""
        now = time.monotonic()
        elapsed = now - self._started
        if elapsed < min(2, self._timeouts.limit(self._method) / 3) or self._method == "start":
            return None
        self._probe(ranks, now)
        limit = self._timeouts.limit(self._method, self._phases)
        # For each worker with an open probe: the seconds since that, and since its last answer.
        pending = {rank: now - self._asked[rank][1] for rank in ranks if rank in self._asked}
        unheard = [now - self._answers.get(rank, (None, self._started))[1] for rank in pending]
        is_late = elapsed >= limit - 2 * POLL_SECS
        silence_limit = self._timeouts.silence(self._method, limit)
        is_silent = max(unheard, default=0) >= silence_limit - 2 * POLL_SECS
        if not (is_late or (is_silent and max(pending.values()) > 1)):
            return None
        patience = min(limit / 3, 5) if is_late else 1
        replies: dict[int, stalls.ProbeReply | None] = {}
        for rank in ranks:
            is_mute = rank not in self._answers or pending.get(rank, 0) > patience
            replies[rank] = None if is_mute else self._answers[rank][0]
        rank, doing = stalls.blame(replies)
        return rank, f"has held up {self._method!r} for {elapsed:.0f} s. It {doing}"

    def done(self) -> None:
        """Records how long the call took, for later timeouts, unless a worker was compiling."""
        if "compiling" not in self._phases.values():
            self._timeouts.observe(self._method, time.monotonic() - self._started)

    def _probe(self, ranks: Sequence[int], now: float) -> None:
        """Collects the answers that have come, and sends new probes where they are due."""
        interval = min(2, self._timeouts.limit(self._method) / 6)
        for rank in ranks:
            if rank in self._asked and ray.wait([self._asked[rank][0]], timeout=0)[0]:
                try:
                    status = ray.get(self._asked[rank][0])
                except ray.exceptions.RayError:
                    continue
                del self._asked[rank]
                self._answers[rank] = status, now
                if self._phases.get(rank) != "compiling":
                    self._phases[rank] = status.phase
            _, answered = self._answers.get(rank, (None, 0))
            if rank not in self._asked and now - answered > interval:
                asked = self._actors[rank].probe.options(concurrency_group="probe").remote()
                self._asked[rank] = asked, now
