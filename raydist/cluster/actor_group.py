"""Runs a group of workers as Ray actors."""

import collections
import dataclasses
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray

from raydist import serialization
from raydist.checkpoint.arrays import InMemory, Location, Piece
from raydist.cluster import object_store, stalls, versions
from raydist.cluster import request as requests
from raydist.cluster.actor import Host
from raydist.cluster.failure import CallerError, Failure
from raydist.cluster.group import Method, P, SnapshotPlace, T, WorkerGroup
from raydist.cluster.request import ResourceRequest
from raydist.cluster.watchdog import POLL_SECS, Watchdog
from raydist.data.replay import RunShards
from raydist.errors import WorkerLostError
from raydist.messages import (
    HookCall,
    InputFn,
    ModelFactory,
    NotTracedError,
    RunRequest,
    RunResult,
    TraceWanted,
    UserCode,
    WorkerConfig,
    WorkerInfo,
)
from raydist.runtime import connection
from raydist.util.log import Waiting, logger
from raydist.worker.worker import Worker

# A worker's failure makes its peers fail too. After such a secondary failure, the driver waits this
# long for the first cause.
ECHO_SECS = 5.0
# Workers that take longer than this for a tiny all-reduce are stuck in an earlier collective.
TRIAL_SECS = 3.0


class ActorGroup(WorkerGroup):
    """Implements `WorkerGroup` with Ray actors.

    The constructor returns while the workers still import TensorFlow. The first call waits for
    that.

    Args:
        hosts: For each actor, the future of its `describe`.
        gpus: For each actor, the future of its GPUs' ids, if workers have GPUs.
        check: Called while a call lasts. It raises if the group has lost a node.
    """

    def __init__(
        self,
        request: ResourceRequest,
        actors: Sequence[Any],
        hosts: Sequence[Any],
        gpus: Sequence[Any],
        stall_secs: float | None,
        check: Callable[[], None],
    ) -> None:
        self._actors = list(actors)
        self._check = check
        self._timeouts = stalls.Timeouts(stall_secs)
        self._joining: dict[int, Any] = {}
        self._has_failed_call = False
        try:
            described = self._gather("start", dict(enumerate(hosts)))
            gpu_ids = self._gather("start", dict(enumerate(gpus)))
            self._join(request, described, gpu_ids)
        except BaseException:
            self.close()
            raise

    def _join(self, request: ResourceRequest, hosts: Sequence[Host], gpus: Sequence[Any]) -> None:
        """Sends each worker its `WorkerConfig`, without waiting for it to join."""
        for note in versions.compare(versions.installed(), [(h.ip, h.versions) for h in hosts]):
            logger.warning("%s", note)
        self.workers = tuple(WorkerInfo(rank, host.pid, host.ip) for rank, host in enumerate(hosts))
        self._nodes = [host.node_id for host in hosts]
        ips = [host.ip for host in hosts]
        if len(set(ips)) == 1:
            ips = [connection.LOOPBACK] * len(hosts)
        addresses = tuple(map(connection.join_address, ips, (host.port for host in hosts)))
        neighbours = collections.Counter(host.node_id for host in hosts)
        declared = {node["NodeID"]: node["Resources"].get("CPU", 1) for node in ray.nodes()}
        has_ring = request.accelerator == "CPU" and request.devices == 1 and len(hosts) > 1
        ring = tuple(zip(ips, (host.ring_port for host in hosts), strict=True)) if has_ring else ()
        secret = secrets.token_bytes(16)
        nodes = tuple(map(self._nodes.index, self._nodes))
        for rank, host in enumerate(hosts):
            # A node's workers must agree, since the order of the ring's calls depends on threads.
            cores = min(hosts[nodes[rank]].cores, int(declared[host.node_id]))
            threads = requests.threads(request.cpus, cores, neighbours[host.node_id])
            config = WorkerConfig(
                rank,
                addresses,
                threads,
                request.devices,
                request.accelerator,
                tuple(gpus[rank]) if gpus else (),
                ring,
                secret,
                nodes,
            )
            self._joining[rank] = self._actors[rank].call.remote("join", config)

    def call_on(
        self, ranks: Sequence[int], method: Method[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[T]:
        shared = [_put_once(each) for each in args]
        named = {name: _put_once(each) for name, each in kwargs.items()}
        self._await_join()
        name = method.__name__
        return self._gather(
            name, {rank: self._actors[rank].call.remote(name, *shared, **named) for rank in ranks}
        )

    def run(self, request: RunRequest, rows: Sequence[RunShards]) -> list[RunResult]:
        self._await_join()
        self.has_run = True
        self._timeouts.expect(request.steps, training=request.training)
        calls = zip(self._actors, rows, strict=True)
        refs = [actor.call.remote("run", request, own) for actor, own in calls]
        return self._gather("run", dict(enumerate(refs)))

    def connect_peers(self) -> None:
        self.call(Worker.connect_to_peers, object_store.ShardFetcher(self._actors))

    def copy_out(
        self, by_rank: Sequence[Sequence[Piece]], destination: SnapshotPlace
    ) -> list[Piece]:
        batches = {rank: object_store.batches(own) for rank, own in enumerate(by_rank) if own}
        checksums: dict[int, list[Any]] = {}
        objects: dict[int, list[Any]] = {}
        for rank, own in batches.items():
            method = self._actors[rank].copy_out.options(num_returns=2)
            refs = [method.remote(batch) for batch in own]
            checksums[rank] = [first for first, _ in refs]
            objects[rank] = [second for _, second in refs]
        self._gather("read_pieces", {rank: own[-1] for rank, own in checksums.items()})
        copies = self._copy_to_second_nodes(objects, destination)
        copied = []
        for rank, own in batches.items():
            source = object_store.NodeTasks(rank, self._nodes[rank])
            for at, batch in enumerate(own):
                locations: list[Location]
                sums = self._value(rank, checksums[rank][at])
                if destination == "driver's memory":
                    locations = list(map(InMemory, self._value(rank, objects[rank][at])))
                else:
                    where = tuple(copies[rank][at])
                    locations = [
                        object_store.InObjectStore(where, index, source)
                        for index in range(len(batch))
                    ]
                copied += [
                    dataclasses.replace(piece, location=location, checksum=checksum)
                    for piece, location, checksum in zip(batch, locations, sums, strict=True)
                ]
        return copied

    def _copy_to_second_nodes(
        self, objects: Mapping[int, list[Any]], destination: SnapshotPlace
    ) -> dict[int, list[list[tuple[str, Any]]]]:
        """Makes second copies, and returns each copy's node and reference, by rank and object."""
        copies = {
            rank: [[(self._nodes[rank], ref)] for ref in refs] for rank, refs in objects.items()
        }
        if destination in ("driver's memory", "own node"):
            return copies
        copying = {}
        for rank, other in enumerate(object_store.second_nodes(self._nodes)):
            if other and rank in objects:
                node = other if destination == "second node" else object_store.here()
                copying[rank], refs = object_store.copy(node, objects[rank])
                for each, ref in zip(copies[rank], refs, strict=True):
                    each.append((node, ref))
        self._await_copies(copying)
        return copies

    def relay(self, piece: Piece, rank: int) -> list[Piece]:
        def wait(done: Any) -> None:
            self._await_copies({rank: done})

        return list(object_store.relay(piece, self._nodes[rank], wait))

    def _await_copies(self, done: Mapping[int, Any]) -> None:
        try:
            self._gather("copy", done)
        except ray.exceptions.RayTaskError as error:
            raise WorkerLostError(f"a shard could not be copied: {_cause(error)}") from None

    def end_hooks(self, call: HookCall) -> None:
        # The probe's thread is free even where the usual one waits in a collective.
        refs = [
            actor.call.options(concurrency_group="probe").remote(Worker.end_hooks.__name__, call)
            for actor in self._actors
        ]
        ray.wait(refs, num_returns=len(refs), timeout=ECHO_SECS)

    def _await_join(self) -> None:
        joining = self._joining
        self._joining = {}
        self._gather("join", joining)

    def is_sound(self) -> bool:
        """Returns whether all calls have succeeded, or else the workers can still all-reduce.

        They can if all have failed at the same place, as on a mistake in the model.
        """
        if not self._has_failed_call or not self._actors:
            return bool(self._actors)
        trial = Worker.try_all_reduce.__name__, "float32", 1024
        try:
            refs = [actor.call.remote(*trial) for actor in self._actors]
            replies = ray.get(refs, timeout=TRIAL_SECS)
        except ray.exceptions.RayError:
            return False
        self._has_failed_call = not all(isinstance(each, tuple) and each[1] for each in replies)
        return not self._has_failed_call

    def close(self) -> None:
        while self._actors and ray.is_initialized():
            ray.kill(self._actors.pop())

    def _gather(self, method: str, refs: Mapping[int, Any]) -> list[Any]:
        try:
            return self._await_results(method, refs)
        except WorkerLostError:
            # Why a process has died or frozen is often only in its log.
            connection.keep_logs()
            self._has_failed_call = True
            raise
        except (TraceWanted, NotTracedError):
            raise
        except BaseException:
            self._has_failed_call = True
            raise

    def _await_results(self, method: str, refs: Mapping[int, Any]) -> list[Any]:
        """Returns the results by rank, and raises as soon as a worker fails or stalls.

        It doesn't wait for the others then, since they may be stuck in a collective.
        """
        pending = {ref: rank for rank, ref in refs.items()}
        results: dict[int, Any] = {}
        waiting = Waiting()
        watch = Watchdog(self._actors, self._timeouts, method)
        secondary = None
        deadline = float("inf")
        while pending and time.monotonic() < deadline:
            # A wait's cost grows with the workers, so a large group is waited for as a whole.
            wanted = len(pending) if len(pending) > 4 else 1
            ready, _ = ray.wait(list(pending), num_returns=wanted, timeout=POLL_SECS)
            if not ready:
                waiting.tick(lambda: f"workers {sorted(pending.values())} to finish {method!r}")
                self._check()
                if stall := watch.stall(list(pending.values())):
                    rank, why = stall
                    text = f"{self._label(rank)} {why}"
                    raise WorkerLostError(text, rank, of_input="starved" in why)
            for ref in ready:
                rank = pending.pop(ref)
                result = self._result(rank, ref)
                results[rank] = result
                if isinstance(result, CallerError):
                    raise result.error
                if isinstance(result, Failure) and not result.is_secondary:
                    raise result.to_error()
                if isinstance(result, Failure) and secondary is None:
                    secondary = result
                    deadline = time.monotonic() + ECHO_SECS
        if secondary:
            raise secondary.to_error()
        watch.done()
        return [results[rank] for rank in refs]

    def _result(self, rank: int, ref: Any) -> Any:
        """Returns a call's result, or a `Failure` if Ray has lost the worker or the result."""
        try:
            return ray.get(ref)
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError):
                raise
            is_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
            is_memory |= "running low on memory" in str(error)
            cause = "ran out of memory." if is_memory else f"died: {_cause(error)}"
            text = f"{self._label(rank)} {cause}"
            return Failure(rank, text, is_lost=True, is_out_of_memory=is_memory)

    def _value(self, rank: int, ref: Any) -> Any:
        """Returns a call's result, and raises if it is a `Failure`."""
        result = self._result(rank, ref)
        if isinstance(result, Failure):
            raise result.to_error()
        return result

    def _label(self, rank: int) -> str:
        return self.workers[rank].label if self.workers else f"worker {rank}"


def _cause(error: Exception) -> str:
    """Returns Ray's message without the actor's ids, and without its list of guesses."""
    lines = [each for each in str(error).splitlines() if not each.startswith("\t")]
    return (
        (lines[-1] if lines else type(error).__name__)
        .partition(" Some common causes")[0]
        .partition(" There are some potential")[0]
    )


def _put_once(value: object) -> object:
    """Puts an argument in the object store, so that a large one reaches each node only once."""
    return value if isinstance(value, str | int | None) else ray.put(serialized(value))


def serialized(value: Any) -> Any:
    """Serializes a message that holds users' code, and returns any other value as it is."""
    if not isinstance(value, ModelFactory | InputFn | UserCode):
        return value
    names = {ModelFactory: "model_fn or params", InputFn: "The input_fn or params"}
    return serialization.serialize(value, names.get(type(value), "A transform or a signature"))
