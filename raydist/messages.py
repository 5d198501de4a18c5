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
    """What the driver needs to know about a model that it never sees.

    Attributes:
        inputs: The structure, types and shapes of what the model was built on, as JSON.
        side_by_side: The features that make up one input, in their order.
    """

    steps_per_run: int | None
    scales_loss: bool
    limits: tuple[str, ...]
    inputs: Any
    side_by_side: tuple[str, ...]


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
    """What a run gave, reduced over all replicas. The last two are this worker's own.

    Attributes:
        notes: What the user should be warned of, once.
        waited: The seconds for which the run's rows were not ready.
    """

    losses: NDArray[Any]
    metrics: Metrics
    notes: frozenset[str] = frozenset()
    waited: float = 0.0


CONTEXT = "context"
"""The way to shard of an `input_fn` that does so itself."""


@dataclass(frozen=True)
class InputFn:
    """All it takes to build a user's pipeline on a worker."""

    fn: Callable[..., Any]
    params: Any
    shard: str
    seed: int
    prefetch_to_device: bool


@dataclass(frozen=True)
class PipelineInfo:
    """What a worker found out about its pipeline. All workers must find the same."""

    shard: str
    batch_size: int
    spec: str
    is_endless: bool


@dataclass(frozen=True)
class Pulled:
    """Batches that a worker has taken from its pipeline: the rows of each, and what they cost."""

    rows: NDArray[Any]
    size: int
    seconds: float
    fingerprint: int
