"""Holds the uses of Ray Core's names that are private or meant for Ray's own developers."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray._common import utils as common_utils
from ray._private import node, ray_constants, services, state, utils
from ray._private import worker as ray_worker
from ray.experimental import internal_kv

from raydist.util.log import Waiting


def cores() -> int:
    """Returns how many cores this process may use, with container limits taken into account."""
    return max(int(utils.get_num_cpus(override_docker_cpu_warning=True)), 1)


def existing_address() -> str | None:
    """Returns the address of the cluster that a plain `ray.init()` would connect to, if any."""
    address: str | None = services.get_ray_address_from_environment(None, None)  # type: ignore[arg-type]
    return None if address == "local" else address


@contextlib.contextmanager
def private_node() -> Iterator[None]:
    """Makes a Ray that starts in the block listen on loopback, without a cluster's services.

    Even with the dashboard and usage reports off, Ray starts a server that asks cloud metadata
    addresses where it is. Under `uv run` it would rebuild the environment for every worker.
    """
    patches = [
        (ray_constants, "ENABLE_RAY_CLUSTER", False),
        (ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        (node.Node, "start_api_server", lambda *_, **__: None),
        (node.Node, "start_monitor", lambda *_, **__: None),
    ]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in patches]
    for owner, name, value in patches:
        setattr(owner, name, value)
    try:
        yield
    finally:
        for owner, name, value in before:
            setattr(owner, name, value)


def keep_stdout_for_script() -> None:
    """Sends Ray's own notices to stderr from now on, and prints workers' stdout with no prefix.

    Ray has a setting only to drop all of them.
    """
    original = ray_worker.print_worker_logs

    def print_lines(data: dict[str, str], print_file: Any, ignore_prefix: bool = False) -> None:
        if data.get("pid") in ("autoscaler", "raylet"):
            print_file = sys.stderr
        is_scripts = print_file is sys.stdout and data.get("actor_name") == "worker"
        original(data, print_file, ignore_prefix or is_scripts)

    ray_worker.print_worker_logs = print_lines


def temp_folder() -> str:
    """Returns where Ray would make its temporary folder: `RAY_TMPDIR`, `TMPDIR` or `/tmp`."""
    return str(common_utils.get_default_system_temp_dir())


def shut_down_at_exit() -> None:
    """Does what Ray's own exit handler would: prints the workers' last lines, and ends them."""
    ray.shutdown(_exiting_interpreter=True)


def stored(key: str) -> bytes | None:
    """Returns the key's value in the cluster's key-value store."""
    value: bytes | None = internal_kv._internal_kv_get(key)
    return value


def store_once(key: str, value: bytes) -> bytes | None:
    """Stores a value unless the key has one, and returns the one that it has now."""
    return stored(key) if internal_kv._internal_kv_put(key, value, overwrite=False) else value


def forget(prefix: str) -> None:
    """Deletes the values whose keys begin with `prefix`."""
    internal_kv._internal_kv_del(prefix, del_by_prefix=True)


def free_cpus() -> dict[str, float]:
    """Returns the free CPUs of each live node, by its id."""
    return {node: free.get("CPU", 0) for node, free in state.available_resources_per_node().items()}


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


def is_dead(actor: Any) -> bool:
    return bool(state.actors(actor._actor_id.hex()).get("State") == "DEAD")


def has_autoscaler() -> bool:
    """Returns whether the cluster has an autoscaler.

    An autoscaler names the types of its nodes, which otherwise are unnamed, or `node_<id>`.
    """
    types = [each.ray_node_type_name for each in _status().cluster_resource_state.node_states]
    # The first version of the autoscaler reports here instead.
    legacy = internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS)
    if legacy:
        types += json.loads(legacy).get("autoscaler_report", {}).get("active_nodes", {})
    return any(name and not name.startswith("node_") for name in types)


def autoscaler_gave_up(group: Any) -> bool:
    """Returns whether the autoscaler has found that no nodes it may start would hold the group."""
    requests = _status().autoscaling_state.infeasible_gang_resource_requests
    return any(group.id.hex() in request.details for request in requests)


def _status() -> Any:
    from ray.core.generated import autoscaler_pb2

    worker: Any = ray._private.worker.global_worker
    reply = autoscaler_pb2.GetClusterStatusReply  # type: ignore[attr-defined]
    return reply.FromString(worker.gcs_client.get_cluster_status(timeout_s=10))


def own_node(address: str) -> str:
    """Waits for a Ray node to have started on this machine, and returns its id."""
    waiting = Waiting(first_secs=10)
    while True:
        alive = [
            each.hex()
            for each, info in _client(address).get_all_node_info().items()
            if info.state == info.ALIVE
        ]
        if found := set(alive) & services.find_node_ids():
            return str(found.pop())
        waiting.tick(lambda: f"a node of {address} to start on this machine")
        time.sleep(1)


def drain(address: str, node_id: str, deadline: float) -> bool:
    """Marks a node as preempted, and returns whether Ray accepted that.

    `deadline` is in seconds since 1970.
    """
    from ray.core.generated import autoscaler_pb2

    number = autoscaler_pb2.DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")  # type: ignore[attr-defined]
    return bool(
        _client(address).drain_node(node_id, number, "spot notice", int(deadline * 1000))[0]
    )


def _client(address: str) -> Any:
    native: Any = ray._raylet
    return native.GcsClient(address=services.canonicalize_bootstrap_address_or_die(address))
