"""A group of workers that are Ray actors."""

import collections
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray
from ray import cloudpickle

from raydist.cluster import request as requests
from raydist.cluster import stalls
from raydist.cluster.actor import Host, Sealed
from raydist.cluster.failure import OUT_OF_MEMORY, Failure
from raydist.cluster.request import Request
from raydist.errors import ConfigError, Lost
from raydist.log import Waiting
from raydist.messages import InputFn, Recipe, Sealable, Seat, WorkerInfo

# A worker's failure makes its peers fail too. The cause gets this long to be heard after an echo.
ECHO_SECS = 5.0
_POLL_SECS = 0.2


class ActorGroup:
    """Making one returns while the workers still import TensorFlow. The first call waits for that.

    Args:
        check: Called while a call lasts. It raises if the group has lost a node.
    """

    def __init__(
        self,
        request: Request,
        actors: Sequence[Any],
        hosts: Sequence[Any],
        stall_secs: float | None,
        check: Callable[[], None],
    ) -> None:
        self._actors, self._check = list(actors), check
        self._patience = stalls.Patience(stall_secs)
        self._joining: dict[int, Any] = {}
        self.workers: Sequence[WorkerInfo] = ()
        try:
            self._join(request, self._gather("start", dict(enumerate(hosts))))
        except BaseException:
            self.close()
            raise

    def _join(self, request: Request, hosts: Sequence[Host]) -> None:
        self.workers = tuple(WorkerInfo(rank, host.pid, host.ip) for rank, host in enumerate(hosts))
        addresses = tuple(
            f"[{h.ip}]:{h.port}" if ":" in h.ip else f"{h.ip}:{h.port}" for h in hosts
        )
        neighbours = collections.Counter(host.node_id for host in hosts)
        declared = {node["NodeID"]: node["Resources"].get("CPU", 1) for node in ray.nodes()}
        for rank, host in enumerate(hosts):
            cores = min(host.cores, int(declared[host.node_id]))
            threads = requests.threads(request.cpus, cores, neighbours[host.node_id])
            seat = Seat(rank, addresses, threads, request.devices)
            self._joining[rank] = self._actors[rank].call.remote("join", seat)

    def call(self, method: str, *args: Any) -> list[Any]:
        # Put once, large arguments such as a checkpoint reach each node once.
        shared = tuple(
            each if isinstance(each, str | int | None) else ray.put(sealed(each)) for each in args
        )
        return self.call_each(method, dict.fromkeys(range(len(self._actors)), shared))

    def call_each(self, method: str, args: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        joining, self._joining = self._joining, {}
        self._gather("join", joining)
        return self._gather(
            method,
            {rank: self._actors[rank].call.remote(method, *each) for rank, each in args.items()},
        )

    def try_call(self, method: str, *args: Any) -> None:
        # The probe's thread is free even where the usual one waits in a collective.
        refs = [
            actor.call.options(concurrency_group="probe").remote(method, *args)
            for actor in self._actors
        ]
        ray.wait(refs, num_returns=len(refs), timeout=ECHO_SECS)

    def close(self) -> None:
        while self._actors and ray.is_initialized():
            ray.kill(self._actors.pop())

    def _gather(self, method: str, refs: Mapping[int, Any]) -> list[Any]:
        """The results by rank. The first real failure is raised, since its peers may wait forever."""
        pending = {ref: rank for rank, ref in refs.items()}
        results: dict[int, Any] = {}
        waiting, watch = Waiting(), _Watch(self._actors, self._patience, method)
        echo, deadline = None, float("inf")
        while pending and time.monotonic() < deadline:
            ready, _ = ray.wait(list(pending), timeout=_POLL_SECS)
            if not ready:
                waiting.tick(lambda: f"workers {sorted(pending.values())} to finish {method!r}")
                self._check()
                if stall := watch.stall(list(pending.values())):
                    raise Lost(
                        f"{self._named(stall[0])} {stall[1]}",
                        stall[0],
                        of_input="starved" in stall[1],
                    )
            elif len(pending) > 2:
                ready, _ = ray.wait(list(pending), num_returns=len(pending), timeout=0)
            for ref in ready:
                rank = pending.pop(ref)
                results[rank] = result = self._result(rank, ref)
                if isinstance(result, Failure) and not result.is_echo:
                    raise result.to_error()
                if isinstance(result, Failure) and echo is None:
                    echo, deadline = result, time.monotonic() + ECHO_SECS
        if echo:
            raise echo.to_error()
        watch.done()
        return [results[rank] for rank in refs]

    def _result(self, rank: int, ref: Any) -> Any:
        try:
            return ray.get(ref)
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError):
                raise
            is_memory = isinstance(
                error, ray.exceptions.OutOfMemoryError
            ) or "running low on memory" in str(error)
            cause = OUT_OF_MEMORY if is_memory else f"died: {_cause(error)}"
            return Failure(rank, f"{self._named(rank)} {cause}", is_lost=True)

    def _named(self, rank: int) -> str:
        return f"worker {rank}" + "".join(
            f" (pid {w.pid} on {w.node})" for w in self.workers if w.rank == rank
        )


class _Watch:
    """Probes the workers of a call that takes long. A quick call costs nothing."""

    def __init__(self, actors: Sequence[Any], patience: stalls.Patience, method: str) -> None:
        self._actors, self._patience, self._method = actors, patience, method
        self._started = time.monotonic()
        self._asked: dict[int, tuple[Any, float]] = {}
        self._answers: dict[int, tuple[stalls.Status, float]] = {}
        self._phases: dict[int, str] = {}

    def stall(self, ranks: Sequence[int]) -> tuple[int, str] | None:
        now = time.monotonic()
        if (
            now - self._started < min(2, self._patience.limit(self._method) / 3)
            or self._method == "start"
        ):
            return None
        self._probe(ranks, now)
        limit = self._patience.limit(self._method, self._phases)
        silent = {rank: now - self._asked[rank][1] for rank in ranks if rank in self._asked}
        if now - self._started < limit - 2 * _POLL_SECS and max(
            silent.values(), default=0
        ) < self._patience.silence(limit):
            return None
        is_mute = {
            rank: rank not in self._answers or silent.get(rank, 0) > min(limit / 3, 5)
            for rank in ranks
        }
        rank, doing = stalls.blame(
            {rank: None if is_mute[rank] else self._answers[rank][0] for rank in ranks}
        )
        return rank, f"has held up {self._method!r} for {now - self._started:.0f} s. It {doing}"

    def done(self) -> None:
        if "compiling" not in self._phases.values():
            self._patience.observe(self._method, time.monotonic() - self._started)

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
                2, self._patience.limit(self._method) / 6
            ):
                self._asked[rank] = (
                    self._actors[rank].probe.options(concurrency_group="probe").remote(),
                    now,
                )


def _cause(error: Exception) -> str:
    """Ray's message without the actor's ids, and without its list of guesses."""
    lines = [each for each in str(error).splitlines() if not each.startswith("\t")]
    return (
        (lines[-1] if lines else type(error).__name__)
        .partition(" Some common causes")[0]
        .partition(" There are some potential")[0]
    )


def sealed(value: Any) -> Any:
    if not isinstance(value, Recipe | InputFn | Sealable):
        return value
    try:
        return Sealed(cloudpickle.dumps(value))
    except Exception as error:
        name = {Recipe: "model_fn", InputFn: "the input_fn"}.get(
            type(value), "a transform, a signature"
        )
        raise ConfigError(
            f"{name} or params can't be sent to workers: {error}. Create such objects inside "
            "the function, and pass plain data in params."
        ) from error
