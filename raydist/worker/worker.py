"""A worker: it hosts an engine, and stages the next shard while this one is computed."""

import contextlib
import dataclasses
import socket
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal

from raydist.checkpoint import warm
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import Arrays, Checksums, ReplicaValues, State
from raydist.data.schema import Shard, Slices
from raydist.data.tasks import Handle
from raydist.messages import (
    HookCall,
    HookReply,
    InputFn,
    ModelFactory,
    ModelInfo,
    PipelineInfo,
    Pulled,
    RunRequest,
    RunResult,
    UserCode,
    WorkerConfig,
    Write,
)
from raydist.worker.hooks import WorkerHooks

if TYPE_CHECKING:
    from raydist.engine.comm.replicas import Replicas
    from raydist.engine.engine import Engine, Staged
    from raydist.engine.inputs.pipeline import Pipeline
    from raydist.engine.state.model_state import ModelState

RunRows = dict[str, Handle | None] | tuple[str, Slices]
"""Shards by key, or a pipeline's name and how to slice what was last pulled from it."""


@dataclasses.dataclass(frozen=True)
class WorkerSnapshot:
    """One worker's part of a snapshot. Only the chief gives the mirrored `state`."""

    state: State | None
    copies: list[ReplicaValues]
    hooks: list[Any]
    checksums: tuple[Checksums, Checksums]


class Worker:
    """The same in a Ray actor as in the driver's process. TensorFlow loads on `join`."""

    _replicas: "Replicas"
    _engine: "Engine"

    def __init__(self) -> None:
        self._awaits_rows = False
        self._stager = ThreadPoolExecutor(1, "raydist-stage")
        # Apart for training and evaluation, so that evaluating doesn't evict the training rows.
        self._staged: dict[bool, dict[str, Future[Staged]]] = {True: {}, False: {}}
        self._pipelines: dict[str, Pipeline] = {}
        self._pulling: dict[str, Future[tuple[Any, Pulled]]] = {}
        self._pulled: dict[str, Any] = {}

    def join(self, config: WorkerConfig | None, listener: socket.socket | None = None) -> None:
        """With no seat there is no strategy."""
        from raydist.engine.comm import joining, replicas

        self._rank = config.rank if config else 0
        self._replicas = joining.join(config, listener) if config else replicas.Replicas()

    def devices(self) -> int:
        return self._replicas.local

    def time_sum(self, size: int, times: int) -> float:
        """The seconds that summing so many bytes over all workers takes."""
        from raydist.engine.comm import gradients

        return gradients.time_sum(self._replicas, size, times)

    def build(self, factory: ModelFactory, example: Shard | str, training: bool) -> dict[str, str]:
        """`example` is some rows, or the name of a pipeline. Returns what must match the others'."""
        from raydist.engine.engine import Engine

        rows = self._pipelines[example] if isinstance(example, str) else example
        self._staged = {True: {}, False: {}}
        self._engine = Engine(factory, self._replicas, rows, training=training)
        self._hosted = WorkerHooks(self._engine, self._rank)
        return self._engine.blueprint()

    def dry_run(self, find_limits: bool) -> ModelInfo:
        hooks, scaffold = self._hosted.describe()
        built = self._engine.rehearse(find_limits=find_limits)
        return dataclasses.replace(built, hooks=hooks, scaffold=scaffold)

    def check_example(self, example: Shard) -> None:
        self._engine.try_on(example)

    @property
    def phase(self) -> str:
        """What a long call is busy with. Another thread may ask."""
        is_compiling = hasattr(self, "_engine") and self._engine.is_compiling
        return "compiling" if is_compiling else "input" if self._awaits_rows else "working"

    def open_pipeline(self, name: str, source: InputFn) -> PipelineInfo:
        from raydist.engine.inputs.pipeline import Pipeline

        self._pipelines[name] = Pipeline(source, self._replicas)
        return self._pipelines[name].info

    def start_pipeline(self, name: str, epoch: int, skip: int, count: int) -> None:
        """Begins an epoch, and pulls its first `count` batches."""
        pipeline = self._pipelines[name]
        if name in self._pulling:
            futures.wait([self._pulling[name]])
        pipeline.start(epoch, skip)
        # In this thread, so that it is never traced at the same time as a step.
        self._pulling[name] = Future()
        self._pulling[name].set_result(pipeline.pull(count))

    def pull(self, name: str, next_count: int) -> Pulled:
        """Takes the batches that were pulled meanwhile into use, and starts on the next."""
        with self._awaiting_rows():
            self._pulled[name], pulled = self._pulling[name].result()
        self._pulling[name] = self._stager.submit(self._pipelines[name].pull, next_count)
        return pulled

    def run(self, order: RunRequest, rows: RunRows) -> RunResult:
        started = time.monotonic()
        if isinstance(rows, dict):
            staged = self._stage(order.training, rows)
        else:
            staged = self._engine.stage_pulled(
                self._pipelines[rows[0]], self._pulled[rows[0]], rows[1]
            )
        waited = time.monotonic() - started
        report = self._engine.run(order, staged)
        if self._rank:
            report = dataclasses.replace(report, values={}, metrics={})
        return dataclasses.replace(report, waited=waited, seconds=time.monotonic() - started)

    def _stage(self, training: bool, shards: dict[str, Handle | None]) -> "Staged":
        """The first of `shards`. The others are staged meanwhile. One that came before is `None`."""
        before = self._staged[training]

        def stage(handle: Handle | None) -> "Staged":
            assert handle is not None
            return self._engine.stage(handle.get())

        self._staged[training] = staged = {
            key: before.get(key) or self._stager.submit(stage, handle)
            for key, handle in shards.items()
        }
        del before
        with self._awaiting_rows():
            return next(iter(staged.values())).result()

    def snapshot(self, check: bool) -> WorkerSnapshot:
        holdings = self._engine.holdings
        state = holdings.snapshot() if self._rank == 0 else None
        return WorkerSnapshot(
            state,
            holdings.state_dict(),
            self._hosted.states(),
            holdings.checksums() if check and self._replicas.count > 1 else ({}, {}),
        )

    def restore(self, state: State, hook_states: Sequence[Sequence[object]]) -> list[str]:
        """Returns what the user should know about changes to `model_fn`."""
        with self._assigning() as own:
            notes = own.restore(state)
        self._hosted.set_states(hook_states)
        return notes

    def state_dict(self, keys: Sequence[str] | None = None) -> list[ReplicaValues]:
        """Each local replica's value of these variables, by default of the replica-local ones."""
        return self._engine.holdings.state_dict(keys)

    def load_state_dict(self, values: Arrays) -> None:
        with self._assigning() as own:
            own.load_state_dict(values)

    def load_weights(self, state: State, slots: Literal["none", "averages", "all"]) -> None:
        """The weights of `state`, and some of its optimizers' `slots`."""
        with self._assigning() as own:
            if slots == "all":
                own.load_chiefs(state)
            else:
                own.load_weights(state, slots == "averages")

    def get_variable(self, name: str) -> ReplicaValues:
        """By the name that hooks use."""
        return self._engine.holdings.get(name)

    def set_variable(self, name: str, value: object) -> None:
        with self._assigning() as own:
            own.set(name, value)

    def learning_rates(self) -> dict[str, float]:
        return self._engine.holdings.rates()

    def checksums(self) -> tuple[Checksums, Checksums]:
        return self._engine.holdings.checksums()

    def restart_optimizers(self, before: Checksums) -> None:
        with self._assigning() as own:
            own.restart_optimizers(before)

    def warm_start_targets(self) -> dict[str, warm.Wanted]:
        return self._engine.holdings.wanted()

    def repeat_writes(self, writes: Sequence[Write]) -> None:
        with self._assigning() as own:
            own.repeat(writes)

    def begin_evaluation(self, state: State | None) -> None:
        with self._assigning() as own:
            own.begin_evaluation(state)

    def end_evaluation(self) -> None:
        self._staged[False] = {}
        with self._assigning() as own:
            own.end_evaluation()

    def call_hook(self, call: HookCall) -> HookReply:
        return self._hosted.call(call)

    def end_hooks(self, call: HookCall) -> None:
        self._hosted.end_after_error(call)

    def start_profile(self) -> None:
        from raydist.engine.profiler import Profiler

        self._profiler = Profiler()

    def stop_profile(self) -> bytes:
        return self._profiler.stop()

    def export(
        self, factory: ModelFactory, record: Record, state: State, signatures: UserCode
    ) -> dict[str, bytes]:
        """The files of a SavedModel that has each of the chief's replicas' variables."""
        from raydist.engine import export

        return export.per_replica(factory, record, state, signatures.value, self._replicas)

    @contextlib.contextmanager
    def _assigning(self) -> Iterator["ModelState"]:
        yield self._engine.holdings
        self._engine.refresh()

    @contextlib.contextmanager
    def _awaiting_rows(self) -> Iterator[None]:
        self._awaits_rows = True
        try:
            yield
        finally:
            self._awaits_rows = False
