"""Joins the Ray cluster that is there, or starts an embedded one."""

import contextlib
import logging
import os
import random
import socket
from collections.abc import Iterator

import ray

from raydist.runtime import ray_compat, temp_folder
from raydist.util.log import logger, quiet_start

# Logical CPUs beyond the real ones, on which Ray Data can run while workers hold the rest.
SPARE_CPUS = 2
LOOPBACK = "127.0.0.1"
# How many callers may wait at a port while its worker still imports TensorFlow.
BACKLOG = 4096

_embedded_nodes: dict[str, temp_folder.RayFolder] = {}


def connect() -> None:
    """An embedded Ray stays until the process ends, since Datasets and other Trainers use it too."""
    if not ray.is_initialized():
        # Ray draws from Python's generator as it starts.
        state = random.getstate()
        try:
            _start()
        finally:
            random.setstate(state)


def current_job() -> tuple[str, str] | None:
    """What tells this connection to Ray from one that was shut down."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_job_id(), context.get_node_id()


def _start() -> None:
    address = ray_compat.existing_address()
    # A `ray start` that was killed leaves its address behind.
    if address and (os.environ.get("RAY_ADDRESS") or reaches(address)):
        ray.init(logging_level=logging.WARNING)
        return
    logger.info("starting Ray on this machine")
    # Ray's child processes read these.
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    folder = temp_folder.RayFolder()
    settings["RAY_TMPDIR"] = folder.short_path
    try:
        with _environment(settings), ray_compat.private_node(), quiet_start():
            ray.init(
                address="local",
                num_cpus=ray_compat.cores() + SPARE_CPUS,
                include_dashboard=False,
                logging_level=logging.WARNING,
            )
    except Exception:
        folder.keep()
        raise
    _embedded_nodes[ray.get_runtime_context().get_node_id()] = folder


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def is_embedded() -> bool:
    return ray.get_runtime_context().get_node_id() in _embedded_nodes


def keep_logs() -> None:
    """After a failure: an embedded Ray's logs outlast this process, and the user is told where."""
    if ray.is_initialized() and is_embedded():
        _embedded_nodes[ray.get_runtime_context().get_node_id()].keep()


def listen(one_machine: bool) -> socket.socket:
    """Listens on a free port: of loopback if all callers are on this machine, or else of the node."""
    ip = LOOPBACK if one_machine else ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    return socket.create_server((ip, 0), family=family, backlog=BACKLOG)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def reaches(address: str, seconds: float = 5.0) -> bool:
    try:
        socket.create_connection(split_address(address), seconds).close()
    except OSError:
        return False
    return True
