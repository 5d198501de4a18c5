"""The Ray actor around a `Worker`."""

import gc
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray

from raydist import ray_compat, runtime
from raydist.checkpoint import arrays
from raydist.cluster import failure, probe, settings, versions
from raydist.cluster.stalls import Status
from raydist.messages import Part, WorkerConfig
from raydist.serialization import Serialized
from raydist.worker.worker import Worker, load_engine


@dataclass(frozen=True)
class Host:
    node_id: str
    ip: str
    port: int
    pid: int
    cores: int
    ring_port: int
    versions: versions.Versions


class WorkerActor:
    """It is a spare until it joins a group."""

    def __init__(self, environment: dict[str, str], accelerator: str) -> None:
        settings.apply(environment, accelerator)
        self._config: WorkerConfig | None = None
        self._has_joined = False
        self._worker = Worker()
        self._reserved = socket.socket()

    def __repr__(self) -> str:
        """Ray puts this before each line that the worker prints."""
        return "worker"

    def describe(self) -> Host:
        """The ports are held until `join`, so that nothing else takes them."""
        self._listener = runtime.listen()
        self._reserved.bind(("", 0))
        return Host(
            ray.get_runtime_context().get_node_id(),
            ray.util.get_node_ip_address(),
            self._reserved.getsockname()[1],
            os.getpid(),
            ray_compat.cores(),
            self._listener.getsockname()[1],
            versions.installed(),
        )

    def load(self) -> None:
        """What the import makes stays for good, so the collector never has to look at it."""
        gc.disable()
        try:
            load_engine()
            gc.freeze()
        finally:
            gc.enable()

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Returns a `Failure` in place of raising, so that Ray neither wraps nor logs it."""
        try:
            if method == "join":
                self._config = args[0]
                self.load()
                self._reserved.close()
                args = (*args, self._listener)
            named = {name: _opened(value) for name, value in kwargs.items()}
            result = getattr(self._worker, method)(*map(_opened, args), **named)
            self._has_joined = True
            return result
        except Exception as error:
            return failure.capture(self._config.rank if self._config else 0, error)

    def hold(self, parts: Sequence[Part]) -> tuple[Any, Any]:
        """Two objects: the parts' checksums or a `Failure`, and their bytes, which stay on this node."""
        found = self.call(Worker.read_parts.__name__, parts)
        if isinstance(found, failure.Failure):
            return found, None
        return list(map(arrays.checksum, found)), found

    def probe(self) -> Status:
        """Ray calls this in a thread of its own."""
        config = self._config if self._has_joined else None
        return probe.look(
            self._worker.phase,
            config.rank if config else 0,
            config.addresses if config else (),
        )


def _opened(argument: object) -> object:
    return argument.open() if isinstance(argument, Serialized) else argument
