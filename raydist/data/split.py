"""Splits the rows of consecutive steps among workers. Nothing here knows about Ray."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from raydist.data import classes, sharding
from raydist.data import columns as cols
from raydist.data.columns import Array, Columns
from raydist.data.order import Cursor
from raydist.data.schema import Schema, Shard
from raydist.data.sharding import Sharding, Topology
from raydist.data.transform import Transform

# What one task transforms and splits, at most, so that several can work on one window.
SEGMENT_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class Batches:
    """Holds the rows of consecutive global batches, which begin at `cursor`.

    `owned` has the row counts by step and worker, and `ids` each row's number in the source.
    """

    cursor: Cursor
    owned: Array
    ids: Array
    columns: Columns


def collect(
    plan: Sharding, cursor: Cursor, steps: Sequence[int], firsts: Sequence[int], *blocks: Columns
) -> list[Batches]:
    """Gathers the rows of a window in order, as one `Batches` for each count in `steps`.

    `blocks` hold every row needed, and `firsts` are their first rows, in rising order.
    """
    ids = plan.row_ids(cursor, sum(steps))
    owned = plan.owned(cursor, sum(steps))
    whole = Batches(cursor, owned, ids, cols.gather(ids, firsts, blocks))
    starts = itertools.accumulate(steps, initial=0)
    return [part_of(first, count, whole) for count, first in zip(steps, starts, strict=False)]


def part_of(first: int, steps: int, batches: Batches) -> Batches:
    """Returns `steps` of the batches, from batch number `first`."""
    cursor = batches.cursor
    owned = batches.owned
    rows = slice(int(owned[:first].sum()), int(owned[: first + steps].sum()))
    return Batches(
        dataclasses.replace(cursor, position=cursor.position + first * cursor.batch_size),
        owned[first : first + steps],
        batches.ids[rows],
        cols.select(batches.columns, rows),
    )


def split_for_workers(
    schema: Schema, topology: Topology, transform: Transform | None, batches: Batches
) -> list[Shard]:
    """Transforms the batches, converts labels to class indices, and returns each worker's shard."""
    owned = batches.owned
    totals = batches.owned.sum(axis=1)
    columns = cols.unpacked(batches.columns)
    if transform:
        columns = transform.apply(columns, batches.ids, totals, batches.cursor)
    columns = {column.name: columns[column.name] for column in schema.columns}
    columns |= classes.to_indices(schema, columns, batches.ids)
    places = (np.cumsum(owned) - owned.ravel()).reshape(owned.shape)
    widths = {
        column.name: np.maximum.reduceat(cols.as_ragged(columns[column.name]).lengths, places[:, 0])
        for column in schema.columns
        if column.is_list
    }
    # A worker with no row in a batch gets the batch's first row as a dummy row.
    kept = np.maximum(owned, 1)
    sources = np.where(owned > 0, places, places[:, :1])
    starts, replica_rows = sharding.subdivide(
        np.cumsum(kept, axis=0) - kept, owned, topology.devices
    )
    steps = np.arange(len(owned))[:, None, None]
    by_worker = sharding.build_slices(steps, starts, replica_rows, topology.num_microbatches)
    shards = []
    for worker, slices in enumerate(by_worker):
        picks = cols.ranges(sources[:, worker], kept[:, worker])
        rows = columns if topology.workers == 1 else cols.select(columns, picks)
        shards.append(Shard(schema, rows, slices, batches.ids[picks], widths))
    return shards
