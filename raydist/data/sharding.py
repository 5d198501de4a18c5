"""Computes which rows each worker gets at each step, for each way to shard, in pure functions.

`Sharding` serves rows that raydist orders itself. The functions at the end serve data that comes in
batches already: `fit`'s, and an `input_fn`'s.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from raydist.data.columns import Array, ranges
from raydist.data.order import Cursor, Order
from raydist.data.schema import Slices
from raydist.errors import ConfigError, InputError
from raydist.messages import CONTEXT

Span = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Topology:
    """Says how a global batch is divided: among workers, their replicas, and micro-batches."""

    workers: int
    devices: int
    num_microbatches: int


def split(totals: Array | int, ways: int) -> Array:
    """Divides each total as evenly as can be, along a new last axis."""
    return np.asarray((np.asarray(totals)[..., None] + np.arange(ways - 1, -1, -1)) // ways)


def build_slices(
    elements: Array | int, starts: Array, replica_rows: Array, num_microbatches: int
) -> list[Slices]:
    """Returns each worker's `Slices`, from arrays that are indexed by step, worker and replica.

    An empty micro-batch points at its replica's start, where the caller must have put a dummy row.
    """
    starts, sizes = subdivide(starts, replica_rows, num_microbatches)
    ends = sizes.reshape(len(sizes), math.prod(sizes.shape[1:])).cumsum(axis=1).reshape(sizes.shape)
    firsts = np.where(sizes, ends - sizes, 0).astype(np.int32)
    elements = np.broadcast_to(elements, replica_rows.shape).astype(np.int32)
    starts = starts.astype(np.int32)
    sizes = sizes.astype(np.int32)
    totals = replica_rows.sum(axis=(1, 2)).astype(np.int32)
    short = (sizes == 0).any(axis=(1, 2, 3))
    return [
        Slices(elements[:, at], starts[:, at], sizes[:, at], firsts[:, at], totals, short)
        for at in range(replica_rows.shape[1])
    ]


def subdivide(starts: Array, rows: Array, ways: int) -> tuple[Array, Array]:
    """Divides each range of rows into `ways` parts, and returns the parts' starts and sizes.

    An empty part starts where its range does.
    """
    sizes = split(rows, ways)
    return starts[..., None] + np.where(sizes > 0, np.cumsum(sizes, axis=-1) - sizes, 0), sizes


@dataclasses.dataclass(frozen=True)
class _RowSequence:
    """Orders the source's rows in `spans`, of which each step takes `batch`."""

    order: Order
    batch: int
    spans: Sequence[Span]

    def rows(self, ids: Array) -> Array:
        """Converts row numbers within the sequence to row numbers in the source."""
        starts, firsts = self._bounds()
        at = np.searchsorted(firsts, ids, side="right") - 1
        return np.asarray(starts[at] + ids - firsts[at])

    def source_spans(self, spans: Sequence[Span]) -> Iterator[Span]:
        """Converts ranges of rows within the sequence to ranges in the source."""
        starts, firsts = self._bounds()
        for low, high in spans:
            first = np.searchsorted(firsts, low, "right") - 1
            stop = np.searchsorted(firsts, high)
            for at in range(first, stop):
                shift = int(starts[at] - firsts[at])
                yield max(low, int(firsts[at])) + shift, min(high, int(firsts[at + 1])) + shift

    def _bounds(self) -> tuple[Array, Array]:
        """Returns where each span starts in the source, and where in the sequence."""
        spans = np.array(self.spans).reshape(-1, 2)
        return spans[:, 0], np.concatenate([[0], np.cumsum(spans[:, 1] - spans[:, 0])])


@dataclasses.dataclass(frozen=True)
class Sharding:
    """Assigns rows to workers. `files` has the row count of each file, to shard by "file".

    "data" splits one sequence of rows among the workers, "off" copies one to all, and "file" gives
    each worker its own.
    """

    topology: Topology
    drop_remainder: bool
    files: Sequence[int] = ()

    def check(self, shard: str, batch_size: int) -> None:
        """Raises if this way to shard can't serve that many workers."""
        workers = self.topology.workers
        if shard == "file" and len(self.files) < workers:
            raise InputError(
                f'shard="file" needs a file for each worker, but the file count is {len(self.files)} '
                f'and the worker count {workers}. Use shard="data", or more files.'
            )
        if (shard == "off" and batch_size % workers) or (shard == "file" and batch_size < workers):
            need = "a multiple of" if shard == "off" else "at least"
            raise ConfigError(
                f"With shard={shard!r}, batch_size must be {need} the {workers} workers; got {batch_size}."
            )

    def steps_left(self, cursor: Cursor) -> int:
        """Returns the number of steps left in the cursor's epoch."""
        return max(
            -(-(stop - start) // sequence.batch)
            for sequence, start, stop in self._remaining(cursor)
        )

    def steps_in_window(self, cursor: Cursor) -> int:
        """Returns the number of steps left in the cursor's shuffle window."""
        rows = cursor.order.window_rows - cursor.position % cursor.order.window_rows
        return min(-(-rows // cursor.batch_size), self.steps_left(cursor))

    def owned(self, cursor: Cursor, steps: int) -> Array:
        """Returns how many rows each worker has in the next steps, by step and worker."""
        sizes = [
            np.clip(stop - start - sequence.batch * np.arange(steps), 0, sequence.batch)
            for sequence, start, stop in self._remaining(cursor)
        ]
        if cursor.shard == "data":
            return split(sizes[0], self.topology.workers)
        return np.stack(sizes * (self.topology.workers // len(sizes)), axis=1)

    def row_ids(self, cursor: Cursor, steps: int) -> Array:
        """Returns the rows of the next steps: step by step, and within a step worker by worker."""
        ids = []
        for sequence, start, stop in self._remaining(cursor):
            stop = min(stop, start + steps * sequence.batch)
            ids.append(sequence.rows(sequence.order.row_ids(cursor.epoch, start, stop)))
        if cursor.shard == "data":
            return ids[0]
        owned = self.owned(cursor, steps)
        sequence_firsts = np.cumsum([0, *map(len, ids[:-1])])
        starts = sequence_firsts + np.cumsum(owned, axis=0) - owned
        return np.asarray(np.concatenate(ids)[ranges(starts.ravel(), owned.ravel())])

    def spans(self, cursor: Cursor, steps: int, *, to_region_end: bool = False) -> list[Span]:
        """Returns ranges of the source that cover the next steps' rows.

        With `to_region_end`, they also cover the rest of the shuffle region, which is needed soon.
        """
        found: list[Span] = []
        for sequence, start, stop in self._remaining(cursor):
            stop = min(stop, start + steps * sequence.batch)
            if to_region_end and start < stop:
                stop = sequence.order.region_end(cursor.epoch, stop - 1)
            found += sequence.source_spans(sequence.order.spans(cursor.epoch, start, stop))
        return found

    def _remaining(self, cursor: Cursor) -> Iterator[tuple[_RowSequence, int, int]]:
        """Yields each sequence, with the start and the stop of the positions left in the epoch."""
        for sequence in self._sequences(cursor):
            start = min(cursor.position * sequence.batch // cursor.batch_size, sequence.order.rows)
            spare = (sequence.order.rows - start) % sequence.batch if self.drop_remainder else 0
            yield sequence, start, sequence.order.rows - spare

    def _sequences(self, cursor: Cursor) -> list[_RowSequence]:
        """Returns a sequence for each worker to shard by "file", and else a single one."""
        order = cursor.order
        workers = self.topology.workers
        if cursor.shard == "data":
            return [_RowSequence(order, cursor.batch_size, [(0, order.rows)])]
        files = list(itertools.pairwise(np.cumsum([0, *self.files]).tolist()))
        shares = [files[rank::workers] for rank in range(workers)] if files else [[(0, order.rows)]]
        sequences = []
        for index, spans in enumerate(shares):
            batch = int(split(cursor.batch_size, workers)[index])
            window = order.window_rows // cursor.batch_size * batch
            shard_order = dataclasses.replace(
                order,
                rows=sum(stop - start for start, stop in spans),
                seed=order.seed + (index << 32),
                chunk_rows=max(window // order.stretch_chunks, 1),
                window_rows=window,
            )
            sequences.append(_RowSequence(shard_order, batch, [(a, b) for a, b in spans if a < b]))
        return sequences


def split_batches(rows: Array, topology: Topology) -> tuple[Array, list[Slices]]:
    """Divides global batches, whose sizes are `rows`, among the workers.

    Returns the boundaries between workers in each batch, and each worker's slices of its own rows.
    Stored batch 0 is the dummy row for a replica with no rows, so the others count from 1.
    """
    if len(rows) == 1:
        return _split_one_batch(int(rows[0]), topology)
    return _split_batches(rows, topology)


@functools.lru_cache(16)
def _split_one_batch(rows: int, topology: Topology) -> tuple[Array, list[Slices]]:
    """Remembers the result, which a `raydist.function` needs for each of its calls."""
    return _split_batches(np.array([rows]), topology)


def _split_batches(rows: Array, topology: Topology) -> tuple[Array, list[Slices]]:
    owned = split(rows, topology.workers)
    replica_rows = split(owned, topology.devices)
    numbers = np.arange(1, len(rows) + 1)[:, None, None]
    elements = np.where(replica_rows > 0, numbers, 0)
    starts = np.where(replica_rows > 0, np.cumsum(replica_rows, axis=2) - replica_rows, 0)
    bounds = np.pad(np.cumsum(owned, axis=1), [(0, 0), (1, 0)])
    return bounds, build_slices(elements, starts, replica_rows, topology.num_microbatches)


def batches_and_steps(shard: str, topology: Topology) -> tuple[int, int]:
    """Returns `(batches, steps)`: so many batches of each pipeline make so many steps."""
    if shard == CONTEXT:
        return topology.devices, 1
    return (1, 1) if shard == "data" else (1, topology.workers)


def steps_of_pipelines(
    shard: str, topology: Topology, batch_size: int, batch_rows: Sequence[Array]
) -> tuple[Array, list[Slices]]:
    """Makes steps of the batches of each worker's own pipeline, whose sizes are `batch_rows`.

    Steps with no rows are left out. The first result has the index of each remaining step among all
    steps, and then the count of all steps. The second has each worker's slices, as from
    `split_batches`.
    """
    together = batches_and_steps(shard, topology)[0]
    count = -(-max(map(len, batch_rows)) // together) * together
    rows = np.stack([np.pad(each, (0, count - len(each))) for each in batch_rows], axis=1)
    numbers = np.arange(1, count + 1)[:, None, None]
    if shard == CONTEXT:
        replica_rows = rows.reshape(-1, topology.devices, topology.workers).transpose(0, 2, 1)
        elements = numbers.reshape(-1, 1, topology.devices)
        starts = np.zeros_like(replica_rows)
    else:
        owned, firsts = _rebatch(rows, batch_size)
        starts, replica_rows = subdivide(firsts, owned, topology.devices)
        elements = np.repeat(numbers, topology.workers, axis=0)
    used = np.flatnonzero(replica_rows.any(axis=(1, 2)))
    elements = np.where(replica_rows > 0, elements, 0)[used]
    starts = np.where(replica_rows > 0, starts, 0)[used]
    slices = build_slices(elements, starts, replica_rows[used], topology.num_microbatches)
    return np.append(used, len(replica_rows)), slices


def _rebatch(rows: Array, batch_size: int) -> tuple[Array, Array]:
    """Divides each worker's batch over as many steps as there are workers, as TensorFlow does.

    Workers take the larger shares in turns, so that each step has `batch_size` rows in all. Returns
    the size and the start of each share, by step and worker.
    """
    workers = rows.shape[1]
    shares = split(np.maximum(rows, batch_size), workers)
    shares = np.stack([np.roll(shares[:, rank], -rank, axis=1) for rank in range(workers)], axis=2)
    ends = np.minimum(np.cumsum(shares, axis=1), rows[:, None])
    owned = np.diff(ends, axis=1, prepend=0)
    return owned.reshape(-1, workers), (ends - owned).reshape(-1, workers)
