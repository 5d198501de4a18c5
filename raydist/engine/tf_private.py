"""Every use of a private TensorFlow name."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.distribute import (
    collective_all_reduce_strategy,
    distribute_lib,
    input_ops,
    values,
)
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils


@contextlib.contextmanager
def no_strategy() -> Iterator[None]:
    """Code in here sees the default strategy, even inside a replica."""
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


@contextlib.contextmanager
def tuned_strategy(kind: str, replicas: int) -> Iterator[None]:
    """A MultiWorkerMirroredStrategy made in here has that many replicas on this worker.

    It also sends a buffer whole, and not in pieces of 4 KB.
    """
    extended = collective_all_reduce_strategy.CollectiveAllReduceExtended
    originals = extended._initialize_local_devices, extended._update_config_proto

    def devices(self: Any, cluster_resolver: Any, worker_device: str) -> tuple[Any, str]:
        return tuple(f"{worker_device}/device:{kind}:{i}" for i in range(replicas)), kind

    def configured(self: Any, config: Any) -> Any:
        config = originals[1](self, config)
        config.experimental.recv_buf_max_chunk = -1
        return config

    extended._initialize_local_devices, extended._update_config_proto = devices, configured
    try:
        yield
    finally:
        extended._initialize_local_devices, extended._update_config_proto = originals


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """`tf.random.set_seed` for a while. That one would also throw away all compiled functions."""
    current = context.context()
    before = current._seed, getattr(current, "_rng", None)
    current._seed, current._rng = seed, random.Random(seed)
    try:
        yield
    finally:
        current._seed, current._rng = before


def auto_shard(dataset: Any, workers: int, rank: int) -> Any:
    """One worker's part of a dataset, by the policy in its options."""
    return input_ops.auto_shard_dataset(dataset, workers, rank)


def batch_size(dataset: Any) -> int:
    """The size of a dataset's last batching, or -1. TensorFlow's own op gives up at a `map`."""
    for name in ("_batch_size", "_batch_size_t"):
        if hasattr(dataset, name):
            return int(getattr(dataset, name))
    kind = type(dataset).__name__
    if "Unbatch" in kind:
        return -1
    if "Rebatch" in kind:
        return int(tf.reduce_max(dataset._batch_sizes))
    if "FlatMap" in kind or "Interleave" in kind:
        ops = dataset._functions()[0].function.graph.get_operations()
        batchings = [op for op in ops if "Dataset" in op.type and "batch" in op.type.lower()]
        if not batchings or not batchings[-1].type.startswith(("Batch", "Padded", "ParallelBatch")):
            return -1
        return int(tf.get_static_value(batchings[-1].inputs[1]) or -1)
    sizes = set(map(batch_size, dataset._inputs()))
    return sizes.pop() if len(sizes) == 1 else -1


def stop_broadcasting(strategy: Any) -> None:
    """New variables take each worker's own value, so that workers whose models differ can't hang."""
    extended = strategy.extended
    local: Any = super(collective_all_reduce_strategy.CollectiveAllReduceExtended, extended)
    extended._get_variable_creator_initial_value = local._get_variable_creator_initial_value


def all_reduce(strategy: Any, value: Any) -> Any:
    """Unlike the public one it needs no `merge_call` in a graph, so it works inside an `if`."""
    return strategy.extended._replica_ctx_all_reduce(tf.distribute.ReduceOp.SUM, value)


def wrap_mirrored_writes(wrapper: Callable[..., Any]) -> None:
    """Each write in a replica becomes `wrapper(original, variable, update_fn, value, ...)`."""
    original = values._on_write_update_replica
    values._on_write_update_replica = lambda *args, **kwargs: wrapper(original, *args, **kwargs)


MIRRORED, ON_READ = values.MirroredVariable, values.SyncOnReadVariable
ON_READ_READERS = ("_get_cross_replica", "value")


def with_autograph(fn: Callable[..., Any]) -> Any:
    """An exception keeps its class, where AutoGraph would swap it for one of its own."""
    converted = autograph.tf_convert(fn, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))

    def call(*args: Any) -> Any:
        try:
            return converted(*args)
        except autograph.StagingError as error:
            original = error.__context__ or error
            original.add_note(str(error).rpartition("\n\n")[0])
        raise original

    return call


def written_variables(function: Any) -> list[Any]:
    """The plain variables that a concrete function may write to."""
    graph = function.graph
    read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    unchanged = {id(graph.inputs[at]) for at in read_only}
    written = {id(outer) for outer, inner in graph.captures if id(inner) not in unchanged}
    plain = [
        each for variable in graph.variables for each in getattr(variable, "values", [variable])
    ]
    return [each for each in plain if id(each.handle) in written]


def variable_names(object_graph: bytes) -> list[tuple[str, str]]:
    """The name that each variable of a checkpoint had, and its key."""
    nodes = trackable_object_graph_pb2.TrackableObjectGraph.FromString(object_graph).nodes
    return [(each.full_name, each.checkpoint_key) for node in nodes for each in node.attributes]
