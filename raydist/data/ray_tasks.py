"""Runs reading and dealing as stateless Ray tasks."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray

from raydist.data.tasks import Compute, Handle
from raydist.errors import InputError, RaydistError


@dataclass(frozen=True)
class Stored:
    """An object in Ray's store. `token` is a tiny sibling that tells how its task ended."""

    ref: Any
    token: Any = None

    def get(self) -> Any:
        return ray.get(self.ref)

    def wait(self, seconds: float) -> bool:
        try:
            if self.token is not None:
                ray.get(self.token, timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            return False
        except ray.exceptions.RayError as error:
            raise unwrapped(error) from None
        return True


def unwrapped(error: BaseException) -> BaseException:
    """raydist's own error from inside Ray's wrappers, or else an `InputError` that quotes Ray's."""
    cause = error
    while isinstance(cause, ray.exceptions.RayTaskError):
        cause = cause.cause
    return (
        cause
        if isinstance(cause, RaydistError)
        else InputError(f"Reading the input failed: {error}")
    )


def _run(fn: Compute, _after: None, *inputs: Any) -> tuple[Any, ...]:
    return (None, *fn(*inputs))


class RayTasks:
    """Tasks ask for no CPU and stay out of placement groups, so workers can never starve them.

    Ray starts any number of such tasks at once. Queued ones are therefore chained into lanes.
    """

    def __init__(self) -> None:
        self._remote = ray.remote(_run)
        lanes = min(max(int(ray.cluster_resources().get("CPU", 0)) // 4, 1), 32)
        self._lanes: collections.deque[Any] = collections.deque([None] * lanes)

    def put(self, value: Any) -> Handle:
        return Stored(ray.put(value))

    def submit(
        self, fn: Compute, inputs: Sequence[Any], *, returns: int, queued: bool = False
    ) -> list[Handle]:
        task = self._remote.options(
            num_cpus=0, num_returns=1 + returns, scheduling_strategy="DEFAULT"
        )
        after = self._lanes.popleft() if queued else None
        token, *refs = task.remote(fn, after, *(each.ref for each in inputs))
        if queued:
            self._lanes.append(token)
        return [Stored(ref, token) for ref in refs]
