"""Iterates over rows that come as columns, which tasks transform and split."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from raydist.data import split
from raydist.data.dataset import SAMPLE_ROWS, ColumnDataset
from raydist.data.iterator import BatchIterator, Segment
from raydist.data.order import Cursor
from raydist.data.schema import Schema, Shard
from raydist.data.sharding import Topology
from raydist.data.split import SEGMENT_BYTES, Batches
from raydist.data.tasks import Handle, Ready
from raydist.data.transform import Transform
from raydist.messages import Array

# The share of the object store for segments that are made side by side.
_AHEAD_SHARE = 0.1


class ColumnIterator(BatchIterator):
    """Sizes segments and starts the tasks that split them, for both tables and streams."""

    def __init__(
        self, dataset: ColumnDataset, schema: Schema, stall_secs: float = math.inf
    ) -> None:
        self.dataset = dataset
        self.start = dataset.start
        self._stall_secs = stall_secs
        self.set_schema(schema)
        sample_secs = dataset.transform.seconds if dataset.transform else 0.0
        self._step_secs = sample_secs * max(self.start.batch_size / SAMPLE_ROWS, 1)
        self._most_rows = 1

    def set_schema(self, schema: Schema) -> None:
        """Sets the schema of the example, and of all segments that are split from now on."""
        self.example = Ready(self.dataset.example(schema))
        self.schema = schema

    def note_use(self, segment: Segment, shard: Handle, cursor: Cursor) -> None:
        self._step_secs = shard.seconds / len(segment.rows)

    def _most_steps(self) -> int:
        """Returns the most steps for the next segment.

        A slow transform gets short segments, so that rows keep coming.
        """
        dataset = self.dataset
        if not dataset.transform:
            return 2**31
        secs = min(max(dataset.tasks.parallelism / 4, 1.0), self._stall_secs / 4)
        by_size = SEGMENT_BYTES // (dataset.output_row_bytes * self.start.batch_size)
        return max(int(min(by_size, secs / self._step_secs if self._step_secs else math.inf)), 1)

    def _plan_lookahead(self, rows: Array, in_progress: int) -> None:
        """Sets `lookahead`, after a segment whose batches have these `rows`.

        It covers the segment in use, the next one, which workers prefetch, and as many of
        `in_progress` more as fit in memory.
        """
        self._most_rows = max(self._most_rows, int(rows.sum()))
        room = _AHEAD_SHARE * self.dataset.tasks.memory
        fitting = int(room / (self._most_rows * self.dataset.output_row_bytes))
        self.lookahead = 2 + max(min(in_progress, fitting), 1)

    def _split(
        self, batches: Callable[..., Batches], inputs: Sequence[Handle], topology: Topology
    ) -> list[Handle]:
        """Starts the task that transforms and splits `batches(*inputs)`. Returns the shards."""
        transform = self.dataset.transform
        return self.dataset.tasks.submit(
            functools.partial(_shards, self.schema, topology, transform, batches),
            inputs,
            returns=topology.workers,
            set_up=transform.set_up if transform else None,
        )


class TableIterator(ColumnIterator):
    """Iterates over counted rows: files, arrays, and Datasets that are not streamed.

    The order is a function of the cursor, so it can begin anywhere. It is for one topology, the
    dataset's.
    """

    def set_state(self, cursor: Cursor) -> bool:
        self._segments: Iterator[Segment] = self._read(self._advanced(cursor, 0))
        return True

    def next_segment(self, *, wait: bool) -> Segment:
        return next(self._segments)

    def close(self) -> None:
        self._segments = iter(())  # The generator refers to this, and holds rows.

    def steps_left(self, cursor: Cursor, end_epoch: int) -> int:
        later_epochs = end_epoch - cursor.epoch - 1
        if later_epochs < 0:
            return 0
        sharding = self.dataset.sharding
        return sharding.steps_left(cursor) + later_epochs * sharding.steps_left(self.start)

    def _read(self, cursor: Cursor) -> Iterator[Segment]:
        """Yields the segments from the cursor on, and reads their rows a window at a time."""
        dataset = self.dataset
        plan = dataset.sharding
        while True:
            steps = plan.steps_in_window(cursor)
            sizes = plan.owned(cursor, steps).sum(axis=1)
            soon = () if dataset.blocks.keeps else plan.spans(cursor, steps, to_region_end=True)
            firsts, blocks = dataset.blocks.fetch(plan.spans(cursor, steps), soon)
            is_whole = self._most_steps() >= steps
            each = max(SEGMENT_BYTES // (dataset.row_bytes * cursor.batch_size), 1)
            parts = [sizes] if is_whole else np.split(sizes, range(each, steps, each))
            collect = functools.partial(split.collect, plan, cursor, list(map(len, parts)), firsts)
            if is_whole:
                segment = self._segment(cursor, sizes, functools.partial(_only, collect), blocks)
                del blocks  # A paused generator would keep these rows in the store.
                yield segment
                cursor = self._advanced(cursor, steps)
                continue
            handles = dataset.tasks.submit(collect, blocks, returns=len(parts))
            del blocks
            for part in parts:
                done = 0
                handle = handles.pop(0)
                while len(some := part[done : done + self._most_steps()]):
                    batches = functools.partial(split.part_of, done, len(some))
                    yield self._segment(cursor, some, batches, [handle])
                    done += len(some)
                    cursor = self._advanced(cursor, len(some))

    def _segment(
        self, cursor: Cursor, rows: Array, batches: Callable[..., Batches], inputs: Sequence[Handle]
    ) -> Segment:
        dataset = self.dataset
        self._plan_lookahead(rows, dataset.tasks.parallelism if dataset.transform else 1)
        shards = self._split(batches, inputs, dataset.topology)
        positions = cursor.position + cursor.batch_size * np.arange(len(rows) + 1)
        is_last = len(rows) == dataset.sharding.steps_left(cursor)
        return Segment(cursor, rows, positions, is_last, lambda topology: shards)

    def _advanced(self, cursor: Cursor, steps: int) -> Cursor:
        """Returns the cursor after so many steps, or the next epoch's if they end this one."""
        if steps < self.dataset.sharding.steps_left(cursor):
            return dataclasses.replace(cursor, position=cursor.position + steps * cursor.batch_size)
        return dataclasses.replace(self.start, epoch=cursor.epoch + 1)


def _only(collect: Callable[..., list[Batches]], *blocks: Any) -> Batches:
    return collect(*blocks)[0]


def _shards(
    schema: Schema,
    topology: Topology,
    transform: Transform | None,
    batches: Callable[..., Batches],
    *inputs: Any,
) -> list[Shard]:
    return split.split_for_workers(schema, topology, transform, batches(*inputs))
