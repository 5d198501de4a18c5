"""Keeps a second job out of a `model_dir` that is in use."""

import contextlib
import errno
import fcntl
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow.fs

from raydist.errors import CheckpointError
from raydist.util.log import logger

NAME = "owner.json"
RENEW_SECS = 5.0
# A lease that misses this many renewals is taken over.
MISSED_RENEWALS = 4
# A lease that looks older than this has expired. A younger one may come from a clock that is off,
# so `is_held` waits to see whether it is renewed.
_CLOCKS_DIFFER_SECS = 600


@contextlib.contextmanager
def held(filesystem: pyarrow.fs.FileSystem, folder: str) -> Iterator[None]:
    """Holds `folder` for this process, or raises `CheckpointError` if another job has it.

    On a disk this is a file lock, which ends with its process. Elsewhere, such as on an object
    store, it is a lease that a thread renews, which is best effort.
    """
    path = f"{folder}/{NAME}"
    owner = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "boot": _process_space(),
        "token": secrets.token_hex(8),
    }
    with contextlib.ExitStack() as stack:
        if isinstance(filesystem, pyarrow.fs.LocalFileSystem):
            file = stack.enter_context(open(path, "a"))
            if _lock(file, filesystem, path):
                file.truncate(0)
                file.write(json.dumps(owner))
                file.flush()
                stack.callback(file.truncate, 0)
                yield
                return
        stack.enter_context(_leased(filesystem, path, owner))
        yield


def is_held(filesystem: pyarrow.fs.FileSystem, folder: str) -> bool:
    """Returns whether a living process holds `folder`. It writes nothing."""
    path = f"{folder}/{NAME}"
    owner = _read(filesystem, path)
    if not owner or _is_gone(owner):
        return False
    if "renewed" not in owner:
        with open(path) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError:
                return True
        return False
    silence = time.time() - owner["renewed"]
    if abs(silence) < MISSED_RENEWALS * RENEW_SECS:
        return True
    if silence > _CLOCKS_DIFFER_SECS:
        return False
    time.sleep(1.5 * RENEW_SECS)
    return _read(filesystem, path) not in (owner, {})


def _lock(file: TextIO, filesystem: pyarrow.fs.FileSystem, path: str) -> bool:
    """Locks `file`, or raises if it is locked. Returns false if the file system has no locks."""
    # `is_held` takes the lock for a moment.
    for pause in (0, 0.05, 0.25):
        time.sleep(pause)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                return False
    raise _in_use(path, _read(filesystem, path))


@contextlib.contextmanager
def _leased(filesystem: pyarrow.fs.FileSystem, path: str, owner: dict[str, Any]) -> Iterator[None]:
    """Takes the lease, renews it in a thread, and gives it up at the end."""
    _wait_for_expiry(filesystem, path)
    done = threading.Event()

    def write() -> None:
        with filesystem.open_output_stream(path) as stream:
            stream.write(json.dumps({**owner, "renewed": time.time()}).encode())

    def renew() -> None:
        while not done.wait(RENEW_SECS):
            with contextlib.suppress(OSError):
                write()

    write()
    found = _read(filesystem, path)
    if found.get("token") != owner["token"]:
        raise _in_use(path, found)
    renewer = threading.Thread(target=renew, name="raydist-lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join(RENEW_SECS)
        with contextlib.suppress(OSError):
            if _read(filesystem, path).get("token") == owner["token"]:
                filesystem.delete_file(path)


def _wait_for_expiry(filesystem: pyarrow.fs.FileSystem, path: str) -> None:
    """Waits until the lease is free or has missed its renewals, and raises if it is renewed.

    Clocks differ and process ids are reused, so the time and the id in the file can't settle that.
    """
    first = _read(filesystem, path)
    if not first or _is_gone(first):
        return
    pid = first.get("pid")
    host = first.get("host")
    logger.info("waiting to see whether process %s on %s still uses the model_dir", pid, host)
    for _ in range(4 * MISSED_RENEWALS):
        time.sleep(RENEW_SECS / 4)
        now = _read(filesystem, path)
        if not now:
            return
        if now != first:
            raise _in_use(path, now)


def _is_gone(owner: dict[str, Any]) -> bool:
    """Returns whether the owner was a process of this machine that has ended."""
    is_here = bool(owner.get("boot")) and owner["boot"] == _process_space()
    return is_here and not os.path.exists(f"/proc/{owner['pid']}")


def _process_space() -> str:
    """Returns a text that is equal for two processes only if each can see the other's id."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def _read(filesystem: pyarrow.fs.FileSystem, path: str) -> dict[str, Any]:
    # On S3, Arrow gets the size and then that many bytes. A renewal in between can cut them short.
    for _ in range(2):
        with (
            contextlib.suppress(FileNotFoundError, ValueError, TypeError),
            filesystem.open_input_stream(path) as stream,
        ):
            return dict(json.loads(stream.read()))
    return {}


def _in_use(path: str, owner: dict[str, Any]) -> CheckpointError:
    who = f" by process {owner.get('pid')} on {owner.get('host')}" if owner else ""
    return CheckpointError(
        f"The model_dir of {path} is in use{who}. Stop that job, or train in another model_dir."
    )
