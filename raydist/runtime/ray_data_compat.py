"""Holds every use of Ray Data's private names.

Nothing of Ray is patched, and Ray's own thread schedules.

The public API has no way to give a running Dataset more input, nor to change what the steps of
somebody else's Dataset reserve. docs/architecture.md has the reason for each name, with figures.
"""

import dataclasses
import functools
import logging
import math
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from ray.data import ActorPoolStrategy, DataContext, Dataset, ExecutionOptions, ExecutionResources
from ray.data._internal.execution.backpressure_policy import BackpressurePolicy
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.interfaces import BlockEntry, RefBundle
from ray.data._internal.execution.metadata_fetcher import InlineMetadataFetcher
from ray.data._internal.execution.operators.input_data_buffer import InputDataBuffer
from ray.data._internal.execution.operators.map_operator import MapOperator
from ray.data._internal.execution.operators.map_transformer import (
    BlockMapTransformFn,
    MapTransformer,
)
from ray.data._internal.execution.streaming_executor import StreamingExecutor
from ray.data._internal.logical import operators
from ray.data._internal.logical.optimizers import get_execution_plan
from ray.data.block import BlockMetadata

THREAD_NAME = "raydist-data"
_MOST_STATS = 1000
# An operator that asks for more than these has to go where Ray finds it.
_CONSTRAINTS = ("num_gpus", "resources", "memory", "accelerator_type", "label_selector")

MapBlocks = Callable[[Iterator[Any], int], Iterator[Any]]
"""Takes the blocks of a task and the task's number, and yields blocks."""

_QUIET_NAME = "predictions"


def _is_shown(record: logging.LogRecord) -> bool:
    """Returns whether a line of Ray Data's log goes to the console as well as to its files.

    Errors of raydist's own executions are raised to the user, and predictions have a progress bar.
    """
    if record.threadName == THREAD_NAME or record.getMessage().startswith("Progress bars disabled"):
        return False
    is_quiet = f"{_QUIET_NAME}_" in f"{record.threadName} {record.getMessage()}"
    return not is_quiet or record.levelno >= logging.WARNING


for _handler in logging.getLogger("ray.data").handlers:
    if _handler.name == "console":
        _handler.addFilter(_is_shown)


class Cluster(Protocol):
    """Tells an execution about the cluster. `Nodes` describes each method."""

    def cpus(self) -> int: ...

    def next_node(self) -> dict[str, Any]: ...

    def resources(self) -> dict[str, float]: ...

    def is_connected(self) -> bool: ...


class Consumer(Protocol):
    """Takes an execution's blocks. Its methods are called in the executor's thread."""

    def receive(self, ref: Any, metadata: BlockMetadata) -> None:
        """Takes the next block."""

    def after_step(self, execution: "Execution") -> None:
        """Follows each scheduling step. It may block to pause, or raise `StopIteration` to end."""


class Execution(StreamingExecutor, ExecutionCallback):
    """Runs the plan that ends in `last`, with tasks and actors that reserve no CPU.

    With `kills`, the tasks and actors that are still at work when it ends are killed.

    Attributes:
        may_start_tasks: Once it is false, the running tasks go on, and others are held back.
    """

    def __init__(self, last: Any, name: str, cluster: Cluster, *, kills: bool) -> None:
        context = last.data_context
        context.enable_progress_bars = False
        context.print_on_execution_start = False
        # A pause is no stall, and raydist has limits of its own.
        context.execution_no_progress_timeout_s = -1
        super().__init__(context, f"{name}_{uuid.uuid4().hex[:8]}")
        self.name = THREAD_NAME
        self.may_start_tasks = True
        # The default one hands each block over a step later, and a step can take 0.1 s.
        self._metadata_fetcher = InlineMetadataFetcher()
        self._last = last
        self._cluster = cluster
        self._kills = kills
        maps = (op for op in last.post_order_iter() if isinstance(op, MapOperator))
        self._asked = {op: _reserve_no_cpu(op, cluster) for op in maps}
        self._bundles: Iterator[RefBundle] | None = None

    def run_to_end(self, consumer: Consumer, callbacks: Sequence[Any]) -> None:
        """Runs the plan and gives its blocks to `consumer`. Raises the plan's error, if any."""
        self._consumer = consumer
        self._bundles = self.execute(self._last, callbacks=[*callbacks, self])
        self.join()
        try:
            for bundle in self._bundles:
                self._hand_over(bundle)
        finally:
            # This object refers to itself, so it would keep the consumer's blocks in the store.
            del self._consumer

    @property
    def is_busy(self) -> bool:
        return any(op.num_active_tasks() for op in self._last.post_order_iter())

    def pool_size(self) -> int:
        """Returns the number of actors that the last operator's pool is set to."""
        return int(self._last.get_autoscaling_actor_pools()[0].min_size())

    def grow_pool(self) -> None:
        """Doubles the last operator's pool, up to the spare CPUs, unless actors are starting."""
        (pool,) = self._last.get_autoscaling_actor_pools()
        size = min(2 * pool.min_size(), self._cluster.cpus())
        if size > pool.min_size() and not pool.num_pending_actors():
            _configure(pool, min_size=size, max_size=size, initial_size=size)

    def before_execution_starts(self, executor: Any) -> None:
        self._backpressure_policies.append(_TaskLimit(self._may_start_task))
        self._cluster_autoscaler.on_executor_shutdown()
        self._cluster_autoscaler = _FixedCluster(self._cluster)  # type: ignore[assignment]

    def on_execution_step(self, executor: Any) -> None:
        # Another thread would get each block later, since Ray Data has it look every 10 ms.
        while self._bundles and self._last.metrics.num_external_outqueue_blocks:
            self._hand_over(next(self._bundles))
        self._consumer.after_step(self)
        for op in self._asked:
            for pool in op.get_autoscaling_actor_pools():
                _configure(pool, max_size=max(self._most_at_once(op), pool.initial_size()))
            # A record for each block would fill the driver in a long job.
            for records in op.get_stats().values():
                del records[:-_MOST_STATS]

    def shutdown(self, force: bool, exception: Exception | None = None) -> None:
        # Any call of a Ray that has been shut down would start a new one.
        if self._cluster.is_connected():
            super().shutdown(force or self._kills, exception)

    def _hand_over(self, bundle: RefBundle) -> None:
        for ref, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
            self._consumer.receive(ref, metadata)

    def _may_start_task(self, op: Any) -> bool:
        has_tasks = op in self._asked and not op.get_autoscaling_actor_pools()
        is_full = has_tasks and op.num_active_tasks() >= self._most_at_once(op)
        return self.may_start_tasks and not is_full

    def _most_at_once(self, op: Any) -> float:
        """Returns how many of the operator's tasks or actors the spare CPUs would hold."""
        cpus, most = self._asked[op]
        spare = min(self._cluster.cpus(), op.data_context.execution_options.resource_limits.cpu)
        return min(max(int(spare / cpus), 1), most) if cpus else most


class _TaskLimit(BackpressurePolicy):
    """Lets an operator start a task when a function says so."""

    def __init__(self, allows: Callable[[Any], bool]) -> None:
        self._allows = allows

    def can_add_input(self, op: Any) -> bool:
        return self._allows(op)


@dataclasses.dataclass
class _FixedCluster:
    """Replaces the autoscaler, which would ask for nodes and take a share from other Datasets."""

    cluster: Cluster

    def try_trigger_scaling(self) -> None:
        pass

    def on_executor_shutdown(self) -> None:
        pass

    def get_total_resources(self) -> Any:
        return ExecutionResources.from_resource_dict(self.cluster.resources())


def _configure(pool: Any, **changes: object) -> None:
    pool._config = dataclasses.replace(pool._config, **changes)


def _reserve_no_cpu(op: Any, cluster: Cluster) -> tuple[float, float]:
    """Has an operator reserve no CPU, and place its tasks on the nodes in turn.

    Returns the CPUs that it had asked for, and the most actors that it may have.
    """
    args = op._ray_remote_args
    context = op.data_context
    most = math.inf
    cpus = args["num_cpus"]
    args["num_cpus"] = 0
    for pool in op.get_autoscaling_actor_pools():
        most = pool.max_size()
        _configure(pool, per_actor_resource_usage=pool.per_actor_resource_usage().copy(cpu=0))
    if cpus >= 2:  # Ray gives a task as many threads as it has reserved CPUs.
        setup = dict(args.get("runtime_env") or {})
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(int(cpus)))}
        args["runtime_env"] = setup | {"env_vars": threads | setup.get("env_vars", {})}
    # Ray 2.64 is to drop this function. Ray would then spread the tasks over all nodes.
    users_options = getattr(op, "_ray_remote_args_fn", None) or dict

    def options() -> dict[str, Any]:
        own = {**users_options(), "num_cpus": 0}
        given = args | own
        strategy = given.get("scheduling_strategy", context.scheduling_strategy)
        is_bound = context.execution_options.label_selector or any(map(given.get, _CONSTRAINTS))
        is_free = strategy in ("SPREAD", "DEFAULT") and not is_bound
        return own | cluster.next_node() if is_free else own

    op._ray_remote_args_fn = options
    return cpus, most


class _OpenInput(InputDataBuffer):
    """Feeds an operator without end. `poll` returns the arguments of the next task, if any."""

    def __init__(self, context: DataContext, poll: Callable[[], Sequence[Any] | None]) -> None:
        self._poll = poll
        self._refs: Sequence[Any] | None = None
        super().__init__(context, [])

    def has_execution_finished(self) -> bool:
        return False

    def has_next(self) -> bool:
        self._refs = self._refs or self._poll()
        return bool(self._refs)

    def _get_next_inner(self) -> RefBundle:
        entries = tuple(BlockEntry(ref, BlockMetadata(1, 0, None)) for ref in self._refs or ())
        self._refs = None
        return RefBundle(entries, None, owns_blocks=False)


def open_plan(
    poll: Callable[[], Sequence[Any] | None],
    fn: MapBlocks,
    set_up: Callable[[], None] | None,
    name: str,
    retries: int,
) -> Any:
    """Returns an operator that calls `fn` on each list of references that `poll` returns.

    With `set_up` it has a pool of actors, each of which calls that first.
    """
    context = DataContext.get_current().copy()
    context.execution_options = ExecutionOptions()
    # The user's settings for their own functions must not drop or repeat anything here.
    context.max_errored_blocks = 0
    context.retried_map_errors = False
    context.memory_usage_poll_interval_s = None
    # A task would otherwise wait for a step of the executor after every other block.
    context._max_num_blocks_in_streaming_gen_buffer = None  # type: ignore[assignment]
    pool = ActorPoolStrategy(size=1, max_tasks_in_flight_per_actor=1) if set_up else None
    return MapOperator.create(
        MapTransformer([_step(fn)], init_fn=set_up),
        _OpenInput(context, poll),
        context,
        name=name,
        compute_strategy=pool,
        ray_remote_args={"num_cpus": 0, "max_task_retries" if set_up else "max_retries": retries},
    )


def plan_of(dataset: Any, epoch: int | None) -> tuple[Any, Sequence[Any]]:
    """Returns the last operator and the callbacks of a Dataset from `with_own_context`."""
    if epoch is not None:
        # Seeded shuffles depend on this count of executions, which a new process starts at 0.
        dataset.context._execution_idx = epoch
    plan, callbacks = get_execution_plan(dataset._logical_plan)
    return plan.dag, callbacks


def pass_blocks_through(last: Any, fn: Callable[..., Iterator[Any]]) -> None:
    """Passes each task's output in a plan through `fn(operator_number, blocks, task_number)`."""
    for number, op in enumerate(last.post_order_iter()):
        # A map that follows a sort or a join runs in the last tasks of that.
        fused = getattr(op, "_fused_output_map_transformer", None)
        steps = op.get_map_transformer() if isinstance(op, MapOperator) else fused
        if steps:
            steps.add_transform_fns([_step(functools.partial(fn, number))])


def _step(fn: MapBlocks) -> BlockMapTransformFn:
    return BlockMapTransformFn(
        lambda blocks, task: fn(iter(blocks), task.task_idx), disable_block_shaping=True
    )


def quieted(dataset: Any) -> Any:
    """Has a Dataset and those made from it log only warnings, and show no progress bar."""
    dataset.set_name(_QUIET_NAME)
    dataset.context.enable_progress_bars = False
    return dataset


def with_own_context(dataset: Any) -> Any:
    """Returns a copy whose context can be changed. A Dataset shares its own with its parents."""
    return Dataset.copy(dataset, _deep_copy=True)


def users_code(dataset: Any) -> list[object]:
    """Returns the functions and classes that a Dataset's steps call, with their arguments."""
    names = "fn", "fn_args", "fn_kwargs", "fn_constructor_args", "fn_constructor_kwargs"
    steps = dataset._logical_plan.dag.post_order_iter()
    return [getattr(op, name, None) for op in steps for name in names]


def exchanges(dataset: Any) -> list[tuple[str, bool]]:
    """Returns the steps that hold all of a Dataset's rows, and whether each needs a free CPU."""
    kinds = (operators.AbstractAllToAll, operators.Join, operators.Zip)
    return [
        (op.name, not isinstance(op, operators.RandomizeBlocks))
        for op in dataset._logical_plan.dag.post_order_iter()
        if isinstance(op, kinds)
    ]
