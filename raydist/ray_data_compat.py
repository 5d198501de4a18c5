"""Every use of Ray Data's private names: its streaming executor, driven one step at a time.

A public `Dataset` lists all its tasks before it starts, gives each of them one stretch of blocks,
and ends its actors with its last row. Its executor's thread also takes a whole core while a
consumer is slow. So `Execution` runs the same executor and operators from the caller's loop.
"""

import collections
import contextlib
import dataclasses
import logging
import os
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import ray
from ray.data import ActorPoolStrategy, DataContext, ExecutionResources
from ray.data._internal import stats
from ray.data._internal.execution import streaming_executor
from ray.data._internal.execution.backpressure_policy import ConcurrencyCapBackpressurePolicy
from ray.data._internal.execution.interfaces import BlockEntry, RefBundle
from ray.data._internal.execution.metadata_fetcher import InlineMetadataFetcher
from ray.data._internal.execution.operators.input_data_buffer import InputDataBuffer
from ray.data._internal.execution.operators.map_operator import MapOperator
from ray.data._internal.execution.operators.map_transformer import (
    BlockMapTransformFn,
    MapTransformer,
)
from ray.data._internal.logical import operators
from ray.data._internal.logical.interfaces import LogicalPlan
from ray.data._internal.logical.optimizers import get_execution_plan
from ray.data.block import BlockMetadata
from ray.remote_function import RemoteFunction

THREAD_NAME = "raydist-data"
_MOST_STATS = 1000
_ENDING_SECS = 0.5
# Each running task may hold three blocks, whatever the budget.
_STREAM_BLOCK_BYTES = 32 << 20
# An operator that asks for more than these has to go where Ray finds it.
_CONSTRAINTS = ("num_gpus", "resources", "memory", "accelerator_type", "label_selector")


class Output(NamedTuple):
    """A block in the object store. `task` counts the tasks of its operator from 0."""

    ref: Any
    rows: int
    size: int
    task: int | None


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where an execution's tasks and actors go. They reserve no CPU, so nothing can starve them.

    Attributes:
        cpus: How many they may keep busy just now.
        next_node: Gives Ray's options for placing the next task or actor.
        resources: The cluster's.
    """

    cpus: Callable[[], int]
    next_node: Callable[[], dict[str, Any]]
    resources: Callable[[], dict[str, float]]
    has_dashboard: bool


@dataclasses.dataclass(frozen=True, eq=False)
class _Roots:
    """An execution's read tasks. Ray can make a lost block again only while they are held."""

    held: Any


class _Executor(streaming_executor.StreamingExecutor):
    """Has no thread of its own."""

    reports = True

    def start(self) -> None:
        pass

    def join(self, timeout: float | None = None) -> None:
        pass

    def _update_stats_metrics(self, state: str, force_update: bool = False) -> None:
        if self.reports:
            super()._update_stats_metrics(state, force_update)

    def __del__(self) -> None:
        """The default would call Ray after it is shut down."""


class _FixedCluster:
    """Stands in for the autoscaler, whose actor takes a second to start and would ask for nothing."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement

    def try_trigger_scaling(self) -> None:
        pass

    def on_executor_shutdown(self) -> None:
        pass

    def get_total_resources(self) -> Any:
        return ExecutionResources.from_resource_dict(self._placement.resources())


_starting = threading.local()
_create_autoscaler = vars(streaming_executor)["create_cluster_autoscaler"]
_submit = RemoteFunction._remote
_register = stats._StatsManager.register_dataset_to_stats_actor


def _autoscaler(*args: Any, **kwargs: Any) -> Any:
    placement = getattr(_starting, "placement", None)
    return _FixedCluster(placement) if placement else _create_autoscaler(*args, **kwargs)


def _register_for_dashboard(*args: Any, **kwargs: Any) -> None:
    placement = getattr(_starting, "placement", None)
    if placement is None or placement.has_dashboard:
        _register(*args, **kwargs)


def _submit_task(function: Any, *args: Any, **options: Any) -> Any:
    if getattr(_starting, "has_no_cpus", False):
        options["num_cpus"] = 0
    return _submit(function, *args, **options)


@contextlib.contextmanager
def tasks_without_cpus() -> Iterator[None]:
    """The tasks that this thread submits meanwhile reserve no CPU."""
    _starting.has_no_cpus = True
    try:
        yield
    finally:
        _starting.has_no_cpus = False


# All three act as before in the user's own threads.
RemoteFunction._remote = _submit_task  # type: ignore[method-assign]
vars(streaming_executor)["create_cluster_autoscaler"] = _autoscaler
stats._StatsManager.register_dataset_to_stats_actor = staticmethod(_register_for_dashboard)  # type: ignore[method-assign]
# Errors are raised to the user, so Ray Data's log of them stays in its files.
for _handler in logging.getLogger("ray.data").handlers:
    if _handler.name == "console":
        _handler.addFilter(lambda record: record.threadName != THREAD_NAME)


class Execution:
    """A running plan. One thread, named `THREAD_NAME`, must make it and call all its methods."""

    def __init__(
        self,
        last: Any,
        context: DataContext,
        name: str,
        placement: Placement,
        callbacks: Sequence[Any] = (),
    ) -> None:
        context.enable_progress_bars = context.print_on_execution_start = False
        # A pause is no stall, and raydist has limits of its own.
        context.execution_no_progress_timeout_s = -1
        self._last, self._placement, self._callbacks = last, placement, list(callbacks)
        self._most_cpus = context.execution_options.resource_limits.cpu
        maps = [op for op in last.post_order_iter() if isinstance(op, MapOperator)]
        self._limits = {op: self._reserve_no_cpu(op) for op in maps}
        self._executor: Any = _Executor(context, f"{name}_{uuid.uuid4().hex[:8]}")
        self._executor.reports = placement.has_dashboard
        self._executor._metadata_fetcher = InlineMetadataFetcher()
        _starting.placement = placement
        # Dropping it would end the execution.
        self._outputs = self._executor.execute(last, callbacks=self._callbacks)
        sources = (op for op in last.post_order_iter() if isinstance(op, InputDataBuffer))
        self.roots = _Roots([op._input_data for op in sources])
        self.is_done = False

    @classmethod
    def of(
        cls, dataset: Any, placement: Placement, epoch: int | None, store_bytes: int
    ) -> "Execution":
        """Runs a Dataset in order. An `epoch` has `store_bytes` for blocks that are on their way."""
        context = dataset.context.copy()
        options = context.execution_options
        options.preserve_order = True
        if epoch is not None:
            # Seeded shuffles draw anew for each count, which a new process would begin again.
            context._execution_idx = epoch
            limit = min(options.resource_limits.object_store_memory, store_bytes)
            options.resource_limits = options.resource_limits.copy(object_store_memory=limit)
            largest = context.target_max_block_size
            context.target_max_block_size = largest and min(largest, _STREAM_BLOCK_BYTES)
        plan, callbacks = get_execution_plan(LogicalPlan(dataset._logical_plan.dag, context))
        return cls(plan.dag, context, dataset.name or "dataset", placement, callbacks)

    def step(self) -> list[Output]:
        """Waits a tenth of a second at most for running tasks, and starts those that may start."""
        self._follow_cluster()
        topology = self._executor._topology
        self.is_done = not self._executor._scheduling_loop_step(topology)
        for callback in self._callbacks:
            callback.on_execution_step(self._executor)
        state, found = topology[self._last], []
        while state.output_queue.has_next():
            for entry in state.get_output_blocking(None).blocks:
                about = entry.metadata
                task = about.exec_stats.task_idx if about.exec_stats else None
                found.append(Output(entry.ref, about.num_rows, about.size_bytes, task))
        for op in self._limits:
            # A record for each block would fill the driver in a long job.
            del op._output_blocks_stats[:-_MOST_STATS]
        return found

    @property
    def is_busy(self) -> bool:
        return any(op.num_active_tasks() for op in self._executor._topology)

    def close(self, *, kill: bool) -> None:
        """Cancels only the tasks that don't end by themselves in a moment.

        Ray aborts the caller's process if a task is cancelled while its reply is being handled.
        """
        ops = (op for op in self._limits if not op.get_autoscaling_actor_pools())
        tasks = {
            task.get_waitable().completed(): task for op in ops for task in op._data_tasks.values()
        }
        ended, _ = ray.wait(
            list(tasks), num_returns=len(tasks) or 1, timeout=_ENDING_SECS, fetch_local=False
        )
        for ref in ended:
            tasks[ref]._cancel = lambda force: None  # type: ignore[method-assign]
        self._executor.shutdown(force=kill)

    def abandon(self) -> None:
        """For when Ray is gone."""
        self._executor._shutdown = True

    def _reserve_no_cpu(self, op: Any) -> tuple[float, Any]:
        """Returns the CPUs that each task or actor has asked for, and how many there may be."""
        args, users = op._ray_remote_args, op._ray_remote_args_fn or dict
        cpus, args["num_cpus"] = args["num_cpus"], 0
        pools = op.get_autoscaling_actor_pools()
        for pool in pools:
            usage = pool._config.per_actor_resource_usage.copy(cpu=0)
            pool._config = dataclasses.replace(pool._config, per_actor_resource_usage=usage)

        def dynamic() -> dict[str, Any]:
            given, context = {**args, **users(), "num_cpus": 0}, op.data_context
            if cpus >= 2:  # Ray gives a task as many threads as it has reserved CPUs.
                setup = dict(given.get("runtime_env") or {})
                threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(int(cpus)))}
                given["runtime_env"] = setup | {"env_vars": threads | setup.get("env_vars", {})}
            strategy = given.get("scheduling_strategy", context.scheduling_strategy)
            is_free = strategy in ("SPREAD", "DEFAULT")
            is_free &= not context.execution_options.label_selector
            if is_free and not any(map(given.get, _CONSTRAINTS)):
                given |= self._placement.next_node()
            given.pop("max_calls", None)
            return given

        op._ray_remote_args_fn = dynamic
        return cpus, pools[0].max_size() if pools else op.get_max_concurrency_limit() or float(
            "inf"
        )

    def _follow_cluster(self) -> None:
        """Each operator gets as many tasks or actors as the spare CPUs would hold."""
        policies = self._executor._backpressure_policies
        caps = [each for each in policies if isinstance(each, ConcurrencyCapBackpressurePolicy)]
        spare = min(self._placement.cpus(), self._most_cpus)
        for op, (cpus, most) in self._limits.items():
            count = min(max(int(spare / cpus), 1), most) if cpus else most
            if pools := op.get_autoscaling_actor_pools():
                config = pools[0]._config
                least = max(config.min_size, config.initial_size)
                pools[0]._config = dataclasses.replace(config, max_size=max(count, least))
            else:
                for policy in caps:
                    policy._concurrency_caps[op] = count


class _Queue(InputDataBuffer):
    """An input that never ends, and is added to while the execution runs."""

    def __init__(self, context: DataContext) -> None:
        self.bundles: collections.deque[RefBundle] = collections.deque()
        super().__init__(context, [])

    def has_next(self) -> bool:
        return bool(self.bundles)

    def has_execution_finished(self) -> bool:
        return False

    def _get_next_inner(self) -> RefBundle:
        return self.bundles.popleft()


class OpenExecution(Execution):
    """One operator that calls `fn` for each list of objects that is added, in tasks or in actors.

    Args:
        fn: Takes an iterator over the objects, and yields Arrow tables.
        set_up: If given, `fn` runs in a pool of actors, each of which calls this first.
    """

    def __init__(
        self,
        fn: Callable[[Iterator[Any]], Iterator[Any]],
        set_up: Callable[[], None] | None,
        name: str,
        placement: Placement,
        retries: int,
    ) -> None:
        context = DataContext.get_current().copy()
        context.execution_options = ray.data.ExecutionOptions()
        # The user's settings for their own functions must not drop or repeat anything here.
        context.max_errored_blocks, context.retried_map_errors = 0, False
        context.memory_usage_poll_interval_s = None
        context._max_num_blocks_in_streaming_gen_buffer = None  # type: ignore[assignment]
        self._queue = _Queue(context)
        step = BlockMapTransformFn(lambda blocks, _: fn(iter(blocks)), disable_block_shaping=True)
        pool = ActorPoolStrategy(size=1, max_tasks_in_flight_per_actor=1) if set_up else None
        last = MapOperator.create(
            MapTransformer([step], init_fn=set_up),
            self._queue,
            context,
            name=name,
            compute_strategy=pool,
            ray_remote_args={"max_task_retries" if set_up else "max_retries": retries},
        )
        super().__init__(last, context, name, placement)
        if not set_up:
            # The caller limits the tasks, and may have given up on some that still count here.
            self._limits[last] = 0, float("inf")

    def add(self, objects: Sequence[tuple[Any, int]]) -> None:
        """References and their sizes. Tasks are numbered in the order of these calls."""
        entries = [BlockEntry(ref, BlockMetadata(1, size, None)) for ref, size in objects]
        self._queue.bundles.append(RefBundle(tuple(entries), None, owns_blocks=False))

    def pool_size(self) -> int:
        return int(self._last.get_autoscaling_actor_pools()[0].min_size())

    def grow_pool(self) -> None:
        """Doubles it, up to the spare CPUs, unless some actors are still starting."""
        (pool,) = self._last.get_autoscaling_actor_pools()
        size = min(2 * pool.min_size(), self._placement.cpus())
        if size > pool.min_size() and not pool.num_pending_actors():
            sizes = dict.fromkeys(["min_size", "max_size", "initial_size"], size)
            pool._config = dataclasses.replace(pool._config, **sizes)


def with_own_context(dataset: Any) -> Any:
    """A copy whose context can be changed. A Dataset shares its own with those that it was made from."""
    return ray.data.Dataset.copy(dataset, _deep_copy=True)


def users_code(dataset: Any) -> list[object]:
    """The functions and classes that a Dataset's steps call, with their arguments."""
    names = "fn", "fn_args", "fn_kwargs", "fn_constructor_args", "fn_constructor_kwargs"
    steps = dataset._logical_plan.dag.post_order_iter()
    return [getattr(op, name, None) for op in steps for name in names]


def exchanges(dataset: Any) -> list[tuple[str, bool]]:
    """The Dataset's steps that hold all its rows at once, and whether each needs a free CPU."""
    kinds = (operators.AbstractAllToAll, operators.Join, operators.Zip)
    return [
        (op.name, not isinstance(op, operators.RandomizeBlocks))
        for op in dataset._logical_plan.dag.post_order_iter()
        if isinstance(op, kinds)
    ]
