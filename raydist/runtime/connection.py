"""Connects to the Ray cluster that is there or starts an embedded one, and opens sockets."""

import atexit
import contextlib
import logging
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator

import ray

from raydist.runtime import ray_compat
from raydist.util.log import logger, quiet_start

# Logical CPUs beyond the real ones, on which Ray Data can run while workers hold the rest.
SPARE_CPUS = 2
LOOPBACK = "127.0.0.1"
# How many callers may wait at a port while its worker still imports TensorFlow.
BACKLOG = 4096
# A socket's path may have 103 bytes, and Ray adds up to 68 to that of its folder.
_LONGEST_PATH = 35

_folders: list["RayFolder"] = []
_embedded_nodes: dict[str, "RayFolder"] = {}


class RayFolder:
    """Creates a folder that only this user can enter, and removes it at exit unless it is kept.

    It holds an embedded Ray's logs, sockets and spilled rows. Left to itself, Ray uses `/tmp/ray`,
    opens it to every user of the machine, and never empties it.

    Attributes:
        short_path: The value for `RAY_TMPDIR`. It leads to the folder, through a link if need be.
    """

    def __init__(self) -> None:
        parent = os.path.abspath(ray_compat.temp_folder())
        os.makedirs(parent, exist_ok=True)
        self._path = tempfile.mkdtemp(prefix="raydist-", dir=parent)
        self.short_path = self._path
        if len(os.fsencode(self._path)) > _LONGEST_PATH:
            self.short_path = tempfile.mkdtemp(prefix="raydist-", dir="/tmp")
            inner = os.path.join(self._path, "ray")
            os.mkdir(inner)
            os.symlink(inner, os.path.join(self.short_path, "ray"))
        self._is_kept = False
        _folders.append(self)

    def keep(self) -> None:
        """Keeps the folder beyond this process, and says where the logs are the first time."""
        if not self._is_kept:
            self._is_kept = True
            # Ray's own link to its session may go through `short_path`, which is not kept.
            session = os.path.realpath(os.path.join(self._path, "ray", "session_latest"))
            logger.info("Ray's logs are kept in %s", os.path.join(session, "logs"))

    def close(self) -> None:
        """Removes what is not kept. Ray must have ended."""
        if self.short_path != self._path:
            shutil.rmtree(self.short_path, ignore_errors=True)
        if not self._is_kept:
            shutil.rmtree(self._path, ignore_errors=True)


def _close_all() -> None:
    """Shuts Ray down at exit and removes its folders, but keeps them if the script has failed."""
    # Python leaves there the exception that has ended a script. At a prompt, it ended nothing.
    has_failed = isinstance(getattr(sys, "last_value", None), Exception) and not hasattr(sys, "ps1")
    if _folders:
        # Ray's own exit handler is older than this one, so it would run too late.
        ray_compat.shut_down_at_exit()
    for folder in _folders:
        if has_failed:
            folder.keep()
        folder.close()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_folders.clear)


def connect() -> None:
    """Connects to Ray if need be, and starts an embedded one if no cluster is there.

    An embedded Ray stays until the process ends, since Datasets and other Trainers use it too.
    """
    if not ray.is_initialized():
        # Ray draws from Python's generator as it starts.
        state = random.getstate()
        try:
            with _keeping_scripts_handler():
                _start()
        finally:
            random.setstate(state)


@contextlib.contextmanager
def _keeping_scripts_handler() -> Iterator[None]:
    """Puts back the script's own handler of SIGTERM, which Ray replaces as it starts."""
    handler = signal.getsignal(signal.SIGTERM)
    module = str(getattr(handler, "__module__", ""))
    is_scripts = callable(handler) and not module.startswith(("ray.", "raydist."))
    try:
        yield
    finally:
        if is_scripts and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def current_job() -> tuple[str, str] | None:
    """Returns ids that tell this connection to Ray from earlier ones, or `None` without one."""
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
    folder = RayFolder()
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
    """Returns whether raydist itself has started the Ray that this process is connected to."""
    return ray.get_runtime_context().get_node_id() in _embedded_nodes


def keep_logs() -> None:
    """Keeps an embedded Ray's logs beyond this process, and says where. Call it after a failure."""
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
    """Returns whether a TCP connection to `host:port` can be made in time."""
    try:
        socket.create_connection(split_address(address), seconds).close()
    except OSError:
        return False
    return True
