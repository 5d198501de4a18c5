"""Chooses the nodes that the input runs on, in proportion to the CPUs that they can spare."""

import math
import time
from collections.abc import Mapping
from typing import Any

import ray

from raydist.runtime import connection, ray_compat

_REFRESH_SECS = 1.0
_MOST_CPUS = 256
_NODE_ID = "ray.io/node-id"


def shares(free: Mapping[str, float], total: Mapping[str, float]) -> dict[str, float]:
    """Returns how many CPUs the input may use on each node.

    Those are the free ones. If less than a third of the cluster's are free, it may use at least a
    third of each node's, which it then shares with the workers.
    """
    if sum(free.values()) >= max(sum(total.values()) // 3, 1):
        return dict(free)
    return {node: max(free[node], total[node] / 3) for node in free}


class Nodes:
    """Gives a view of the cluster that is at most a second old, so new nodes get work at once.

    Args:
        cpus: How many CPUs the input may use, if the cluster has as many. By default it takes those
            that the nodes can spare.
    """

    def __init__(self, cpus: int | None = None) -> None:
        connection.connect()
        self._asked = cpus
        self._refreshed_at = -math.inf
        self._credits: dict[str, float] = {}
        self._is_embedded = connection.is_embedded()
        self._ray_job = connection.current_job()

    def is_connected(self) -> bool:
        """Returns whether the Ray session that this was made in is still running."""
        return connection.current_job() == self._ray_job

    def cpus(self) -> int:
        """Returns how many CPUs the input may keep busy just now."""
        self._refresh()
        if self._asked:
            return min(self._asked, max(int(self._totals.get("CPU", 0)), 1))
        return min(max(int(sum(self._shares.values())), 1), _MOST_CPUS)

    def alive(self) -> frozenset[str]:
        self._refresh()
        return frozenset(self._alive)

    def store_bytes(self) -> int:
        """Returns the size of the object stores on the input's nodes, where its blocks stay."""
        self._refresh()
        used = [node for node, cpus in self._shares.items() if cpus] or list(self._shares)
        return int(sum(self._alive[node].get("object_store_memory", 0) for node in used))

    def resources(self) -> dict[str, float]:
        """Returns the resources of the whole cluster."""
        self._refresh()
        return self._totals

    def next_node(self) -> dict[str, Any]:
        """Returns Ray's options for placing the next task or actor.

        Nodes take turns. If the chosen one is gone, Ray tries those that have a share first.
        """
        self._refresh()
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

    def _refresh(self) -> None:
        if time.monotonic() - self._refreshed_at < _REFRESH_SECS:
            return
        free = ray_compat.free_cpus()
        draining = ray_compat.draining_nodes()
        alive = {each["NodeID"]: each["Resources"] for each in ray.nodes() if each["Alive"]}
        self._alive: dict[str, dict[str, float]] = alive
        total = {node: alive[node].get("CPU", 0) for node in alive.keys() - draining}
        surplus = connection.SPARE_CPUS if self._is_embedded else 0
        self._shares = shares({node: max(free.get(node, 0) - surplus, 0) for node in total}, total)
        self._totals: dict[str, float] = ray.cluster_resources()
        self._refreshed_at = time.monotonic()
