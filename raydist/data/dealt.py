"""Batches that were made in the driver, and each worker's rows of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from raydist.data.schema import Slices
from raydist.data.sharding import Topology, build_slices, split
from raydist.messages import Array


@dataclass(frozen=True)
class Dealt:
    """One worker's rows of some batches, `packed` as the engine's `Elements` of `spec` reads them."""

    spec: Any
    packed: list[tuple[Array, Array, Array]]
    slices: Slices


def deal(rows: Array, topology: Topology) -> tuple[Array, list[Slices]]:
    """From each batch's rows: the bounds between workers in each, and each worker's slices."""
    owned = split(rows, topology.workers)
    held = split(owned, topology.devices)
    numbers = np.arange(1, len(rows) + 1)[:, None, None]
    elements, starts = (np.where(held > 0, x, 0) for x in (numbers, np.cumsum(held, axis=2) - held))
    bounds = np.pad(np.cumsum(owned, axis=1), [(0, 0), (1, 0)])
    return bounds, build_slices(elements, starts, held, topology.num_microbatches)
