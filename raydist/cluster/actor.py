"""The Ray actor around a `Worker`."""

import gc
import os
import socket
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle

from raydist import ray_private
from raydist.cluster import failure
from raydist.cluster.worker import Worker


@dataclass(frozen=True)
class Host:
    node_id: str
    ip: str
    port: int
    pid: int
    cores: int


@dataclass(frozen=True)
class Sealed:
    """Users' pickled code. Opening it may import TensorFlow or fail, which Ray must not be doing."""

    pickled: bytes

    def open(self) -> Any:
        return cloudpickle.loads(self.pickled)


class WorkerActor:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._worker = Worker()
        self._reserved = socket.socket()

    def __repr__(self) -> str:
        """Ray puts this before each line that the worker prints."""
        return f"worker {self._rank}"

    def describe(self) -> Host:
        self._reserved.bind(("", 0))
        return Host(
            ray.get_runtime_context().get_node_id(),
            ray.util.get_node_ip_address(),
            self._reserved.getsockname()[1],
            os.getpid(),
            ray_private.cores(),
        )

    def call(self, method: str, *args: Any) -> Any:
        """Returns a `Failure` in place of raising, so that Ray neither wraps nor logs it."""
        try:
            if method == "join":
                # The port is held through the slow import, so that nothing else takes it.
                import raydist.engine  # noqa: F401

                self._reserved.close()
                gc.freeze()
            opened = [each.open() if isinstance(each, Sealed) else each for each in args]
            return getattr(self._worker, method)(*opened)
        except Exception as error:
            return failure.capture(self._rank, error)
