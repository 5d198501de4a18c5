"""An `input_fn` as the driver sees it. Rows stay on the workers, and only their counts come here."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from raydist.cluster.group import WorkerGroup
from raydist.data import spread
from raydist.data.iterator import RunInput
from raydist.data.order import Cursor, Order
from raydist.data.sharding import Topology
from raydist.errors import InputError
from raydist.messages import CONTEXT, InputFn, PipelineInfo, Pulled
from raydist.recipe.phases import Fingerprint
from raydist.worker.worker import ExampleRows, Worker

# What a worker pulls at once, at most. It holds two such blocks.
PULL_BYTES = 32 << 20
PULL_SECS = 1.0
PULL_BATCHES = 4096


class PipelineLoader:
    """The `Loader` of an `input_fn`. Making one has each worker call it, and compares the results."""

    counts_rows = False

    def __init__(
        self,
        source: InputFn,
        group: WorkerGroup,
        topology: Topology,
        warn: Callable[[str], None],
        *,
        training: bool,
    ) -> None:
        self._group, self._topology, self._warn = group, topology, warn
        self._name = "training" if training else "evaluation"
        self.example: ExampleRows = self._name
        self.origin: object = source.key
        self.classes: dict[str, list[object]] = {}
        self.columns: dict[str, str | None] = {}
        found: list[PipelineInfo] = group.call(Worker.open_pipeline, self._name, source)
        info = found[0]
        for rank, other in enumerate(found):
            if other != info:
                raise InputError(
                    f"The input_fn must build the same kind of pipeline on every worker, but worker "
                    f"0 has {_described(info)}, and worker {rank} has {_described(other)}."
                )
        self.is_endless = info.is_endless
        self.start = Cursor(
            Order(0, False, source.seed, 1, 1),
            info.batch_size or 1,  # With no one size, the position counts steps.
            shard=info.shard,
            workers=0 if info.shard == "data" else topology.workers,
            devices=topology.devices if info.shard == CONTEXT else 0,
        )

    def iterate(self, cursor: Cursor, end_epoch: int | None) -> "PipelineIterator":
        return PipelineIterator(self._group, self._name, self._topology, cursor, self._warn)

    def report(self, used: object) -> tuple[str | None, list[str]]:
        return None, []

    def watch(self, stored: Fingerprint | None) -> Fingerprint | None:
        return stored and self.fingerprint()

    def fingerprint(self) -> Fingerprint:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> Fingerprint:
        return self._group.call_on([0], Worker.describe_pipeline, self._name)[0]

    def release(self, cursor: Cursor | None) -> bool:
        return False


class PipelineIterator:
    """The `BatchIterator` of an `input_fn`.

    An epoch ends when no worker has a batch left. Until then, those without one add nothing.
    """

    def __init__(
        self,
        group: WorkerGroup,
        name: str,
        topology: Topology,
        cursor: Cursor,
        warn: Callable[[str], None],
    ) -> None:
        self._group, self._name, self._topology, self._warn = group, name, topology, warn
        self.set_state(cursor)

    def get_state(self) -> Cursor:
        self._pull_if_used_up()
        return self._cursor

    def set_state(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._batches, self._places = spread.pace(cursor.shard, self._topology)
        self._count = 1
        self._block: spread.Spread | None = None
        if cursor.position:
            self._begin()

    def steps_left(self, end_epoch: int) -> int | None:
        return None

    def take(self, most_steps: int) -> RunInput:
        if self._block is None:
            self._begin()
        if self._block is None:
            raise InputError(f"The input_fn yields no rows for epoch {self._cursor.epoch}.")
        block, offset = self._block, self._offset
        sizes = block.slices[0].totals[offset : offset + most_steps]
        self._offset += len(sizes)
        position = (self._first + int(block.places[self._offset])) * self._cursor.batch_size
        self._cursor = dataclasses.replace(self._cursor, position=position)
        return RunInput(
            offset, sizes, lambda rank: (self._name, block.slices[rank]), self._cursor.batch_size
        )

    def _pull_if_used_up(self) -> None:
        if self._block and self._offset == len(self._block.slices[0].totals):
            self._first += int(self._block.places[-1])
            self._pull(skip=0)

    def _begin(self) -> None:
        rounds, skip = divmod(self._cursor.position // self._cursor.batch_size, self._places)
        self._first = rounds * self._places
        self._group.call(
            Worker.start_pipeline,
            self._name,
            self._cursor.epoch,
            rounds * self._batches,
            self._count * self._batches,
        )
        self._pull(skip)

    def _pull(self, skip: int) -> None:
        """Takes the block that the workers have pulled meanwhile, and has them pull the next."""
        pulled: list[Pulled] = self._group.call(
            Worker.pull, self._name, self._count * self._batches
        )
        rows = [each.rows for each in pulled]
        if any(each.is_unsteady for each in pulled):
            self._warn(
                "the input_fn gave other rows when it was called again, as it is for each epoch, "
                "so a split that it makes is not kept. If that isn't meant, have it change nothing "
                "outside itself: shuffle a copy of a list, not the list"
            )
        if self._cursor.shard == "data":
            _check_alike(pulled)
        if not any(map(len, rows)):
            self._block = None
            self._cursor = dataclasses.replace(
                self._cursor, epoch=self._cursor.epoch + 1, position=0
            )
            return
        self._block, self._offset = (
            spread.spread(self._cursor.shard, self._topology, self._cursor.batch_size, rows, skip),
            0,
        )
        cost = max(max(each.size / PULL_BYTES, each.seconds / PULL_SECS) for each in pulled)
        fitting = int(max(map(len, rows)) / self._batches / max(cost, 1e-9))
        self._count = max(min(fitting, 8 * self._count, PULL_BATCHES), 1)
        self._pull_if_used_up()


def _described(info: PipelineInfo) -> str:
    batches = f" in batches of {info.batch_size}" if info.batch_size else ""
    return f"{info.spec}{batches}, sharded by {info.shard}"


def _check_alike(pulled: Sequence[Pulled]) -> None:
    for rank, each in enumerate(pulled):
        if each.fingerprint != pulled[0].fingerprint or not np.array_equal(
            each.rows, pulled[0].rows
        ):
            raise InputError(
                f"Workers 0 and {rank} got different batches from the input_fn, so slicing them "
                "would repeat some rows and lose others. Make the pipeline the same on all workers "
                "(no deterministic=False, no unsorted file lists), or take a `context` and shard "
                "with that."
            )
