"""Computes what a `ScalingConfig` asks for, and whether nodes can give it, by pure functions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from raydist.errors import ConfigError
from raydist.util import checks

Resources = Mapping[str, float]

_HONOURED = (
    "num_workers",
    "use_gpu",
    "use_tpu",
    "accelerator_type",
    "topology",
    "resources_per_worker",
    "placement_strategy",
    "label_selector",
)
_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")


@dataclasses.dataclass(frozen=True)
class ResourceRequest:
    """Describes the resources that a group of workers needs.

    Attributes:
        workers: The most workers that the group may have.
        resources: What each worker reserves.
        cpus: The CPUs that the user has set for each worker, if any.
        devices: Each worker's replicas. For a TPU, only the worker can tell.
        fewest: The fewest workers that will do, if the group is elastic.
    """

    workers: int
    resources: Resources
    strategy: str = "PACK"
    labels: Sequence[Mapping[str, str]] | None = None
    cpus: float | None = None
    devices: int = 1
    fewest: int | None = None
    accelerator: str = "CPU"

    @property
    def least(self) -> int:
        """Returns the fewest workers that the group can start with."""
        return min(self.fewest or self.workers, self.workers)

    def __str__(self) -> str:
        labels = f", labels {list(self.labels)}" if self.labels else ""
        workers = "1 worker" if self.workers == 1 else f"{self.workers} workers"
        return f"{workers} with {describe(self.resources)} each ({self.strategy}{labels})"


def from_scaling(scaling: Any) -> ResourceRequest:
    """Checks a Ray `ScalingConfig`, and returns the request that it makes.

    `scaling` has no type here, since Ray's annotations are those of an older class.
    """
    from ray.train import ScalingConfig

    checks.instance("scaling", scaling, ScalingConfig, "ray.train.ScalingConfig or None")
    for field in dataclasses.fields(scaling):
        value = getattr(scaling, field.name)
        if field.name not in _HONOURED and value != field.default:
            raise ConfigError(
                f"raydist can't honour ScalingConfig({field.name}={value!r}). It takes "
                f"{', '.join(_HONOURED)}."
            )
    counts = scaling.num_workers
    if not isinstance(counts, tuple):
        counts = (counts,)
    fewest = checks.whole("ScalingConfig's num_workers", counts[0])
    workers = checks.whole("ScalingConfig's num_workers", counts[-1], least=fewest)
    if fewest < workers and scaling.placement_strategy != "PACK":
        raise ConfigError(
            f"placement_strategy={scaling.placement_strategy!r} can't be honoured for an elastic "
            "group, whose workers are placed one by one. Leave it out."
        )
    if scaling.placement_strategy not in _STRATEGIES:
        raise ConfigError(
            f"placement_strategy must be one of {checks.listed(_STRATEGIES)}; "
            f"got {scaling.placement_strategy!r}."
        )
    given = dict(scaling.resources_per_worker or {})
    accelerator = "GPU" if scaling.use_gpu else "TPU" if scaling.use_tpu else "CPU"
    if scaling.use_tpu:
        _check_one_host(scaling, workers)
    elif scaling.topology or (scaling.accelerator_type and not scaling.use_gpu):
        raise ConfigError("topology needs use_tpu, and accelerator_type needs that or use_gpu.")
    # As in Ray Train, a worker with an accelerator reserves no CPU unless it is told to.
    resources = {name: amount for name, amount in {accelerator: 1, **given}.items() if amount}
    if scaling.accelerator_type:
        resources.setdefault(f"accelerator_type:{scaling.accelerator_type}", 0.001)
    if resources.get("GPU", 0) % 1:
        raise ConfigError(
            f"A worker needs whole GPUs, since NCCL can't share one; got {resources['GPU']:g}."
        )
    if not resources or min(resources.values()) < 0:
        raise ConfigError(f"resources_per_worker must ask for more than nothing; got {given!r}.")
    labels = getattr(scaling, "label_selector", None)
    labels = [labels] * workers if isinstance(labels, Mapping) else labels
    return ResourceRequest(
        workers,
        resources,
        scaling.placement_strategy,
        labels,
        given.get("CPU"),
        int(resources.get("GPU", 1)),
        fewest,
        accelerator,
    )


def _check_one_host(scaling: Any, workers: int) -> None:
    from ray.util.tpu import get_tpu_worker_resources

    hosts = workers
    if scaling.topology and scaling.accelerator_type:
        hosts = max(get_tpu_worker_resources(scaling.topology, scaling.accelerator_type)[0], hosts)
    elif scaling.topology:
        raise ConfigError("topology needs an accelerator_type, such as 'TPU-V4'.")
    if hosts > 1:
        raise ConfigError(
            f"The TPU slice {scaling.accelerator_type} {scaling.topology} with num_workers={workers} "
            f"takes {hosts} hosts, and raydist trains on one TPU host. Choose a topology of one "
            "host, and num_workers=1: its cores are the replicas."
        )


def room(request: ResourceRequest, has: Resources) -> int:
    """Returns how many of the request's workers fit into these resources."""
    return min(int(has.get(name, 0) / amount + 1e-6) for name, amount in request.resources.items())


def fits(request: ResourceRequest, nodes: Sequence[Resources]) -> bool:
    """Returns whether idle nodes with these totals could hold the workers."""
    rooms = [room(request, node) for node in nodes]
    if request.strategy == "STRICT_PACK":
        return max(rooms, default=0) >= request.workers
    if request.strategy == "STRICT_SPREAD":
        rooms = [min(each, 1) for each in rooms]
    return sum(rooms) >= request.workers


def matches(selector: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    """Returns whether labels match a Ray selector: `value`, `in(a,b)`, or either behind a `!`."""
    for key, rule in selector.items():
        body = rule.removeprefix("!")
        is_list = body.startswith("in(") and body.endswith(")")
        values = [each.strip() for each in body[3:-1].split(",")] if is_list else [body]
        if (labels.get(key) in values) == rule.startswith("!"):
            return False
    return True


def threads(cpus: float | None, cores: int, neighbours: int) -> int:
    """Returns a worker's threads: its share of the node's cores, but no more than `cpus` if set."""
    share = cores // neighbours
    return max(min(share, int(cpus)) if cpus else share, 1)


def describe(resources: Resources) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items())
