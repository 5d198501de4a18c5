"""Keeps the workers of the last call for a while, so that the next call can reuse them.

Between its calls, a `Holder` keeps the workers with its model still on them. It has to give them
back as soon as anything else in this process wants workers.
"""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

from raydist import serialization
from raydist.cluster.group import WorkerGroup

if TYPE_CHECKING:
    from raydist.cluster.pool import ActorPool

# The wait is limited, since idle workers hold CPUs and GPUs that others may be waiting for.
IDLE_SECS = 300.0


@dataclasses.dataclass(frozen=True)
class _IdleWorkers:
    """Holds a waiting group, and what must be unchanged for a call to take it over."""

    key: object
    pool: "ActorPool"
    group: WorkerGroup
    ray_job: object
    modules: dict[str, float]
    timer: threading.Timer


class Holder(Protocol):
    """Keeps workers between its calls. It uses them only while it has `lock`."""

    def give_back(self) -> None:
        """Fetches what it needs from the workers, and leaves them idle."""


@dataclasses.dataclass
class _Holding:
    """Records who holds the workers, and when it last used them."""

    holder: Holder
    used_at: float
    timer: threading.Timer


_idle: list[_IdleWorkers] = []
_held: list[_Holding] = []
lock = threading.RLock()


def hold(holder: Holder) -> None:
    """Notes that `holder` has just used the workers, and keeps them for up to `IDLE_SECS` more."""
    with lock:
        if _held and _held[0].holder is holder:
            _held[0].used_at = time.monotonic()
            return
        reclaim()
        timer = _start_timer(IDLE_SECS, _close_if_unused)
        _held.append(_Holding(holder, time.monotonic(), timer))


def holder() -> Holder | None:
    return _held[0].holder if _held else None


def forget_holder() -> None:
    """Lets the holder keep its workers for a call of any length, until it calls `hold` again."""
    with lock:
        if _held:
            _held.pop().timer.cancel()


@contextlib.contextmanager
def not_reclaiming() -> Iterator[None]:
    """Lets the holder itself take or start workers in the block."""
    with lock:
        held = list(_held)
        _held.clear()
        try:
            yield
        finally:
            _held.extend(held)


def reclaim() -> None:
    """Has the holder, if there is one, give the workers back."""
    with lock:
        if found := holder():
            forget_holder()
            found.give_back()


def _close_if_unused() -> None:
    with lock:
        if not _held or _held[0].timer is not threading.current_thread():
            return
        left = _held[0].used_at + IDLE_SECS - time.monotonic()
        if left > 0:
            _held[0].timer = _start_timer(left, _close_if_unused)
        else:
            close()


def _start_timer(seconds: float, fn: Callable[[], None]) -> threading.Timer:
    timer = threading.Timer(seconds, fn)
    timer.daemon = True
    timer.start()
    return timer


def keep(key: object, pool: "ActorPool", group: WorkerGroup) -> None:
    """Keeps the workers for `IDLE_SECS` under `key`, and ends any that were kept before."""
    with lock:
        _close_idle()
        timer = _start_timer(IDLE_SECS, _close_idle)
        _idle.append(_IdleWorkers(key, pool, group, ray_job(), serialization.module_times(), timer))


def take(key: object) -> "tuple[ActorPool, WorkerGroup] | None":
    """Hands over the idle workers, if they were kept under `key` in this Ray job.

    It returns `None` if a module that they may have imported has been edited since.
    """
    with lock:
        reclaim()
        if _idle and (_idle[0].key, _idle[0].ray_job) == (key, ray_job()):
            now = serialization.module_times()
            if all(now.get(name, then) == then for name, then in _idle[0].modules.items()):
                found = _idle.pop()
                found.timer.cancel()
                return found.pool, found.group
    return None


def close() -> None:
    """Ends the idle workers, or those of a holder, if there are any."""
    with lock:
        reclaim()
        _close_idle()


def _close_idle() -> None:
    with lock:
        while _idle:
            found = _idle.pop()
            found.timer.cancel()
            if found.ray_job == ray_job():
                found.group.close()
            found.pool.close()


def ray_job() -> object:
    from raydist.runtime import connection

    return connection.current_job()
