"""A worker: it hosts an engine, and stages the next shard while this one is computed."""

import contextlib
import dataclasses
import socket
import time
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from raydist.checkpoint.record import Record
from raydist.checkpoint.state import Copies, State
from raydist.cluster.hosted import Hosted
from raydist.data.layout import Cuts, Shard
from raydist.data.tasks import Handle
from raydist.messages import (
    Built,
    Call,
    InputFn,
    PipelineInfo,
    Pulled,
    Recipe,
    Reply,
    Report,
    Run,
    Sealable,
    Seat,
)

if TYPE_CHECKING:
    from raydist.engine.engine import Engine, Staged
    from raydist.engine.pipeline import Pipeline
    from raydist.engine.replicas import Replicas


@dataclasses.dataclass(frozen=True)
class Piece:
    """One worker's part of a snapshot. Only the chief gives the mirrored `state`."""

    state: State | None
    copies: list[Copies]
    hooks: list[Any]
    checksums: tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]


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

    def join(self, seat: Seat | None, listener: socket.socket | None = None) -> None:
        """With no seat there is no strategy."""
        from raydist.engine import joining, replicas

        self._rank = seat.rank if seat else 0
        self._replicas = joining.join(seat, listener) if seat else replicas.Replicas()

    def devices(self) -> int:
        return self._replicas.local

    def time_sum(self, size: int, times: int) -> float:
        """The seconds that summing so many bytes over all workers takes."""
        from raydist.engine import gradients

        return gradients.time_sum(self._replicas, size, times)

    def build(self, recipe: Recipe, example: Shard | str, training: bool) -> dict[str, str]:
        """`example` is some rows, or the name of a pipeline. Returns what must match the others'."""
        from raydist.engine.engine import Engine

        rows = self._pipelines[example] if isinstance(example, str) else example
        self._staged = {True: {}, False: {}}
        self._engine = Engine(recipe, self._replicas, rows, training=training)
        self._hosted = Hosted(self._engine, self._rank)
        return self._engine.blueprint()

    def rehearse(self, find_limits: bool) -> Built:
        hooks, scaffold = self._hosted.describe()
        built = self._engine.rehearse(find_limits=find_limits)
        return dataclasses.replace(built, hooks=hooks, scaffold=scaffold)

    def try_on(self, example: Shard) -> None:
        self._engine.try_on(example)

    @property
    def phase(self) -> str:
        """What a long call is busy with. Another thread may ask."""
        is_compiling = hasattr(self, "_engine") and self._engine.is_compiling
        return "compiling" if is_compiling else "input" if self._awaits_rows else "working"

    def open_pipeline(self, name: str, source: InputFn) -> PipelineInfo:
        from raydist.engine.pipeline import Pipeline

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

    def run(self, order: Run, rows: dict[str, Handle | None] | tuple[str, Cuts]) -> Report:
        """`rows` are shards, or a pipeline's name and how to cut what was last pulled from it."""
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

    def snapshot(self, check: bool) -> Piece:
        holdings = self._engine.holdings
        state = holdings.snapshot() if self._rank == 0 else None
        return Piece(
            state,
            holdings.copies(),
            self._hosted.states(),
            holdings.checksums() if check and self._replicas.count > 1 else ({}, {}),
        )

    def holdings(self, method: str, *args: Any) -> Any:
        """Calls a method of the engine's `Holdings`."""
        result = getattr(self._engine.holdings, method)(*args)
        self._engine.refresh()
        return result

    def call_hook(self, call: Call) -> Reply:
        return self._hosted.call(call)

    def end_hooks(self, call: Call) -> None:
        self._hosted.end_after_error(call)

    def set_hook_states(self, by_hook: list[list[Any]]) -> None:
        self._hosted.set_states(by_hook)

    def end_evaluation(self) -> None:
        self._staged[False] = {}
        self.holdings("end_evaluation")

    def start_profile(self) -> None:
        from raydist.engine.profiler import Profiler

        self._profiler = Profiler()

    def stop_profile(self) -> bytes:
        return self._profiler.stop()

    def export(
        self, recipe: Recipe, record: Record, state: State, signatures: Sealable
    ) -> dict[str, bytes]:
        """The files of a SavedModel that has each of the chief's replicas' variables."""
        from raydist.engine import export

        return export.per_replica(recipe, record, state, signatures.value, self._replicas)

    @contextlib.contextmanager
    def _awaiting_rows(self) -> Iterator[None]:
        self._awaits_rows = True
        try:
            yield
        finally:
            self._awaits_rows = False
