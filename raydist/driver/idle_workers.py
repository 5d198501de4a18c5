"""Keeps the workers of the last call of `fit` for a while, so that the next call can reuse them."""

import dataclasses
import threading
from typing import TYPE_CHECKING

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


_idle: list[_IdleWorkers] = []
_lock = threading.RLock()


def keep(key: object, pool: "ActorPool", group: WorkerGroup) -> None:
    """Keeps the workers for `IDLE_SECS` under `key`, and ends any that were kept before."""
    timer = threading.Timer(IDLE_SECS, close)
    timer.daemon = True
    with _lock:
        close()
        _idle.append(
            _IdleWorkers(key, pool, group, _ray_job(), serialization.module_times(), timer)
        )
    timer.start()


def take(key: object) -> "tuple[ActorPool, WorkerGroup] | None":
    """Hands over the idle workers, if they were kept under `key` in this Ray job.

    It returns `None` if a module that they may have imported has been edited since.
    """
    with _lock:
        if _idle and (_idle[0].key, _idle[0].ray_job) == (key, _ray_job()):
            now = serialization.module_times()
            if all(now.get(name, time) == time for name, time in _idle[0].modules.items()):
                found = _idle.pop()
                found.timer.cancel()
                return found.pool, found.group
    return None


def close() -> None:
    """Ends the idle workers, if there are any."""
    with _lock:
        while _idle:
            found = _idle.pop()
            found.timer.cancel()
            if found.ray_job == _ray_job():
                found.group.close()
            found.pool.close()


def _ray_job() -> object:
    from raydist.runtime import connection

    return connection.current_job()
