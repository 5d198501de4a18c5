"""Reserves the workers' resources, or says why it can't."""

import dataclasses
import math
import time
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from raydist.cluster import request as requests
from raydist.cluster.request import ResourceRequest
from raydist.errors import ClusterError, ConfigError
from raydist.runtime import connection, ray_compat
from raydist.util.log import Waiting


@dataclasses.dataclass(frozen=True)
class Bundle:
    """Identifies one worker's bundle of a placement group, and its node.

    In a borrowed group one bundle may hold several workers, which `place` numbers.
    """

    group: PlacementGroup
    index: int
    node_id: str
    place: int = 0


class Reservation:
    """Holds the workers' resources, in placement groups of its own.

    A fixed group is placed all at once. An elastic one has a placement group for each worker, and
    those that are pending are what Ray's autoscaler sees as demand.
    """

    def __init__(self, request: ResourceRequest) -> None:
        request = _adapted(request)
        self._request = request
        self._least = dataclasses.replace(
            request,
            workers=request.least,
            labels=request.labels and request.labels[: request.least],
        )
        self._can_grow = not connection.is_embedded() and ray_compat.has_autoscaler()
        self._is_fixed = request.least == request.workers
        if self._is_fixed and not self._can_grow and not _fits_nodes(request):
            raise _shortage(request, "it has no autoscaler")
        if connection.is_embedded() and not _fits_nodes(self._least):
            raise _shortage(self._least, "it has no autoscaler")
        ranks = range(request.workers)
        self._ranks = [list(ranks)] if self._is_fixed else [[rank] for rank in ranks]
        self._groups = [self._reserve(each) for each in self._ranks]

    def ready(self) -> list[Bundle]:
        """Returns the bundles that a worker may start on now."""
        return self._poll()[0]

    def wait(self) -> list[Bundle]:
        """Waits until enough bundles are ready, and returns them.

        Call it with no worker running, since it gives up the bundles on draining nodes.
        """
        waiting = Waiting(first_secs=5)
        count = -1
        while True:
            ready, draining = self._poll()
            for at in draining:
                remove_placement_group(self._groups[at])
                self._groups[at] = self._reserve(self._ranks[at])
            # Ray places groups one by one, so more may be just about to come.
            if len(ready) == self._request.workers or self._request.least <= len(ready) == count:
                return ready
            count = len(ready)
            if (
                self._can_grow
                and not _fits_nodes(self._least)
                and ray_compat.autoscaler_gave_up(self._groups[0])
            ):
                raise _shortage(self._least, "its autoscaler may not start nodes that would do")
            waiting.tick(lambda: f"room for {self._least}; free now: {_free(self._request)}")
            if self._is_fixed:
                self._groups[0].wait(0.5)
            time.sleep(0.02 if self._is_fixed else 0.3)

    def close(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())

    def _poll(self) -> tuple[list[Bundle], list[int]]:
        """Returns the ready bundles, and the indices of the placement groups on draining nodes."""
        draining = ray_compat.draining_nodes()
        alive = {node["NodeID"] for node in _nodes()}
        ready = []
        leaving = []
        for at, group in enumerate(self._groups):
            table = ray.util.placement_group_table(group)
            nodes = [table["bundles_to_node_id"][index] for index in range(len(self._ranks[at]))]
            if draining & set(nodes):
                leaving.append(at)
            elif table["state"] == "CREATED" and alive >= set(nodes):
                ready += [Bundle(group, index, node) for index, node in enumerate(nodes)]
        return ready, leaving

    def _reserve(self, ranks: list[int]) -> PlacementGroup:
        request = self._request
        labels: Any = request.labels and [dict(request.labels[rank]) for rank in ranks]
        group: PlacementGroup = placement_group(
            [dict(request.resources)] * len(ranks), request.strategy, bundle_label_selector=labels
        )
        return group


class BorrowedReservation:
    """Uses room in the placement group that the driver runs in, such as a Tune trial's.

    Trials that each held a little and waited for more would deadlock, so nothing more is asked for.
    """

    def __init__(self, request: ResourceRequest, group: PlacementGroup) -> None:
        self._group = group
        rooms = [requests.room(request, bundle) for bundle in group.bundle_specs]
        # The driver is in the first bundle, so that one is used last.
        places = [
            (index, at) for index, room in reversed(list(enumerate(rooms))) for at in range(room)
        ]
        self._places = places[: request.workers]
        if request.labels or request.strategy != "PACK":
            raise ConfigError(
                "Inside a Tune trial or another placement group, that group decides where workers "
                "go. Leave out placement_strategy and label_selector."
            )
        if len(places) < request.least:
            raise ClusterError(
                f"This Trainer runs in a placement group of {group.bundle_specs}, which can't hold "
                f"{request}. For a Tune trial, use tune.with_resources(trainable, "
                f"tune.PlacementGroupFactory([{{}}] + [{dict(request.resources)}] * {request.workers}))."
            )

    def ready(self) -> list[Bundle]:
        table = ray.util.placement_group_table(self._group)
        nodes = table["bundles_to_node_id"]
        is_whole = table["state"] == "CREATED"
        return [
            Bundle(self._group, index, nodes[index], at) for index, at in self._places if is_whole
        ]

    def wait(self) -> list[Bundle]:
        waiting = Waiting(first_secs=5)
        while not (ready := self.ready()):
            waiting.tick(lambda: f"the placement group of {self._group.bundle_specs} to be whole")
            time.sleep(0.3)
        return ready

    def close(self) -> None:
        """Does nothing, since only the group's owner may remove it."""


def reserve(request: ResourceRequest) -> Reservation | BorrowedReservation:
    """Reserves the resources, inside the driver's own placement group if it runs in one."""
    group = ray.util.get_current_placement_group()
    return BorrowedReservation(request, group) if group else Reservation(request)


def leaves_room_for_data(
    request: ResourceRequest | None, cpus: int = connection.SPARE_CPUS
) -> bool:
    """Returns whether Ray Data would still get `cpus` once `request`, if any, has been placed."""
    needed = 0 if request is None else request.workers * _adapted(request).resources.get("CPU", 0)
    return bool(ray.available_resources().get("CPU", 0) - needed >= cpus)


def fills_cluster(request: ResourceRequest) -> bool:
    """Returns whether the workers fit into the cluster, but leave no CPU for Ray Data's tasks."""
    needed = request.workers * _adapted(request).resources.get("CPU", 0)
    return bool(needed and 0 <= ray.cluster_resources().get("CPU", 0) - needed < 1)


def without_cpus(request: ResourceRequest) -> ResourceRequest:
    """Returns a request for the same workers that takes no CPU from others, and waits for none."""
    if "CPU" not in request.resources:
        return request
    if ray.util.get_current_placement_group():  # Only what that group has can be asked for.
        return dataclasses.replace(request, resources={**request.resources, "CPU": 0.001})
    # Ray refuses an empty bundle, and would pack all tiny ones on one node.
    resources = {name: amount for name, amount in request.resources.items() if name != "CPU"}
    is_packed = request.strategy == "PACK"
    return dataclasses.replace(
        request,
        resources=resources or {"memory": 1},
        strategy="SPREAD" if is_packed else request.strategy,
        fewest=request.fewest if resources else None,
    )


def _adapted(request: ResourceRequest) -> ResourceRequest:
    """Returns the request as it is made on this cluster.

    A TPU worker takes all chips of its host. On an embedded Ray, more workers than cores share the
    cores, unless the user has set their CPUs.
    """
    if request.accelerator == "TPU":
        return _with_whole_host(request)
    if request.cpus is not None or "CPU" not in request.resources or not connection.is_embedded():
        return request
    share = math.floor(min(ray_compat.cores() / request.workers, 1) * 1000) / 1000
    return dataclasses.replace(request, resources={**request.resources, "CPU": share})


def _with_whole_host(request: ResourceRequest) -> ResourceRequest:
    """Asks for all TPU chips of a host. The worker uses them all, so no other job may get one."""
    counts = [node["Resources"]["TPU"] for node in _nodes() if node["Resources"].get("TPU")]
    chips = min((each for each in counts if each >= request.resources["TPU"]), default=None)
    if chips and request.resources["TPU"] not in (1, chips):
        raise ConfigError(f"A worker takes all {chips:g} TPU chips of its host. Ask for as many.")
    if not chips:
        return request
    return dataclasses.replace(request, resources={**request.resources, "TPU": chips})


def _nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _fits_nodes(request: ResourceRequest) -> bool:
    """Returns whether the live nodes could hold the request if they were idle.

    It checks all workers together, and then each set of workers with the same labels.
    """
    nodes = _nodes()
    if connection.is_embedded():
        nodes = [
            {**node, "Resources": {**node["Resources"], "CPU": ray_compat.cores()}}
            for node in nodes
        ]
    selectors = list(request.labels or ())
    labelled = [(each, selectors.count(each)) for each in selectors]
    for selector, workers in [({}, request.workers), *labelled]:
        usable = [node["Resources"] for node in nodes if requests.matches(selector, node["Labels"])]
        if not requests.fits(dataclasses.replace(request, workers=workers), usable):
            return False
    return True


def _free(request: ResourceRequest) -> str:
    free = ray.available_resources()
    return requests.describe({name: free.get(name, 0) for name in request.resources})


def _shortage(request: ResourceRequest, why: str) -> ClusterError:
    """Returns the error for a request that the cluster can never hold, with what its nodes have."""
    keys = {key for selector in request.labels or () for key in selector}
    lines = []
    for node in _nodes():
        has = {name: node["Resources"].get(name, 0) for name in request.resources}
        if connection.is_embedded() and "CPU" in has:
            has["CPU"] = ray_compat.cores()
        labels = "".join(f", {key}={node['Labels'].get(key)}" for key in sorted(keys))
        lines.append(f"  {node['NodeManagerAddress']}: {requests.describe(has)}{labels}")
    return ClusterError(
        f"The cluster can never hold {request}, and {why}. Its nodes have:\n"
        + "\n".join(lines[:20])
        + "\nLower num_workers or resources_per_worker, or add nodes."
    )
