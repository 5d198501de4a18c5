"""How batches that workers have pulled from their own pipelines become steps. Pure functions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydist.data.schema import Slices
from raydist.data.sharding import Topology, build_slices, split, subdivide
from raydist.messages import CONTEXT, Array


@dataclass(frozen=True)
class Spread:
    """Steps, of which none is empty.

    Attributes:
        slices: By worker. Element 0 is the stand-in, and pulled batches count from 1.
        places: Each step's place among all, empty ones included, and then the number of those.
    """

    slices: list[Slices]
    places: Array


def pace(shard: str, topology: Topology) -> tuple[int, int]:
    """So many batches of each worker make so many steps."""
    if shard == CONTEXT:
        return topology.devices, 1
    return (1, 1) if shard == "data" else (1, topology.workers)


def spread(
    shard: str, topology: Topology, batch_size: int, pulled: Sequence[Array], skip: int = 0
) -> Spread:
    """`pulled` gives the rows of each batch, by worker. The first `skip` places are left out."""
    together = pace(shard, topology)[0]
    count = -(-max(map(len, pulled)) // together) * together
    rows = np.stack([np.pad(each, (0, count - len(each))) for each in pulled], axis=1)
    numbers = np.arange(1, count + 1)[:, None, None]
    if shard == CONTEXT:
        held = rows.reshape(-1, topology.devices, topology.workers).transpose(0, 2, 1)
        elements, starts = numbers.reshape(-1, 1, topology.devices), np.zeros_like(held)
    elif shard == "data":
        held = split(split(rows[:, 0], topology.workers), topology.devices)
        ends = np.cumsum(held.reshape(count, topology.workers * topology.devices), axis=1)
        elements, starts = numbers, ends.reshape(held.shape) - held
    else:
        owned, firsts = _over_steps(rows, batch_size)
        starts, held = subdivide(firsts, owned, topology.devices)
        elements = np.repeat(numbers, topology.workers, axis=0)
    used = np.flatnonzero(held.any(axis=(1, 2)) & (np.arange(len(held)) >= skip))
    elements, starts = (np.where(held > 0, each, 0)[used] for each in (elements, starts))
    return Spread(
        build_slices(elements, starts, held[used], topology.num_microbatches),
        np.append(used, len(held)),
    )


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
