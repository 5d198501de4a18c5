"""Deals the rows of consecutive steps to workers. Nothing here knows about Ray."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydist.data.layout import Columns, Layout, Shard
from raydist.data.order import Cursor


@dataclass(frozen=True)
class Cut:
    """How a global batch is divided: among workers, their replicas, and each replica's parts."""

    workers: int
    devices: int
    parts: int


def batch_sizes(rows: int, batch_size: int) -> NDArray[Any]:
    return np.minimum(batch_size, rows - np.arange(0, rows, batch_size))


def split(totals: NDArray[Any], ways: int) -> NDArray[Any]:
    """Divides each total as evenly as can be, along a new last axis."""
    return np.asarray((totals[..., None] + np.arange(ways - 1, -1, -1)) // ways)


def deal(
    layout: Layout, cursor: Cursor, stop: int, cut: Cut, firsts: Sequence[int], *blocks: Columns
) -> list[Shard]:
    """Each worker's shard of the positions from `cursor` to `stop`.

    `blocks` hold every row needed, and `firsts` are their first rows, in rising order.
    """
    ids = cursor.order.row_ids(cursor.epoch, cursor.position, stop)
    totals = batch_sizes(len(ids), cursor.batch_size)
    sizes = split(split(totals, cut.workers * cut.devices), cut.parts)
    sizes = sizes.reshape(len(totals), cut.workers, cut.devices * cut.parts)
    owned = sizes.sum(axis=2)
    places = (np.cumsum(owned) - owned.ravel()).reshape(owned.shape)
    shards = []
    for worker in range(cut.workers):
        # A worker with no row in a batch holds the batch's first row as a stand-in.
        held = np.maximum(owned[:, worker], 1)
        source = np.where(owned[:, worker] > 0, places[:, worker], places[:, 0])
        step_starts = np.cumsum(held) - held
        picks = np.repeat(source - step_starts, held) + np.arange(held.sum())
        own = sizes[:, worker]
        starts = step_starts[:, None] + np.where(own > 0, np.cumsum(own, axis=1) - own, 0)
        shape = (len(totals), cut.devices, cut.parts)
        shards.append(
            Shard(
                layout,
                _gather(ids[picks], firsts, blocks),
                starts.reshape(shape).astype(np.int32),
                own.reshape(shape).astype(np.int32),
                totals.astype(np.int32),
            )
        )
    return shards


def _gather(ids: NDArray[Any], firsts: Sequence[int], blocks: Sequence[Columns]) -> Columns:
    """Copies each row once, block by block."""
    by_id = np.argsort(ids)
    bounds = [*np.searchsorted(ids[by_id], firsts), len(ids)]
    result = {
        name: np.empty((len(ids), *array.shape[1:]), array.dtype)
        for name, array in blocks[0].items()
    }
    for first, block, low, high in zip(firsts, blocks, bounds, bounds[1:], strict=False):
        targets = by_id[low:high]
        rows = ids[targets] - first
        for name, array in block.items():
            result[name][targets] = array[rows]
    return result
