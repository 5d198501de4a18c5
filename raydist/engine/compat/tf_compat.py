"""Every use of a private TensorFlow name."""

import contextlib
import dataclasses
import inspect
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.data.ops import (
    cache_op,
    dataset_ops,
    random_op,
    shuffle_op,
    snapshot_op,
    structured_function,
)
from tensorflow.python.distribute import (
    collective_all_reduce_strategy,
    distribute_lib,
    input_ops,
    values,
)
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import auto_control_deps_utils, config, random_seed
from tensorflow.python.ops import script_ops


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

    def configured(self: Any, proto: Any) -> Any:
        proto = originals[1](self, proto)
        proto.experimental.recv_buf_max_chunk = -1
        return proto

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


class OwnSettings:
    """A global seed and determinism that hold only in `with` blocks, and last from one to the next."""

    def __init__(self) -> None:
        self._other = self._current()

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _current(self) -> tuple[Any, Any, bool]:
        current = context.context()
        return current._seed, getattr(current, "_rng", None), config.is_op_determinism_enabled()

    def _swap(self) -> None:
        current, other, self._other = context.context(), self._other, self._current()
        current._seed, current._rng, is_deterministic = other
        (config.enable_op_determinism if is_deterministic else config.disable_op_determinism)()


NO_GLOBAL_SEED = random_seed.DEFAULT_GRAPH_SEED


def global_seed() -> int:
    """What TensorFlow pairs an op's own seed with, in this process."""
    seed = context.global_seed()
    return int(NO_GLOBAL_SEED if seed is None else seed % (2**31 - 1))


@dataclasses.dataclass(frozen=True)
class Draw:
    """A random op or dataset that is being made.

    Attributes:
        seeds: The two that TensorFlow would give it.
        has_seed: Whether the user gave it one.
        reshuffles: Whether it is a dataset that draws anew for each pass.
        in_function: Whether it is in a dataset's function, such as a `map`'s.
        stage: How many datasets were made before the one that it belongs to.
    """

    seeds: tuple[Any, Any]
    has_seed: bool
    reshuffles: bool
    in_function: bool
    stage: int


@dataclasses.dataclass(frozen=True)
class Stages:
    """The datasets that were made, in order, and those that were passed over meanwhile."""

    made: list[Any]
    consumed: list[Any]


@contextlib.contextmanager
def choosing_seeds(choose: Callable[[Draw], Any]) -> Iterator[Stages]:
    """`choose` gives each random op its seeds.

    A `tf.function` keeps the seeds that it was traced with, so it is traced anew in each block.
    """
    made: list[Any] = []
    consumed: list[Any] = []
    key = object()
    reshuffles: bool | None = None
    in_function = has_cleared = False

    def get_seed(original: Any, seed: Any) -> Any:
        nonlocal has_cleared
        if reshuffles is None and not (in_function or has_cleared):
            # An op that runs now would get the last call's kernel, which has moved on.
            context.context().clear_kernel_cache()
            has_cleared = True
        return choose(
            Draw(original(seed), seed is not None, bool(reshuffles), in_function, len(made))
        )

    def noting(flag: str) -> Callable[..., Any]:
        def make(original: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal reshuffles
            given = inspect.signature(original).bind(*args, **kwargs)
            given.apply_defaults()
            # `shuffle` takes None for True, and `random` takes it for False.
            value = given.arguments[flag]
            reshuffles = "reshuffle" in flag if value is None else bool(value)
            try:
                return original(*args, **kwargs)
            finally:
                reshuffles = None

        return make

    def trace(original: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal in_function
        before, in_function = in_function, True
        try:
            original(*args, **kwargs)
        finally:
            in_function = before

    def init(original: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        original(dataset, *args, **kwargs)
        if not tf.inside_function():
            made.append(dataset)

    def consume(original: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if not in_function:
            consumed.append(dataset)
        return original(dataset, *args, **kwargs)

    def keyed(original: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        inner = found.context._replace(xla_context_id=(found.context.xla_context_id, key))
        return found._replace(context=inner)

    with (
        _wrapped(random_seed, "get_seed", get_seed),
        _wrapped(shuffle_op, "_shuffle", noting("reshuffle_each_iteration")),
        _wrapped(random_op, "_random", noting("rerandomize_each_iteration")),
        _wrapped(dataset_ops.DatasetV2, "__init__", init),
        _wrapped(dataset_ops.DatasetV2, "__iter__", consume),
        _wrapped(dataset_ops.DatasetV2, "reduce", consume),
        _wrapped(dataset_ops.DatasetV2, "get_single_element", consume),
        _wrapped(structured_function.StructuredFunctionWrapper, "__init__", trace),
        _wrapped(function_context, "make_function_context", keyed),
    ):
        yield Stages(made, consumed)


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In this thread, `owner.name(...)` becomes `wrapper(original, ...)`."""
    original, thread = getattr(owner, name), threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, call)
    try:
        yield
    finally:
        setattr(owner, name, original)


def is_cache(dataset: Any) -> bool:
    return isinstance(dataset, cache_op.CacheDataset | snapshot_op._SnapshotDataset)


def upstream(datasets: Iterable[Any]) -> dict[int, Any]:
    """These and all that they read from, by id."""
    found, pending = {}, list(datasets)
    while pending:
        if id(dataset := pending.pop()) not in found:
            found[id(dataset)] = dataset
            pending += dataset._inputs()
    return found


def keep_alive(dataset: Any, *owners: Any) -> None:
    """A dataset's functions hold the variables that they use only weakly."""
    vars(dataset).setdefault("_raydist_kept", []).extend(owners)


def used_by(dataset: Any) -> tuple[list[Any], list[Any]]:
    """The variables that a dataset's own functions use, and the Python functions that they call."""
    variables, functions = [], []
    for graph in (each.function.graph for each in dataset._functions()):
        definition = graph.as_graph_def()
        bodies = [definition.node, *(each.node_def for each in definition.library.function)]
        tokens = [node.attr["token"].s for body in bodies for node in body if "PyFunc" in node.op]
        variables += graph.variables
        functions += [script_ops._py_funcs._funcs.get(token.decode()) for token in tokens]
    return variables, functions


def source_tensors(dataset: Any) -> list[Any]:
    """What `from_tensor_slices` was given, if that made this dataset."""
    return list(dataset._tensors) if type(dataset).__name__ == "_TensorSliceDataset" else []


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
