"""A worker's input, and the one place that tells shards and dealt batches from an `input_fn`'s pipeline."""

from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from raydist.data.dealt import Dealt
from raydist.data.schema import Shard, Slices
from raydist.data.tasks import Handle
from raydist.messages import Pulled

if TYPE_CHECKING:
    from raydist.engine.inputs.pipeline import Pipeline
    from raydist.engine.inputs.staging import Example, Staged, Stager
    from raydist.engine.types import Nest

T = TypeVar("T")

ExampleRows = Shard | Dealt | str
"""What a model is built on: some rows, or the name of a pipeline."""

RunRows = dict[str, Handle | None] | tuple[str, Slices]
"""Shards by key, or a pipeline's name and how to slice what was last pulled from it."""


class Prefetcher:
    """What stages the next shard, or pulls a pipeline's next batches, while a run computes.

    Attributes:
        staged: The shards by key, apart for training and evaluation so that neither evicts the other.
    """

    def __init__(self) -> None:
        self.is_waiting = False
        self.pipelines: dict[str, Pipeline] = {}
        self.staged: dict[bool, dict[str, Future[Staged]]] = {}
        self._thread = ThreadPoolExecutor(1, "raydist-stage")
        self._pulling: dict[str, Future[tuple[Nest, Pulled]]] = {}
        self._pulled: dict[str, Nest] = {}

    def example(self, rows: ExampleRows, stager: "Stager") -> "Example":
        if isinstance(rows, Dealt):
            return stager.dealt_example(rows)
        if isinstance(rows, str):
            return stager.pipeline_example(self.pipelines[rows])
        return stager.shard_example(rows)

    def stage(self, rows: RunRows, stager: "Stager", training: bool) -> "Staged":
        """Of shards, the first. The others are staged meanwhile. One that came before is `None`."""
        if isinstance(rows, tuple):
            name, slices = rows
            return stager.stage_pulled(self.pipelines[name], self._pulled[name], slices)

        def fetch(handle: Handle | None) -> "Staged":
            assert handle is not None
            got = handle.get()
            return stager.stage_dealt(got) if isinstance(got, Dealt) else stager.stage_shard(got)

        self.staged[training] = staged = {
            key: self.staged.get(training, {}).get(key) or self._thread.submit(fetch, handle)
            for key, handle in rows.items()
        }
        return self._result(next(iter(staged.values())))

    def start(self, name: str, epoch: int, skip: int, count: int) -> None:
        if name in self._pulling:
            futures.wait([self._pulling[name]])
        self.pipelines[name].start(epoch, skip)
        # In this thread, so that it is never traced at the same time as a step.
        self._pulling[name] = Future()
        self._pulling[name].set_result(self.pipelines[name].pull(count))

    def pull(self, name: str, next_count: int) -> Pulled:
        self._pulled[name], pulled = self._result(self._pulling[name])
        self._pulling[name] = self._thread.submit(self.pipelines[name].pull, next_count)
        return pulled

    def _result(self, future: Future[T]) -> T:
        self.is_waiting = True
        try:
            return future.result()
        finally:
            self.is_waiting = False
