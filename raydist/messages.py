"""The plain records that pass between the driver and the engine on each worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from raydist.config import Config

Metrics = dict[str, Any]
"""By name: a float, or a list for a metric with several values."""


@dataclass(frozen=True)
class Recipe:
    """All it takes to build the same model in any process."""

    model_fn: Callable[[], Any]
    config: Config
    # Keras settings made in the driver's process, which a worker would not otherwise see.
    dtype_policy: str | None = None
    floatx: str | None = None


@dataclass(frozen=True)
class Seat:
    """One worker's place in its group."""

    rank: int
    addresses: tuple[str, ...]
    threads: int
    devices: int


@dataclass(frozen=True)
class Built:
    """What the driver needs to know about a model that it never sees."""

    steps_per_run: int | None
    scales_loss: bool
    limits: tuple[str, ...]


@dataclass(frozen=True)
class Run:
    """An order to take `steps` steps on a shard, from the shard's step `offset`."""

    training: bool
    offset: int
    steps: int
    step: int
    reset_metrics: bool


@dataclass(frozen=True)
class Report:
    """What a run gave, reduced over all replicas."""

    losses: NDArray[Any]
    metrics: Metrics
