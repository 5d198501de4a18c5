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
def tuned_strategy(cpu_replicas: int) -> Iterator[None]:
    """A MultiWorkerMirroredStrategy made in here has that many replicas on this worker.

    It also sends a buffer whole, and not in pieces of 4 KB.
    """
    extended = collective_all_reduce_strategy.CollectiveAllReduceExtended
    originals = extended._initialize_local_devices, extended._update_config_proto

    def devices(self: Any, cluster_resolver: Any, worker_device: str) -> tuple[Any, str]:
        return tuple(f"{worker_device}/device:CPU:{i}" for i in range(cpu_replicas)), "CPU"

    def configured(self: Any, config: Any) -> Any:
        config = originals[1](self, config)
        config.experimental.recv_buf_max_chunk = -1
        return config

    extended._initialize_local_devices, extended._update_config_proto = devices, configured
    try:
        yield
    finally:
        extended._initialize_local_devices, extended._update_config_proto = originals
