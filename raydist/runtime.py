"""Joins the Ray cluster that is there, or starts an embedded one."""

import contextlib
import logging
import os
import random
import socket
from collections.abc import Iterator

import ray

from raydist import ray_compat
from raydist.log import logger, quiet_start

# Logical CPUs beyond the real ones, on which Ray Data can run while workers hold the rest.
SPARE_CPUS = 2

_embedded_nodes: set[str] = set()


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
    with _environment(settings), ray_compat.private_node(), quiet_start():
        ray.init(
            address="local",
            num_cpus=ray_compat.cores() + SPARE_CPUS,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
    _embedded_nodes.add(ray.get_runtime_context().get_node_id())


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


def listen() -> socket.socket:
    """On a free port of this node's address."""
    ip = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    return socket.create_server((ip, 0), family=family, backlog=4096)


def reaches(address: str, seconds: float = 5.0) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), seconds).close()
    except OSError:
        return False
    return True
