"""Runs code on each replica of this process, and places tensors on the replicas' devices."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import tensorflow as tf

from raydist.engine.comm.communicator import Communicator, SingleCommunicator, current, not_inlined
from raydist.engine.types import Function, Nest, Strategy, Tensor

T = TypeVar("T")


class Replicas:
    """Holds one worker's replicas and their strategy. With no strategy there is one replica.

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
        self.rank = rank
        self.count = self.comm.size
        self.local = len(self.devices)
        self.first = rank * self.local
        self.on_host = self.devices[0].endswith("CPU:0")

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Returns the scope in which new variables get a copy on each replica."""
        return self.strategy.scope() if self.strategy else contextlib.nullcontext()

    def run(self, fn: Callable[[int], T]) -> list[T]:
        """Calls `fn(local index)` on every local replica, and returns the results."""
        if not self.strategy:
            return [fn(0)]
        results: dict[int, T] = {}

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def on_replica(index: int) -> None:
            current.index = index
            current.id = self.first + index
            current.comm = self.comm
            current.graph = tf.compat.v1.get_default_graph()
            results[index] = fn(index)

        indices = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group - self.first
        )
        self.strategy.run(on_replica, args=(indices,))
        return [results[index] for index in range(self.local)]

    def place(self, arrays: Nest, to_device: Sequence[bool] = ()) -> list[Nest]:
        """Returns a structure of arrays as tensors, once for each local replica.

        The tensors stay on the host, but for the leaves that `to_device` marks.
        """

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
    """Holds one host's TPU cores. The strategy traces a step once, for all of them."""

    def launch(self, fn: Function, by_core: Sequence[Nest]) -> list[Tensor]:
        """Calls `fn` on every core with that core's arguments, and returns the results."""
        is_tpu = isinstance(self.strategy, tf.distribute.TPUStrategy)

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def on_core(arguments: Nest) -> Tensor:
            current.id = tf.distribute.get_replica_context().replica_id_in_sync_group
            current.index = 0 if is_tpu else int(tf.get_static_value(current.id))
            current.on_tpu_core = True
            try:
                body = fn if is_tpu or self.count == 1 else not_inlined(fn)
                return body(*arguments)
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
