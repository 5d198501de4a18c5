"""Every use of a private TensorFlow name."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tensorflow.python.distribute import collective_all_reduce_strategy, distribute_lib


@contextlib.contextmanager
def no_strategy() -> Iterator[None]:
    """Code in here sees the default strategy, even inside a replica."""
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


@contextlib.contextmanager
def cpu_replicas(count: int) -> Iterator[None]:
    """A MultiWorkerMirroredStrategy made in here has `count` CPU replicas on this worker."""
    extended = collective_all_reduce_strategy.CollectiveAllReduceExtended
    original = extended._initialize_local_devices

    def devices(self: Any, cluster_resolver: Any, worker_device: str) -> tuple[Any, str]:
        return tuple(f"{worker_device}/device:CPU:{i}" for i in range(count)), "CPU"

    extended._initialize_local_devices = devices
    try:
        yield
    finally:
        extended._initialize_local_devices = original
