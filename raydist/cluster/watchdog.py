"""Probes the workers of a call that takes long."""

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
        self._asked: dict[int, tuple[Any, float]] = {}
        self._answers: dict[int, tuple[stalls.ProbeReply, float]] = {}
        self._phases: dict[int, str] = {}

    def stall(self, ranks: Sequence[int]) -> tuple[int, str] | None:
        now = time.monotonic()
        if (
            now - self._started < min(2, self._timeouts.limit(self._method) / 3)
            or self._method == "start"
        ):
            return None
        self._probe(ranks, now)
        limit = self._timeouts.limit(self._method, self._phases)
        silent = {rank: now - self._asked[rank][1] for rank in ranks if rank in self._asked}
        unheard = [now - self._answers.get(rank, (None, self._started))[1] for rank in silent]
        is_late = now - self._started >= limit - 2 * POLL_SECS
        is_gone = (
            max(unheard, default=0) >= self._timeouts.silence(self._method, limit) - 2 * POLL_SECS
        )
        if not (is_late or (is_gone and max(silent.values()) > 1)):
            return None
        is_mute = {
            rank: rank not in self._answers
            or silent.get(rank, 0) > (min(limit / 3, 5) if is_late else 1)
            for rank in ranks
        }
        rank, doing = stalls.blame(
            {rank: None if is_mute[rank] else self._answers[rank][0] for rank in ranks}
        )
        return rank, f"has held up {self._method!r} for {now - self._started:.0f} s. It {doing}"

    def done(self) -> None:
        if "compiling" not in self._phases.values():
            self._timeouts.observe(self._method, time.monotonic() - self._started)

    def _probe(self, ranks: Sequence[int], now: float) -> None:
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
            if rank not in self._asked and now - self._answers.get(rank, (None, 0))[1] > min(
                2, self._timeouts.limit(self._method) / 6
            ):
                self._asked[rank] = (
                    self._actors[rank].probe.options(concurrency_group="probe").remote(),
                    now,
                )
