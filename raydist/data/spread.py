"""How batches that come ready-made become each worker's steps. These are pure functions."""

from collections.abc import Sequence

import numpy as np

from raydist.data.schema import Slices
from raydist.data.sharding import Topology, build_slices, split, subdivide
from raydist.messages import CONTEXT, Array


def divide(rows: Array, topology: Topology) -> tuple[Array, list[Slices]]:
    """Divides global batches of so many rows among the workers.

    Returns the bounds between workers in each batch, and each worker's slices of its own rows.
    Stored batch 0 is the stand-in for a replica with no rows, so the others count from 1.
    """
    owned = split(rows, topology.workers)
    held = split(owned, topology.devices)
    numbers = np.arange(1, len(rows) + 1)[:, None, None]
    elements, starts = (np.where(held > 0, x, 0) for x in (numbers, np.cumsum(held, axis=2) - held))
    bounds = np.pad(np.cumsum(owned, axis=1), [(0, 0), (1, 0)])
    return bounds, build_slices(elements, starts, held, topology.num_microbatches)


def pace(shard: str, topology: Topology) -> tuple[int, int]:
    """Returns how many batches of each pipeline make how many steps."""
    if shard == CONTEXT:
        return topology.devices, 1
    return (1, 1) if shard == "data" else (1, topology.workers)


def spread(
    shard: str, topology: Topology, batch_size: int, pulled: Sequence[Array]
) -> tuple[Array, list[Slices]]:
    """Makes steps of the batches of each worker's own pipeline, whose rows are `pulled`.

    Steps with no rows are left out. Returns the place of each of the others among all steps,
    followed by the number of all, and each worker's slices as `divide` gives them.
    """
    together = pace(shard, topology)[0]
    count = -(-max(map(len, pulled)) // together) * together
    rows = np.stack([np.pad(each, (0, count - len(each))) for each in pulled], axis=1)
    numbers = np.arange(1, count + 1)[:, None, None]
    if shard == CONTEXT:
        held = rows.reshape(-1, topology.devices, topology.workers).transpose(0, 2, 1)
        elements = numbers.reshape(-1, 1, topology.devices)
        starts = np.zeros_like(held)
    else:
        owned, firsts = _over_steps(rows, batch_size)
        starts, held = subdivide(firsts, owned, topology.devices)
        elements = np.repeat(numbers, topology.workers, axis=0)
    used = np.flatnonzero(held.any(axis=(1, 2)))
    elements, starts = (np.where(held > 0, each, 0)[used] for each in (elements, starts))
    slices = build_slices(elements, starts, held[used], topology.num_microbatches)
    return np.append(used, len(held)), slices


def _over_steps(rows: Array, batch_size: int) -> tuple[Array, Array]:
    """TensorFlow's rule: a worker's batch lasts as many steps as there are workers.

    Workers take the larger shares in turns, so that each step has `batch_size` rows in all.
    """
    workers = rows.shape[1]
    shares = split(np.maximum(rows, batch_size), workers)
    shares = np.stack([np.roll(shares[:, rank], -rank, axis=1) for rank in range(workers)], axis=2)
    ends = np.minimum(np.cumsum(shares, axis=1), rows[:, None])
    owned = np.diff(ends, axis=1, prepend=0)
    return owned.reshape(-1, workers), (ends - owned).reshape(-1, workers)
