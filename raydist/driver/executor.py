"""A Trainer's workers, which live from one call to the next, and what is asked of all of them."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from raydist import checks
from raydist.checkpoint import state as states
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.cluster.group import LocalPool, WorkerGroup, WorkerPool
from raydist.cluster.request import Request
from raydist.config import Recovery
from raydist.data import sources
from raydist.data.dataset import ColumnDataset
from raydist.data.iterator import RunInput
from raydist.data.options import InputOptions
from raydist.data.sharding import Topology
from raydist.data.source import KnownSchema
from raydist.data.tasks import Tasks, ThreadTasks
from raydist.driver import drift
from raydist.driver.feeds import Feeds
from raydist.driver.health import Stragglers
from raydist.driver.pipelines import PipelineSupply
from raydist.driver.schedule import Pacer
from raydist.driver.supply import ColumnSupply, Supply
from raydist.errors import ConfigError, ModelError, WorkerLostError
from raydist.log import logger
from raydist.messages import (
    HookCall,
    HookReply,
    InputFn,
    ModelFactory,
    ModelInfo,
    RunRequest,
    RunResult,
)
from raydist.worker.worker import Worker


class Executor:
    """Starts workers when they are first needed.

    Attributes:
        holds: The checkpoint whose training state the workers hold, if there is one.
        most: How many workers the next group may have, if fewer than were asked for.
    """

    def __init__(
        self, factory: ModelFactory, request: Request | None, params: Any, recovery: Recovery
    ) -> None:
        self.factory, self.request, self.recovery = factory, request, recovery
        self._params = params
        self._pool: WorkerPool | None = None
        self._group: WorkerGroup | None = None
        self._built: ModelInfo | None = None
        self._feeds = Feeds()
        self._said: set[str] = set()
        # The sizes of group on which the model has been searched for limits.
        self._probed: set[int] = set()
        self._dealt: dict[bool, set[str]] = {}
        self._in_use = self._can_train = self._is_set_up = False
        self.holds: str | None = None
        self.most: int | None = None

    @property
    def group(self) -> WorkerGroup:
        if self._group is None:
            self._pool = self._pool or start_pool(self.request, self.recovery)
            self._group = self._pool.start(self.most)
            self._stragglers = Stragglers()
        return self._group

    @property
    def built(self) -> ModelInfo:
        assert self._built is not None
        return self._built

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """After any exception the workers may be out of step or stuck, so they are ended."""
        if self._in_use:
            raise ConfigError(
                "This Trainer is in the middle of another call. From a hook, use context.evaluate."
            )
        self._in_use = True
        try:
            yield
        except BaseException:
            self.close()
            raise
        finally:
            self._in_use, self.most = False, None
            self._feeds.end_call()

    def check(self, input: InputOptions) -> None:
        if not isinstance(input, InputOptions):
            raise ConfigError(f"input must be a raydist.Input; got a {type(input).__name__}.")
        if input.batch_size is None and not callable(input.source):
            raise ConfigError(
                "The Input needs a batch_size: the rows of one step, over all workers."
            )
        request = self.request
        varies = (
            request
            and request.workers > 1
            and (request.least < request.workers or self.factory.config.stagger)
        )
        if varies and (callable(input.source) or input.shard in ("file", "off")):
            kind = "an input_fn" if callable(input.source) else f"shard={input.shard!r}"
            raise ConfigError(
                f"With {kind} the order of rows depends on the worker count, so the group can't be "
                "elastic or staggered. Give a fixed num_workers, and no stagger."
            )

    def input_fn(self, input: InputOptions, record: Record, *, training: bool) -> InputFn:
        config = self.factory.config
        return InputFn(
            input.source,
            self._params,
            input.shard,
            config.seed,
            config.prefetch_to_device,
            record.global_seed,
            record.reseeded_epoch if training else None,
        )

    def open(
        self, input: InputOptions, record: Record, *, training: bool, may_release: bool = True
    ) -> Supply:
        """Opens `input` and has the workers starting, in the order that fails or finishes soonest."""
        self.check(input)
        if callable(input.source):
            return PipelineSupply(
                self.input_fn(input, record, training=training),
                self.group,
                self._topology(len(self.group.workers)),
                self.warn_once,
                training=training,
            )
        open_feed = functools.partial(self._open_feed, input, may_release)
        feed = self._feeds.get(input, record, open_feed, training=training)
        feed.recut(self._topology(len(self.group.workers)))
        read_as_text = functools.partial(self._feeds.read_as_text, input)
        return ColumnSupply(feed, record, self.recovery.stall_secs, read_as_text)

    def _open_feed(
        self, input: InputOptions, may_release: bool, known: KnownSchema
    ) -> tuple[ColumnDataset, sources.Stamp]:
        tasks = functools.cache(
            ray_tasks if self.request or sources.is_dataset(input) else ThreadTasks
        )
        survey = sources.survey(input, tasks, known=known)
        if sources.is_lazy_dataset(input):
            self.make_room_for_data(may_release=may_release, then_start=True)
        elif survey.is_slow:
            _ = self.group
        cut = self._topology(self.request.workers if self.request else 1)
        assert input.batch_size
        feed = ColumnDataset(
            input,
            survey.open(),
            tasks,
            batch_size=input.batch_size,
            seed=self.factory.config.seed,
            cut=cut,
        )
        return feed, survey.stamp

    def free_gpus(self) -> int:
        """For predictors. Returns how many each may take."""
        if not (self.request and self.request.accelerator == "GPU"):
            return 0
        self._release()
        return 1

    def make_room_for_data(self, *, may_release: bool, then_start: bool) -> None:
        if self.request is None:
            return
        from raydist import runtime
        from raydist.cluster import placement

        runtime.connect()
        if placement.leaves_room_for_data(None if self._pool or not then_start else self.request):
            _ = then_start and self.group
        elif self._pool and may_release:
            logger.info("the workers hold the CPUs that the Dataset needs, so they give way to it")
            self._release()
        elif self._pool and not placement.leaves_room_for_data(None, cpus=1):
            raise ConfigError(
                "The workers hold all the cluster's CPUs, so this Dataset could never run. "
                "Call its materialize() before training."
            )

    def build(self, supply: Supply, *, training: bool) -> ModelInfo:
        if self._built is None or (training and not self._can_train):
            self.forget_model()
            _check_alike(self.group.call(Worker.build, self.factory, supply.example, training))
            size = len(self.group.workers)
            built: ModelInfo = self.group.call(Worker.dry_run, size not in self._probed)[0]
            self._probed.add(size)
            for limit in built.limits:
                self.warn_once(f"the result depends on how batches are cut: {limit}")
            self._built, self._can_train = built, training
        elif not isinstance(supply.example, str):
            self.group.call(Worker.check_example, supply.example)
        columns, doubts = supply.report(self._built.features)
        if columns and columns not in self._said:
            self._said.add(columns)
            logger.info("%s", columns)
        for doubt in doubts:
            self.warn_once(doubt)
        return self._built

    def pacer(self) -> Pacer:
        return Pacer(self.built.steps_per_run, len(self.group.workers), self.recovery.stall_secs)

    def set_up(self, call: HookCall) -> None:
        """Calls `local_init_fn` on workers that haven't had that yet."""
        if not self._is_set_up and "local_init_fn" in self.built.scaffold:
            self.call_users(dataclasses.replace(call, event="local_init_fn"), chief_only=False)
        self._is_set_up = True

    def forget_model(self) -> None:
        """The next `build` calls `model_fn` again."""
        self._built = self.holds = None
        self._is_set_up = False
        self._dealt.clear()

    def run(self, work: RunInput, *, training: bool, step: int, reset_metrics: bool) -> RunResult:
        order = RunRequest(
            training, work.offset, len(work.sizes), step, reset_metrics, work.batch_size
        )
        rows = {worker.rank: work.rows(worker.rank) for worker in self.group.workers}
        if isinstance(rows[0], dict):
            # Handing a shard over is most of what a run costs the driver, so it is done once.
            held, self._dealt[training] = self._dealt.get(training, set()), set(rows[0])
            rows = {
                rank: {key: None if key in held else shard for key, shard in own.items()}
                for rank, own in rows.items()
            }
        reports = self.group.run(order, list(rows.values()))
        for note in sorted({note for report in reports for note in report.notes}):
            self.warn_once(note)
        if training and (
            slow := self._stragglers.observe([(each.seconds, each.reducing) for each in reports])
        ):
            worker = self.group.workers[slow[0]]
            logger.warning(
                "worker %d (pid %d on %s) is steadily slower: "
                "its part of a step takes %.1f times as long as the others'",
                worker.rank,
                worker.pid,
                worker.node,
                slow[1],
            )
        return dataclasses.replace(
            reports[0],
            waited=max(each.waited for each in reports),
            seconds=max(each.seconds for each in reports),
            # The slowest worker waits for nobody, so its time is what the sums themselves take.
            reducing=min(each.reducing for each in reports),
        )

    def get(self, name: str) -> Any:
        by_worker = [[each] for each in self.group.call(Worker.get_variable, name)]
        return states.aggregate(states.joined(by_worker)[0])[()]

    def call_users(self, call: HookCall, *, chief_only: bool) -> list[HookReply]:
        """Calls a hook or the scaffold on workers. What the chief alone writes, the others repeat."""
        totals = {
            each.key: states.aggregate(each)
            for each in states.joined(self.group.call(Worker.state_dict))
        }
        call = dataclasses.replace(call, totals=totals)
        if not chief_only:
            return self.group.call(Worker.call_hook, call)
        replies = self.group.call_on([0], Worker.call_hook, call)
        if replies[0].writes:
            others = range(1, len(self.group.workers))
            self.group.call_on(others, Worker.repeat_writes, replies[0].writes)
        return replies

    def snapshot(self, *, check: bool = True) -> tuple[State, list[list[Any]]]:
        """The variables, and each worker hook's state by rank. Replicas that have drifted are lost."""
        pieces = self.group.call(Worker.snapshot, check)
        drift.check(self.group, [each.checksums[0] for each in pieces], self.warn_once)
        for key in drift.differing([each.checksums[1] for each in pieces]):
            self.warn_once(
                f"replicas hold different values of {key.partition(':')[2]!r}, and the first one's "
                "is saved. Each writes to it from its own rows: give it an aggregation, "
                "'mean', 'sum' or 'only_first_replica'"
            )
        assert pieces[0].state
        state = states.with_copies(pieces[0].state, states.joined([each.copies for each in pieces]))
        return state, [list(each) for each in zip(*(piece.hooks for piece in pieces), strict=True)]

    def change_wanted(self) -> str | None:
        """Between runs: why the group should be replaced, if it should."""
        return self._pool.tend(self.group, self.most) if self._pool else None

    def replace(self, cause: WorkerLostError | None = None) -> None:
        """Ends the group. The next use starts another on the resources that are left."""
        group, self._group = self._group, None
        self.forget_model()
        if group:
            group.close()
        if cause and cause.of_input:
            self._feeds.clear()

    def end_hooks(self, call: HookCall) -> None:
        if self._group and self._built:
            self._group.end_hooks(call)

    def warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning("%s", text)

    def close(self) -> None:
        self._feeds.clear()
        self._release()

    def _topology(self, workers: int) -> Topology:
        devices = self.request.devices if self.request else 1
        if self._group and self.request and self.request.accelerator == "TPU":
            devices = self._group.call(Worker.devices)[0]
        return Topology(workers, devices, self.factory.config.accumulate)

    def _release(self) -> None:
        self.replace()
        pool, self._pool = self._pool, None
        if pool:
            pool.close()


def start_pool(request: Request | None, recovery: Recovery) -> WorkerPool:
    if request is None:
        return LocalPool()
    from raydist.cluster.pool import ActorPool

    return ActorPool(request, recovery)


def ray_tasks() -> Tasks:
    from raydist import runtime
    from raydist.data.ray_tasks import RayTasks

    runtime.connect()
    return RayTasks()


def _check_alike(blueprints: Sequence[dict[str, str]]) -> None:
    chiefs = blueprints[0]
    for rank, own in enumerate(blueprints):
        differences = [
            f"{name} is {own.get(name, 'missing')} there and {chiefs.get(name, 'missing')} on the chief"
            for name in {**chiefs, **own}
            if own.get(name) != chiefs.get(name)
        ]
        if differences:
            raise ModelError(
                f"model_fn built another model on worker {rank}: {checks.listed(differences, 3)}. Make it "
                "the same everywhere: sort sets and file lists, and pass vocabularies in params."
            )
