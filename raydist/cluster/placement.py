"""Reserves the workers' resources, or says why it can't."""

import dataclasses
import math
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from raydist import ray_private, runtime
from raydist.cluster import request as requests
from raydist.cluster.request import Request
from raydist.errors import ClusterError
from raydist.log import Waiting


def place(request: Request) -> Any:
    """A placement group that is ready, with a bundle for each worker."""
    request = _adapted(request)
    can_grow = not runtime.is_embedded() and ray_private.has_autoscaler()
    if not can_grow and not _fits_now(request):
        raise _shortage(request, "it has no autoscaler")
    labels: Any = request.labels and [dict(each) for each in request.labels]
    group = placement_group(
        [dict(request.resources)] * request.workers, request.strategy, bundle_label_selector=labels
    )
    try:
        waiting = Waiting(first_secs=5)
        while not group.wait(1):
            if can_grow and not _fits_now(request) and ray_private.autoscaler_gave_up(group):
                raise _shortage(request, "its autoscaler may not start nodes that would do")
            waiting.tick(lambda: f"room for {request}; free now: {_free(request)}")
    except BaseException:
        remove_placement_group(group)
        raise
    return group


def leaves_room_for_data(request: Request | None, cpus: int = runtime.SPARE_CPUS) -> bool:
    """Whether Ray Data would still get CPUs once `request`, if there is one, has been placed."""
    needed = 0 if request is None else request.workers * _adapted(request).resources.get("CPU", 0)
    return bool(ray.available_resources().get("CPU", 0) - needed >= cpus)


def _adapted(request: Request) -> Request:
    """On an embedded Ray, more workers than cores share them, unless the user set their CPUs."""
    if request.cpus is not None or not runtime.is_embedded():
        return request
    share = math.floor(min(ray_private.cores() / request.workers, 1) * 1000) / 1000
    return dataclasses.replace(request, resources={**request.resources, "CPU": share})


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _fits_now(request: Request) -> bool:
    """Workers with the same labels are checked together, and so are all of them."""
    nodes = _nodes()
    if runtime.is_embedded():
        nodes = [
            {**node, "Resources": {**node["Resources"], "CPU": ray_private.cores()}}
            for node in nodes
        ]
    selectors = list(request.labels or ())
    for selector, workers in [
        ({}, request.workers),
        *((each, selectors.count(each)) for each in selectors),
    ]:
        usable = [node["Resources"] for node in nodes if requests.matches(selector, node["Labels"])]
        if not requests.fits(dataclasses.replace(request, workers=workers), usable):
            return False
    return True


def _free(request: Request) -> str:
    free = ray.available_resources()
    return requests.describe({name: free.get(name, 0) for name in request.resources})


def _shortage(request: Request, why: str) -> ClusterError:
    keys = {key for selector in request.labels or () for key in selector}
    lines = []
    for node in _nodes():
        has = {name: node["Resources"].get(name, 0) for name in request.resources}
        if runtime.is_embedded() and "CPU" in has:
            has["CPU"] = ray_private.cores()
        labels = "".join(f", {key}={node['Labels'].get(key)}" for key in sorted(keys))
        lines.append(f"  {node['NodeManagerAddress']}: {requests.describe(has)}{labels}")
    return ClusterError(
        f"The cluster can never hold {request}, and {why}. Its nodes have:\n"
        + "\n".join(lines[:20])
        + "\nLower num_workers or resources_per_worker, or add nodes."
    )
