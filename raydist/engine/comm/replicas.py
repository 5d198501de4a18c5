"""The replicas in this process: running code on each, and placing tensors on their devices."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import tensorflow as tf

from raydist.engine.comm.communicator import Communicator, SingleCommunicator, current, not_inlined
from raydist.engine.types import Function, Nest, Strategy, Tensor

T = TypeVar("T")


class Replicas:
    """One worker's replicas, in the strategy that joins them to the others'. With none there is one.

    Attributes:
        count: The replicas of all workers.
        local: The replicas of this worker.
        first: The job-wide id of local replica 0.
        on_host: Whether it computes on the host's own device, and not on accelerators.
    """

    def __init__(
        self, strategy: Strategy | None = None, rank: int = 0, comm: Communicator | None = None
    ) -> None:
        self.strategy: Strategy = strategy
        self.comm = comm or SingleCommunicator()
        self.devices = strategy.extended.worker_devices if strategy else [_default_device()]
        self.rank, self.count, self.local = rank, self.comm.size, len(self.devices)
        self.first = rank * self.local
        self.on_host = self.devices[0].endswith("CPU:0")

    def scope(self) -> contextlib.AbstractContextManager[object]:
        return self.strategy.scope() if self.strategy else contextlib.nullcontext()

    def run(self, fn: Callable[[int], T]) -> list[T]:
        """`fn(local index)`, on every local replica."""
        if not self.strategy:
            return [fn(0)]
        results: dict[int, T] = {}

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def on_replica(index: int) -> None:
            current.index = index
            current.id = self.first + index
            current.comm, current.graph = self.comm, tf.compat.v1.get_default_graph()
            results[index] = fn(index)

        indices = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group - self.first
        )
        self.strategy.run(on_replica, args=(indices,))
        return [results[index] for index in range(self.local)]

    def place(self, arrays: Nest, to_device: Sequence[bool] = ()) -> list[Nest]:
        """For each local replica, a structure of arrays as tensors: on the host, but for those marked."""

        def converted(array: Nest) -> Tensor:
            is_text = not tf.is_tensor(array) and array.dtype == object
            return tf.convert_to_tensor(array, tf.string if is_text else None)

        def copied(device: str) -> Nest:
            pairs = itertools.zip_longest(tensors, to_device)
            with tf.device(device):
                leaves = [tf.identity(tensor) if moves else tensor for tensor, moves in pairs]
            return tf.nest.pack_sequence_as(arrays, leaves)

        with tf.device("CPU:0"):
            tensors = list(map(converted, tf.nest.flatten(arrays)))
        return list(map(copied, self.devices))


class TpuReplicas(Replicas):
    """One host's TPU cores. The strategy traces a step once, for all of them."""

    def launch(self, fn: Function, by_core: Sequence[Nest]) -> list[Tensor]:
        """`fn(its arguments)` on every core."""
        is_tpu = isinstance(self.strategy, tf.distribute.TPUStrategy)

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def on_core(arguments: Nest) -> Tensor:
            current.id = tf.distribute.get_replica_context().replica_id_in_sync_group
            current.index = 0 if is_tpu else int(tf.get_static_value(current.id))
            current.on_tpu_core = True
            try:
                return (fn if is_tpu or self.count == 1 else not_inlined(fn))(*arguments)
            finally:
                del current.id, current.index, current.on_tpu_core

        arguments = self.strategy.experimental_distribute_values_from_function(
            lambda context: by_core[context.replica_id_in_sync_group]
        )
        run = self.strategy.run
        if self.count == 1 and not is_tpu:
            # One core is a strategy's plainest case, which XLA can compile on a CPU too.
            run = tf.function(run, jit_compile=True, autograph=False)
        return list(self.strategy.experimental_local_results(run(on_core, args=(arguments,))))

    def run(self, fn: Callable[[int], T]) -> list[T]:
        return [fn(current.index)] * self.local if current.on_tpu_core else super().run(fn)

    def place(self, arrays: Nest, to_device: Sequence[bool] = ()) -> list[Nest]:
        return super().place(arrays)


def _default_device() -> str:
    return "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"
