"""The workers of the last call of `fit`, which wait a while for the next."""

import dataclasses
import threading
from typing import TYPE_CHECKING

from raydist import serialization
from raydist.cluster.group import WorkerGroup

if TYPE_CHECKING:
    from raydist.cluster.pool import ActorPool

# They hold their CPUs and GPUs, which others may be waiting for.
IDLE_SECS = 300.0


@dataclasses.dataclass(frozen=True)
class _Idle:
    kind: object
    pool: "ActorPool"
    group: WorkerGroup
    ray_job: object
    modules: dict[str, float]
    timer: threading.Timer


_idle: list[_Idle] = []
_lock = threading.RLock()


def keep(kind: object, pool: "ActorPool", group: WorkerGroup) -> None:
    timer = threading.Timer(IDLE_SECS, close)
    timer.daemon = True
    with _lock:
        close()
        _idle.append(_Idle(kind, pool, group, _ray_job(), serialization.module_times(), timer))
    timer.start()


def take(kind: object) -> "tuple[ActorPool, WorkerGroup] | None":
    """Not if a module that they may have imported has been edited since."""
    with _lock:
        if _idle and (_idle[0].kind, _idle[0].ray_job) == (kind, _ray_job()):
            now = serialization.module_times()
            if all(now.get(name, time) == time for name, time in _idle[0].modules.items()):
                found = _idle.pop()
                found.timer.cancel()
                return found.pool, found.group
    return None


def close() -> None:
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
