"""Makes each worker's steps of data that comes in batches already, in pure functions."""

from collections.abc import Sequence

import numpy as np

from raydist.data.columns import Array
from raydist.data.schema import Slices
from raydist.data.sharding import Topology, build_slices, split, subdivide
from raydist.messages import CONTEXT


def divide(rows: Array, topology: Topology) -> tuple[Array, list[Slices]]:
    """Divides global batches, whose sizes are `rows`, among the workers.

    Returns the boundaries between workers in each batch, and each worker's slices of its own rows.
    Stored batch 0 is the dummy row for a replica with no rows, so the others count from 1.
    """
    owned = split(rows, topology.workers)
    replica_rows = split(owned, topology.devices)
    numbers = np.arange(1, len(rows) + 1)[:, None, None]
    elements = np.where(replica_rows > 0, numbers, 0)
    starts = np.where(replica_rows > 0, np.cumsum(replica_rows, axis=2) - replica_rows, 0)
    bounds = np.pad(np.cumsum(owned, axis=1), [(0, 0), (1, 0)])
    return bounds, build_slices(elements, starts, replica_rows, topology.num_microbatches)


def pace(shard: str, topology: Topology) -> tuple[int, int]:
    """Returns `(batches, steps)`: so many batches of each pipeline make so many steps."""
    if shard == CONTEXT:
        return topology.devices, 1
    return (1, 1) if shard == "data" else (1, topology.workers)


def spread(
    shard: str, topology: Topology, batch_size: int, batch_rows: Sequence[Array]
) -> tuple[Array, list[Slices]]:
    """Makes steps of the batches of each worker's own pipeline, whose sizes are `batch_rows`.

    Steps with no rows are left out. The first result has the index of each remaining step among all
    steps, and then the count of all steps. The second has each worker's slices, as from
    `split_batches`.
    """
    together = pace(shard, topology)[0]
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
