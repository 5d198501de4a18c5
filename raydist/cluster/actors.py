"""A group of workers that are Ray actors in a placement group."""

import collections
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray import cloudpickle
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raydist import runtime
from raydist.cluster import placement
from raydist.cluster import request as requests
from raydist.cluster.actor import Host, Sealed, WorkerActor
from raydist.cluster.failure import Failure
from raydist.cluster.group import WorkerInfo
from raydist.cluster.request import Request
from raydist.errors import ConfigError
from raydist.log import Waiting, logger
from raydist.messages import InputFn, Recipe, Seat

# A worker's failure makes its peers fail too. The cause gets this long to be heard after an echo.
ECHO_SECS = 5.0

# The driver's own values of these win.
_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GRPC_VERBOSITY": "ERROR",
    # TensorFlow leaves oneDNN off on some AMD processors, where it is just as much faster.
    "TF_ENABLE_ONEDNN_OPTS": "1",
    # Otherwise glibc hands each step's buffers back to the kernel, and faults them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


class ActorGroup:
    """Making one returns while the workers still import TensorFlow. The first call waits for that."""

    def __init__(self, request: Request) -> None:
        runtime.connect()
        self._actors: list[Any] = []
        self._joining: dict[int, Any] = {}
        self.workers: Sequence[WorkerInfo] = ()
        reserved = placement.place(request)
        job = ray.get_runtime_context().get_job_id(), ray.get_runtime_context().get_node_id()
        self._release = weakref.finalize(self, _release, job, reserved, self._actors)
        try:
            logger.info("starting %d worker%s", request.workers, "s" * (request.workers > 1))
            self._start(request, reserved)
        except BaseException:
            self.close()
            raise

    def _start(self, request: Request, reserved: Any) -> None:
        # An environment of their own also gets the actors new processes. One that had run a task
        # might have started TensorFlow, and could then join no group.
        environment = {name: os.environ.get(name, value) for name, value in _ENVIRONMENT.items()}
        environment["KERAS_BACKEND"] = "tensorflow"
        actor: Any = ray.remote(WorkerActor)
        for rank in range(request.workers):
            options = actor.options(
                num_cpus=0,
                scheduling_strategy=PlacementGroupSchedulingStrategy(reserved, rank),
                runtime_env={"env_vars": environment},
            )
            self._actors.append(options.remote(rank))
        hosts: list[Host] = self._gather(
            "start", {rank: each.describe.remote() for rank, each in enumerate(self._actors)}
        )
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
        shared = tuple(ray.put(_sealed(each)) for each in args)
        return self.call_each(method, dict.fromkeys(range(len(self._actors)), shared))

    def call_each(self, method: str, args: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        pending = {
            rank: self._actors[rank].call.remote(method, *each) for rank, each in args.items()
        }
        joining, self._joining = self._joining, {}
        self._gather("join", joining)
        return self._gather(method, pending)

    def close(self) -> None:
        self._release()

    def _gather(self, method: str, refs: Mapping[int, Any]) -> list[Any]:
        """The results by rank. The first real failure is raised, since its peers may wait forever."""
        pending = {ref: rank for rank, ref in refs.items()}
        results: dict[int, Any] = {}
        waiting = Waiting()
        echo, deadline = None, float("inf")
        while pending and time.monotonic() < deadline:
            ready, _ = ray.wait(list(pending), timeout=1)
            if not ready:
                waiting.tick(lambda: f"workers {sorted(pending.values())} to finish {method!r}")
            for ref in ready:
                rank = pending.pop(ref)
                results[rank] = result = self._result(rank, ref)
                if isinstance(result, Failure) and not result.is_echo:
                    raise result.to_error()
                if isinstance(result, Failure) and echo is None:
                    echo, deadline = result, time.monotonic() + ECHO_SECS
        if echo:
            raise echo.to_error()
        return [results[rank] for rank in refs]

    def _result(self, rank: int, ref: Any) -> Any:
        try:
            return ray.get(ref)
        except ray.exceptions.RayError as error:
            where = "".join(f" (pid {w.pid} on {w.node})" for w in self.workers if w.rank == rank)
            return Failure(
                rank,
                f"worker {rank}{where} died: {error}\n"
                "Training again in the same model_dir goes on from its newest checkpoint.",
            )


def _sealed(value: Any) -> Any:
    if not isinstance(value, Recipe | InputFn):
        return value
    try:
        return Sealed(cloudpickle.dumps(value))
    except Exception as error:
        name = "model_fn" if isinstance(value, Recipe) else "the input_fn"
        raise ConfigError(
            f"{name} or params can't be sent to workers: {error}. Create such objects inside "
            f"{name}, and pass plain data in params."
        ) from error


def _release(job: tuple[str, str], reserved: Any, actors: Sequence[Any]) -> None:
    """Ray does this by itself when the driver dies or disconnects."""
    if not ray.is_initialized():
        return
    context = ray.get_runtime_context()
    if (context.get_job_id(), context.get_node_id()) == job:
        for actor in actors:
            ray.kill(actor)
        remove_placement_group(reserved)
