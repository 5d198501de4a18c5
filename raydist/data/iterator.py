"""Iterators over global batches."""

import collections
import dataclasses
import functools
import itertools
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from raydist.data import split
from raydist.data.dataset import ColumnDataset
from raydist.data.order import Cursor
from raydist.data.schema import Schema
from raydist.data.tasks import Handle, wait_for
from raydist.messages import COLD_SECS, Array

# What one task transforms, at most, so that several can work on one window.
TRANSFORM_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class RunInput:
    """The rows for one run: `len(sizes)` steps, from step `offset` of what `rows(rank)` names."""

    offset: int
    sizes: Array
    rows: Callable[[int], Any]
    batch_size: int


class BatchIterator(Protocol):
    """An input's global batches, in order, and a position among them that checkpoints can hold."""

    def take(self, most_steps: int) -> RunInput:
        """At least one step, and never past the end of an epoch."""

    def get_state(self) -> Cursor:
        """The position after the last `take`. Call it only once that one's rows have been used."""

    def set_state(self, cursor: Cursor) -> None:
        """Goes on from a position that this or another iterator over the same rows gave."""

    def steps_left(self, end_epoch: int) -> int | None:
        """The steps until epoch number `end_epoch` would begin, if that can be known."""


@dataclasses.dataclass(frozen=True)
class _Span:
    """Consecutive steps, split into a shard for each worker."""

    key: str
    sizes: Array
    shards: Sequence[Handle]


class ColumnIterator:
    """The `BatchIterator` of columns. It reads from the start, and ends before `end_epoch`.

    Only a few spans are split ahead of the cursor, and only their rows are read, so slow training
    holds the reading back. Sending a shard is most of what a run costs the driver, so with
    `sends_once` one that a worker has had already is `None`.
    """

    def __init__(
        self,
        dataset: ColumnDataset,
        schema: Schema,
        cursor: Cursor,
        end_epoch: int | None,
        stall_secs: float = math.inf,
        *,
        sends_once: bool = False,
    ) -> None:
        self._dataset, self._end_epoch = dataset, end_epoch
        self._stall_secs, self._sends_once = stall_secs, sends_once
        self._split = functools.partial(
            split.split_for_workers, schema, dataset.sharding.topology, dataset.transform
        )
        self.set_state(cursor)

    def get_state(self) -> Cursor:
        return self.cursor

    def set_state(self, cursor: Cursor) -> None:
        self.cursor, self._offset, self._is_first = self._moved(cursor, 0), 0, True
        self._sent: set[str] = set()
        self._coming = self._spans(self.cursor, self._end_epoch)
        # The span in use, the next, which workers stage meanwhile, and any being transformed.
        ahead = 2 + (self._dataset.tasks.parallelism - 1 if self._dataset.transform else 0)
        self._ready = collections.deque(itertools.islice(self._coming, ahead))

    def steps_left(self, end_epoch: int) -> int:
        steps_left, later = self._dataset.sharding.steps_left, end_epoch - self.cursor.epoch - 1
        return 0 if later < 0 else steps_left(self.cursor) + later * steps_left(self._dataset.start)

    def take(self, most_steps: int) -> RunInput:
        if self._offset == len(self._ready[0].sizes):
            self._ready.popleft()
            self._ready.extend(itertools.islice(self._coming, 1))
            self._offset = 0
        spans, offset = list(itertools.islice(self._ready, 2)), self._offset
        if offset == 0:
            most_secs = max(self._stall_secs, COLD_SECS if self._is_first else 0)
            wait_for(spans[0].shards[0], "the input to be read", most_secs)
            self._is_first = False
        sizes = spans[0].sizes[offset : offset + most_steps]
        self._offset += len(sizes)
        self.cursor = self._moved(self.cursor, len(sizes))
        sent = self._sent
        self._sent = {span.key for span in spans if self._sends_once}
        return RunInput(
            offset,
            sizes,
            lambda rank: {s.key: None if s.key in sent else s.shards[rank] for s in spans},
            self.cursor.batch_size,
        )

    def _moved(self, cursor: Cursor, steps: int) -> Cursor:
        if steps < self._dataset.sharding.steps_left(cursor):
            return dataclasses.replace(cursor, position=cursor.position + steps * cursor.batch_size)
        return dataclasses.replace(self._dataset.start, epoch=cursor.epoch + 1)

    def _spans(self, cursor: Cursor, end_epoch: int | None) -> Iterator[_Span]:
        """Submits the tasks for each span as it is asked for."""
        dataset, plan = self._dataset, self._dataset.sharding
        while end_epoch is None or cursor.epoch < end_epoch:
            steps = plan.steps_in_window(cursor)
            sizes = plan.owned(cursor, steps).sum(axis=1)
            soon = () if dataset.blocks.keeps else plan.spans(cursor, steps, to_region_end=True)
            firsts, blocks = dataset.blocks.fetch(plan.spans(cursor, steps), soon)
            each = self._steps_in_span(steps, cursor.batch_size)
            spans = [sizes[at : at + each] for at in range(0, steps, each)]
            collect = functools.partial(split.collect, plan, cursor, list(map(len, spans)), firsts)
            if len(spans) == 1:
                tasks = [(functools.partial(_collect_and_split, collect, self._split), blocks)]
            else:
                tasks = [
                    (self._split, [part])
                    for part in dataset.tasks.submit(collect, blocks, returns=len(spans))
                ]
            del blocks
            for span in spans:
                fn, inputs = tasks.pop(0)
                shards = dataset.tasks.submit(fn, inputs, returns=plan.topology.workers)
                del inputs  # A paused generator would keep these rows in the store.
                yield _Span(uuid.uuid4().hex, span, shards)
            cursor = self._moved(cursor, steps)

    def _steps_in_span(self, steps: int, batch_size: int) -> int:
        dataset = self._dataset
        if not dataset.transform:
            return steps
        fitting = TRANSFORM_BYTES // (dataset.output_row_bytes * batch_size)
        return max(min(fitting, max(-(-steps // dataset.tasks.parallelism), 8)), 1)


def _collect_and_split(collect: Callable[..., Any], split: Callable[..., Any], *blocks: Any) -> Any:
    return split(*collect(*blocks))
