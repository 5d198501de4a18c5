"""A worker: it hosts an engine, and stages the next shard while this one is computed."""

import dataclasses
import time
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from raydist.checkpoint.state import State
from raydist.data.layout import Cuts, Shard
from raydist.data.tasks import Handle
from raydist.messages import Built, InputFn, PipelineInfo, Pulled, Recipe, Report, Run, Seat

if TYPE_CHECKING:
    from raydist.engine.engine import Engine, Staged
    from raydist.engine.pipeline import Pipeline
    from raydist.engine.replicas import Replicas


class Worker:
    """The same in a Ray actor as in the driver's process. TensorFlow loads on `join`."""

    _replicas: "Replicas"
    _engine: "Engine"

    def __init__(self) -> None:
        self._stager = ThreadPoolExecutor(1, "raydist-stage")
        # Apart for training and evaluation, so that evaluating doesn't evict the training rows.
        self._staged: dict[bool, dict[str, Future[Staged]]] = {True: {}, False: {}}
        self._pipelines: dict[str, Pipeline] = {}
        self._pulling: dict[str, Future[tuple[Any, Pulled]]] = {}
        self._pulled: dict[str, Any] = {}

    def join(self, seat: Seat | None) -> None:
        """With no seat there is no strategy."""
        from raydist.engine import replicas

        self._replicas = replicas.join(seat) if seat else replicas.Replicas()

    def build(self, recipe: Recipe, example: Shard | str, training: bool) -> Built:
        """`example` is some rows, or the name of a pipeline."""
        from raydist.engine.engine import Engine

        rows = self._pipelines[example] if isinstance(example, str) else example
        self._engine = Engine(recipe, self._replicas, rows, training=training)
        return self._engine.built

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
        self._pulled[name], pulled = self._pulling[name].result()
        self._pulling[name] = self._stager.submit(self._pipelines[name].pull, next_count)
        return pulled

    def run(self, order: Run, rows: dict[str, Handle] | tuple[str, Cuts]) -> Report:
        """`rows` are shards, or a pipeline's name and how to cut what was last pulled from it."""
        started = time.monotonic()
        if isinstance(rows, dict):
            staged = self._stage(order.training, rows)
        else:
            staged = self._engine.stage_pulled(
                self._pipelines[rows[0]], self._pulled[rows[0]], rows[1]
            )
        waited = time.monotonic() - started
        return dataclasses.replace(self._engine.run(order, staged), waited=waited)

    def _stage(self, training: bool, shards: dict[str, Handle]) -> "Staged":
        """The first of `shards`. The others come next, and are staged meanwhile."""
        before, stage = self._staged[training], self._engine.stage
        self._staged[training] = staged = {
            key: before.get(key) or self._stager.submit(lambda each: stage(each.get()), handle)
            for key, handle in shards.items()
        }
        del before
        return next(iter(staged.values())).result()

    def snapshot(self) -> State:
        return self._engine.snapshot()

    def fingerprints(self) -> dict[str, tuple[int, ...]]:
        return self._engine.fingerprints()

    def restore(self, state: State) -> list[str]:
        return self._engine.restore(state)

    def begin_evaluation(self, state: State | None) -> None:
        self._engine.begin_evaluation(state)

    def end_evaluation(self) -> None:
        self._staged[False] = {}
        self._engine.end_evaluation()
