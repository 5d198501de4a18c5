"""A worker: it hosts an engine, and stages the next shard while this one is computed."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from raydist.checkpoint.state import Arrays, State
from raydist.data.layout import Columns, Layout
from raydist.data.tasks import Handle
from raydist.messages import Built, Recipe, Report, Run, Seat

if TYPE_CHECKING:
    from raydist.engine.engine import Engine, Staged
    from raydist.engine.replicas import Replicas


class Worker:
    """The same in a Ray actor as in the driver's process. TensorFlow loads on `join`."""

    _replicas: "Replicas"
    _engine: "Engine"

    def __init__(self) -> None:
        self._stager = ThreadPoolExecutor(1, "raydist-stage")
        # Apart for training and evaluation, so that evaluating doesn't evict the training rows.
        self._staged: dict[bool, dict[str, Future[Staged]]] = {True: {}, False: {}}

    def join(self, seat: Seat | None) -> None:
        """With no seat there is no strategy."""
        from raydist.engine import replicas

        self._replicas = replicas.join(seat) if seat else replicas.Replicas()

    def build(self, recipe: Recipe, layout: Layout, sample: Columns, training: bool) -> Built:
        from raydist.engine.engine import Engine

        self._engine = Engine(recipe, self._replicas, layout, sample, training=training)
        return self._engine.built

    def run(self, order: Run, shards: dict[str, Handle]) -> Report:
        """Computes on the first of `shards`. The others come next, and are staged meanwhile."""
        from raydist.engine.engine import stage

        before = self._staged[order.training]
        self._staged[order.training] = staged = {
            key: before.get(key) or self._stager.submit(lambda each: stage(each.get()), handle)
            for key, handle in shards.items()
        }
        del before
        return self._engine.run(order, next(iter(staged.values())).result())

    def snapshot(self) -> State:
        return self._engine.snapshot()

    def fingerprints(self) -> dict[str, tuple[int, ...]]:
        return self._engine.fingerprints()

    def restore(self, state: State) -> bool:
        return self._engine.restore(state)

    def begin_evaluation(self, weights: Arrays | None) -> None:
        self._engine.begin_evaluation(weights)

    def end_evaluation(self) -> None:
        self._staged[False] = {}
        self._engine.end_evaluation()
