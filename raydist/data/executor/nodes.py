"""Which nodes the input runs on: those with CPUs to spare, in proportion to how many."""

import math
import time
from collections.abc import Mapping
from typing import Any

import ray

from raydist.runtime import connection, ray_compat

_LOOK_SECS = 1.0
_MOST_CPUS = 256
_NODE_ID = "ray.io/node-id"


def shares(free: Mapping[str, float], total: Mapping[str, float]) -> dict[str, float]:
    """The CPUs that the input may use on each node.

    Those are the free ones. If there are too few to feed the rest, it shares the workers' too.
    """
    if sum(free.values()) >= max(sum(total.values()) // 3, 1):
        return dict(free)
    return {node: max(free[node], total[node] / 3) for node in free}


class Nodes:
    """A view of the cluster that is a second old at most, so that new nodes get work at once."""

    def __init__(self) -> None:
        connection.connect()
        self._looked = -math.inf
        self._credits: dict[str, float] = {}
        self._is_embedded = connection.is_embedded()
        self._ray_job = connection.current_job()

    def is_connected(self) -> bool:
        """Returns whether the Ray that it was made in is still there."""
        return connection.current_job() == self._ray_job

    def cpus(self) -> int:
        """Returns how many CPUs the input may keep busy just now."""
        self._look()
        return min(max(int(sum(self._shares.values())), 1), _MOST_CPUS)

    def alive(self) -> frozenset[str]:
        self._look()
        return frozenset(self._alive)

    def store_bytes(self) -> int:
        """On the nodes that the input runs on, since that is where its blocks stay."""
        self._look()
        used = [node for node, cpus in self._shares.items() if cpus] or list(self._shares)
        return int(sum(self._alive[node].get("object_store_memory", 0) for node in used))

    def resources(self) -> dict[str, float]:
        """Returns the resources of the whole cluster."""
        self._look()
        return self._totals

    def next_node(self) -> dict[str, Any]:
        """Returns Ray's options for placing the next task or actor.

        Nodes take turns. If the chosen one is gone, Ray tries those that have a share first.
        """
        self._look()
        weights = {node: cpus for node, cpus in self._shares.items() if cpus}
        if not weights or len(self._shares) == 1:
            return {}
        credits = {node: self._credits.get(node, 0) + cpus for node, cpus in weights.items()}
        chosen = max(credits, key=credits.__getitem__)
        self._credits = {**credits, chosen: credits[chosen] - sum(weights.values())}
        others = ",".join(sorted(self._shares.keys() - weights.keys()))
        fallbacks = [{_NODE_ID: f"!in({others})"}, {}] if others else [{}]
        return {
            "scheduling_strategy": "SPREAD",
            "label_selector": {_NODE_ID: chosen},
            "fallback_strategy": [{"label_selector": each} for each in fallbacks],
        }

    def _look(self) -> None:
        if time.monotonic() - self._looked < _LOOK_SECS:
            return
        free = ray_compat.free_cpus()
        draining = ray_compat.draining_nodes()
        alive = {each["NodeID"]: each["Resources"] for each in ray.nodes() if each["Alive"]}
        self._alive: dict[str, dict[str, float]] = alive
        total = {node: alive[node].get("CPU", 0) for node in alive.keys() - draining}
        unreal = connection.SPARE_CPUS if self._is_embedded else 0
        self._shares = shares({node: max(free.get(node, 0) - unreal, 0) for node in total}, total)
        self._totals: dict[str, float] = ray.cluster_resources()
        self._looked = time.monotonic()
