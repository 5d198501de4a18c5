"""Finds a stalled worker. The driver probes the workers of a long call, and each answers."""

import importlib.util
import os
import sys
import sysconfig
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

from raydist.cluster import stalls
from raydist.cluster.stalls import ProbeReply
from raydist.runtime import connection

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


_CONNECT_SECS = 0.5


def answer_probe(phase: str, rank: int, addresses: Sequence[str]) -> ProbeReply:
    """Returns what this worker is doing, from a thread of its own, while a call may be stuck.

    It tries to reach only the chief and its neighbours, so it takes no longer in a large group.
    """
    started = time.monotonic()
    cpu_secs = time.process_time()
    peers = []
    if addresses:
        peers = sorted({each % len(addresses) for each in (0, rank - 1, rank + 1)} - {rank})
    with ThreadPoolExecutor(3) as pool:
        reached = pool.map(lambda peer: connection.reaches(addresses[peer], _CONNECT_SECS), peers)
        time.sleep(0.1)
    busy = (time.process_time() - cpu_secs) / (time.monotonic() - started)
    unreachable = tuple(peer for peer, ok in zip(peers, reached, strict=True) if not ok)
    return ProbeReply(phase, _users_stack(), busy, unreachable)


def _users_stack() -> str:
    """Returns the stack of a thread that runs users' code, from its first such frame, or ""."""
    specs = [
        importlib.util.find_spec(name) for name in ("raydist", "ray", "tensorflow", "keras", "tqdm")
    ]
    known = tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec and spec.origin)

    python = sysconfig.get_path("stdlib")

    def is_users(file: str) -> bool:
        is_python = file.startswith(python) and "-packages" not in file
        return not (is_python or file.startswith((*known, "<frozen", "python/ray")))

    for frame in sys._current_frames().values():
        stack = traceback.extract_stack(frame)
        if own := [at for at, each in enumerate(stack) if is_users(each.filename)]:
            return "".join(traceback.format_list(stack[own[0] :])).rstrip()
    return ""
