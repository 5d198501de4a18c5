"""Which rows each worker gets at each step, for each way to shard. These are pure functions."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from raydist.data.columns import Array, ranges
from raydist.data.order import Cursor, Order
from raydist.data.schema import Slices
from raydist.errors import ConfigError, InputError

Span = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Topology:
    """The division of a global batch: among workers, their replicas, and micro-batches."""

    workers: int
    devices: int
    num_microbatches: int


def split(totals: Array | int, ways: int) -> Array:
    """Divides each total as evenly as can be, along a new last axis."""
    return np.asarray((np.asarray(totals)[..., None] + np.arange(ways - 1, -1, -1)) // ways)


def build_slices(
    elements: Array | int, starts: Array, held: Array, num_microbatches: int
) -> list[Slices]:
    """Each worker's slices, from arrays by step, worker and replica.

    An empty micro-batch points at its replica's start, where the caller has seen to a stand-in row.
    """
    starts, sizes = subdivide(starts, held, num_microbatches)
    ends = sizes.reshape(len(sizes), math.prod(sizes.shape[1:])).cumsum(axis=1).reshape(sizes.shape)
    places = np.broadcast_to(elements, held.shape), starts, sizes, np.where(sizes, ends - sizes, 0)
    elements, starts, sizes, firsts = (array.astype(np.int32) for array in places)
    totals = held.sum(axis=(1, 2)).astype(np.int32)
    short = (sizes == 0).any(axis=(1, 2, 3))
    return [
        Slices(elements[:, at], starts[:, at], sizes[:, at], firsts[:, at], totals, short)
        for at in range(held.shape[1])
    ]


def subdivide(starts: Array, rows: Array, ways: int) -> tuple[Array, Array]:
    """Each part's start and rows, from each whole's. An empty part starts where its whole does."""
    sizes = split(rows, ways)
    return starts[..., None] + np.where(sizes > 0, np.cumsum(sizes, axis=-1) - sizes, 0), sizes


@dataclasses.dataclass(frozen=True)
class _RowSequence:
    """A sequence of rows, of which each step takes `batch`. `spans` are its rows in the source."""

    order: Order
    batch: int
    spans: Sequence[Span]

    def rows(self, ids: Array) -> Array:
        starts, firsts = self._bounds()
        at = np.searchsorted(firsts, ids, side="right") - 1
        return np.asarray(starts[at] + ids - firsts[at])

    def source_spans(self, spans: Sequence[Span]) -> Iterator[Span]:
        starts, firsts = self._bounds()
        for low, high in spans:
            first = np.searchsorted(firsts, low, "right") - 1
            stop = np.searchsorted(firsts, high)
            for at in range(first, stop):
                shift = int(starts[at] - firsts[at])
                yield max(low, int(firsts[at])) + shift, min(high, int(firsts[at + 1])) + shift

    def _bounds(self) -> tuple[Array, Array]:
        spans = np.array(self.spans).reshape(-1, 2)
        return spans[:, 0], np.concatenate([[0], np.cumsum(spans[:, 1] - spans[:, 0])])


@dataclasses.dataclass(frozen=True)
class Sharding:
    """The assignment of rows to workers. `files` has the rows in each file, for "file".

    "data" splits one stream among workers, "off" copies one to all, and "file" gives each its own.
    """

    topology: Topology
    drop_remainder: bool
    files: Sequence[int] = ()

    def check(self, shard: str, batch_size: int) -> None:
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
        """In the cursor's epoch."""
        return max(-(-(stop - start) // stream.batch) for stream, start, stop in self._left(cursor))

    def steps_in_window(self, cursor: Cursor) -> int:
        rows = cursor.order.window_rows - cursor.position % cursor.order.window_rows
        return min(-(-rows // cursor.batch_size), self.steps_left(cursor))

    def owned(self, cursor: Cursor, steps: int) -> Array:
        """How many rows each worker has, by step and worker."""
        sizes = [
            np.clip(stop - start - stream.batch * np.arange(steps), 0, stream.batch)
            for stream, start, stop in self._left(cursor)
        ]
        if cursor.shard == "data":
            return split(sizes[0], self.topology.workers)
        return np.stack(sizes * (self.topology.workers // len(sizes)), axis=1)

    def row_ids(self, cursor: Cursor, steps: int) -> Array:
        """The rows of the next steps: step by step, and within a step worker by worker."""
        ids = []
        for stream, start, stop in self._left(cursor):
            stop = min(stop, start + steps * stream.batch)
            ids.append(stream.rows(stream.order.row_ids(cursor.epoch, start, stop)))
        if cursor.shard == "data":
            return ids[0]
        owned = self.owned(cursor, steps)
        stream_firsts = np.cumsum([0, *map(len, ids[:-1])])
        starts = stream_firsts + np.cumsum(owned, axis=0) - owned
        return np.asarray(np.concatenate(ids)[ranges(starts.ravel(), owned.ravel())])

    def spans(self, cursor: Cursor, steps: int, *, to_region_end: bool = False) -> list[Span]:
        """Ranges of the source that hold the next steps' rows, or all that are needed soon."""
        found: list[Span] = []
        for stream, start, stop in self._left(cursor):
            stop = min(stop, start + steps * stream.batch)
            if to_region_end and start < stop:
                stop = stream.order.region_end(cursor.epoch, stop - 1)
            found += stream.source_spans(stream.order.spans(cursor.epoch, start, stop))
        return found

    def _left(self, cursor: Cursor) -> Iterator[tuple[_RowSequence, int, int]]:
        """Each stream, with the positions in it that the epoch has left."""
        for stream in self._streams(cursor):
            start = min(cursor.position * stream.batch // cursor.batch_size, stream.order.rows)
            spare = (stream.order.rows - start) % stream.batch if self.drop_remainder else 0
            yield stream, start, stream.order.rows - spare

    def _streams(self, cursor: Cursor) -> list[_RowSequence]:
        order, workers = cursor.order, self.topology.workers
        if cursor.shard == "data":
            return [_RowSequence(order, cursor.batch_size, [(0, order.rows)])]
        files = list(itertools.pairwise(np.cumsum([0, *self.files]).tolist()))
        shares = [files[rank::workers] for rank in range(workers)] if files else [[(0, order.rows)]]
        streams = []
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
            streams.append(_RowSequence(shard_order, batch, [(a, b) for a, b in spans if a < b]))
        return streams
