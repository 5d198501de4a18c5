"""Holds every private name and patch of `tf.data`. A stage is one dataset of a pipeline."""

import contextlib
import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import cache_op, random_op, shuffle_op, snapshot_op
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.distribute import input_ops
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import script_ops

from raydist.engine.compat.patching import patched
from raydist.engine.compat.tf_compat import op_nodes
from raydist.engine.types import Dataset, Function, Graph, Tensor, Variable

SeedPair = tuple[int | Tensor | None, int | Tensor | None]


@dataclasses.dataclass(frozen=True)
class SeedRequest:
    """Describes a random op or dataset that is being made, and needs its seeds.

    Attributes:
        seeds: The two seeds that TensorFlow would give it.
        has_seed: Whether the user gave it a seed.
        reshuffles: Whether it is a dataset that draws anew for each pass.
        in_function: Whether it is in a dataset's function, such as a `map`'s.
        stage: How many datasets were made before the one that it belongs to.
    """

    seeds: SeedPair
    has_seed: bool
    reshuffles: bool
    in_function: bool
    stage: int


@dataclasses.dataclass(frozen=True)
class RecordedStages:
    """Lists the datasets that were made, in order, and those that were iterated meanwhile."""

    made: list[Dataset]
    consumed: list[Dataset]


@contextlib.contextmanager
def choosing_seeds(choose: Callable[[SeedRequest], SeedPair]) -> Iterator[RecordedStages]:
    """Lets `choose` seed each random op that this thread makes, and records the datasets made.

    TensorFlow would derive all seeds from one counter. A `tf.function` keeps the seeds that it was
    traced with, so it is traced anew each time that this context is entered.
    """
    made: list[Dataset] = []
    consumed: list[Dataset] = []
    key = object()
    reshuffles: bool | None = None
    in_function = False
    has_cleared = False

    def get_seed(original: Function, seed: int | Tensor | None) -> SeedPair:
        nonlocal has_cleared
        if reshuffles is None and not (in_function or has_cleared):
            # An op that runs now would get the last call's kernel, which has advanced its state.
            context.context().clear_kernel_cache()
            has_cleared = True
        seeds = original(seed)
        return choose(
            SeedRequest(seeds, seed is not None, bool(reshuffles), in_function, len(made))
        )

    def noting_reshuffle(flag: str) -> Function:
        def make(original: Function, *args: Any, **kwargs: Any) -> Dataset:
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

    def trace(original: Function, *args: Any, **kwargs: Any) -> None:
        nonlocal in_function
        before = in_function
        in_function = True
        try:
            original(*args, **kwargs)
        finally:
            in_function = before

    def init(original: Function, dataset: Dataset, *args: Any, **kwargs: Any) -> None:
        original(dataset, *args, **kwargs)
        if not tf.inside_function():
            made.append(dataset)

    def consume(original: Function, dataset: Dataset, *args: Any, **kwargs: Any) -> Any:
        if not in_function:
            consumed.append(dataset)
        return original(dataset, *args, **kwargs)

    def with_new_cache_key(original: Function, *args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        inner = found.context._replace(xla_context_id=(found.context.xla_context_id, key))
        return found._replace(context=inner)

    wrap = functools.partial(patched, this_thread=True)
    with (
        wrap(random_seed, "get_seed", get_seed),
        wrap(shuffle_op, "_shuffle", noting_reshuffle("reshuffle_each_iteration")),
        wrap(random_op, "_random", noting_reshuffle("rerandomize_each_iteration")),
        wrap(tf.data.Dataset, "__init__", init),
        wrap(tf.data.Dataset, "__iter__", consume),
        wrap(tf.data.Dataset, "reduce", consume),
        wrap(tf.data.Dataset, "get_single_element", consume),
        wrap(StructuredFunctionWrapper, "__init__", trace),
        wrap(function_context, "make_function_context", with_new_cache_key),
    ):
        yield RecordedStages(made, consumed)


def is_cache(dataset: Dataset) -> bool:
    """Returns whether a stage is a `cache` or a `snapshot`."""
    return isinstance(dataset, cache_op.CacheDataset | snapshot_op._SnapshotDataset)


def has_cache(dataset: Dataset) -> bool:
    """Returns whether a stage is a cache, or its functions make one, as an `interleave`'s may."""
    kinds = ("CacheDataset", "SnapshotDataset")
    return is_cache(dataset) or any(op.startswith(kinds) for op in stage_ops(dataset))


def making_caches(
    choose: Callable[[Function, Dataset, str | Tensor], Dataset],
) -> contextlib.AbstractContextManager[None]:
    """Turns `rows.cache(filename)` in this thread into `choose(make, rows, filename)`.

    `make` takes a file name, and returns the cache that TensorFlow would make.
    """

    def cache(original: Function, rows: Dataset, filename: Any = "", name: Any = None) -> Dataset:
        known = tf.get_static_value(filename) if tf.is_tensor(filename) else filename
        given = filename if known is None else os.fsdecode(known)
        return choose(lambda chosen: original(rows, chosen, name), rows, given)

    return patched(tf.data.Dataset, "cache", cache, this_thread=True)


def new_memory() -> Tensor:
    """Returns the handle of an empty cache, which lasts while the handle or a dataset needs it."""
    return tf.raw_ops.AnonymousMemoryCache().handle


def stored_in(cache: Dataset, memory: Tensor) -> Dataset:
    """Makes a new in-memory cache fill `memory`, or read it if another cache has filled it."""
    cache._variant_tensor_attr = tf.raw_ops.CacheDatasetV2(
        input_dataset=cache._inputs()[0]._variant_tensor,
        filename="",
        cache=memory,
        **cache._common_args,
    )
    return cache


def bypassed(cache: Dataset) -> Dataset:
    """Makes rows pass straight through a cache, which still counts as one among the stages."""
    cache._variant_tensor_attr = cache._inputs()[0]._variant_tensor
    return cache


def upstream(datasets: Iterable[Dataset]) -> dict[int, Dataset]:
    """Returns these datasets and all that they read from, by id."""
    found = {}
    pending = list(datasets)
    while pending:
        dataset = pending.pop()
        if id(dataset) not in found:
            found[id(dataset)] = dataset
            pending += dataset._inputs()
    return found


def keep_alive(dataset: Dataset, *owners: object) -> None:
    """Keeps `owners` alive as long as the dataset, whose functions hold variables only weakly."""
    vars(dataset).setdefault("_raydist_kept", []).extend(owners)


def used_by(dataset: Dataset) -> tuple[list[Variable], list[Function]]:
    """Returns the variables that a stage's functions use, and the Python functions they call."""
    variables = []
    functions = []
    for graph in stage_graphs(dataset):
        tokens = [node.attr["token"].s for node in op_nodes(graph) if "PyFunc" in node.op]
        variables += graph.variables
        functions += [script_ops._py_funcs._funcs.get(token.decode()) for token in tokens]
    return variables, functions


def source_tensors(dataset: Dataset) -> list[Tensor]:
    """Returns the tensors of a `from_tensor_slices` stage, and none for any other stage."""
    return list(dataset._tensors) if type(dataset).__name__ == "_TensorSliceDataset" else []


def all_stages(dataset: Dataset) -> list[Dataset]:
    """Returns a pipeline's stages, last first, with the stages that list a reader's file names."""
    found = list(upstream([dataset]).values())
    inner = [vars(stage)["_impl"] for stage in found if is_source(stage) and "_impl" in vars(stage)]
    return [*found, *(stage for each in inner for stage in all_stages(each))]


def stage_kind(dataset: Dataset) -> str:
    """Returns a name such as "Batch" or "TFRecord", whether or not the stage runs in parallel."""
    return re.sub(r"^_|Parallel|Dataset|V\d", "", type(dataset).__name__)


def stage_tensors(dataset: Dataset) -> dict[str, list[Tensor]]:
    """Returns the tensors that a stage was made with, such as its rows or its batch size."""
    found = {}
    for name, value in vars(dataset).items():
        tensors = value if isinstance(value, list | tuple) else [value]
        is_own = not name.startswith(("_variant_", "_self_"))
        if is_own and tensors and all(isinstance(each, tf.Tensor) for each in tensors):
            found[name.strip("_")] = list(tensors)
    return found


def stage_functions(dataset: Dataset) -> list[Function]:
    """Returns the Python functions that a stage has traced, such as that of a `map`."""
    return [wrapper._func for wrapper in dataset._functions()]


def stage_ops(dataset: Dataset) -> set[str]:
    """Returns the types of the ops in a stage's functions."""
    return {node.op for graph in stage_graphs(dataset) for node in op_nodes(graph)}


def stage_graphs(dataset: Dataset) -> list[Graph]:
    """Returns the graphs of a stage's functions."""
    return [each.function.graph for each in dataset._functions()]


def determinism(dataset: Dataset) -> str | None:
    """Returns a parallel stage's `deterministic` as "true", "false" or "default", else `None`."""
    if type(dataset).__name__ != "_ParallelInterleaveDataset":
        return getattr(dataset, "_deterministic", None)
    # This stage keeps it only in its op.
    try:
        graph = tf.raw_ops.DatasetToGraphV2(
            input_dataset=dataset._variant_tensor, external_state_policy=1
        )
    except tf.errors.OpError:
        return "default"
    nodes = tf.compat.v1.GraphDef.FromString(graph.numpy()).node
    interleaves = [node for node in nodes if "ParallelInterleave" in node.op]
    return str(interleaves[-1].attr["deterministic"].s.decode())


def is_source(dataset: Dataset) -> bool:
    return not dataset._inputs()


def auto_shard(dataset: Dataset, workers: int, rank: int) -> Dataset:
    """Returns one worker's part of a dataset, by the policy in its options."""
    return input_ops.auto_shard_dataset(dataset, workers, rank)


def batch_size(dataset: Dataset) -> int:
    """Returns the size of a dataset's last batching, or -1. TensorFlow's op gives up at a `map`."""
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
