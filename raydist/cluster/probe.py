"""Looks at this process from a thread of its own, while a call may be stuck."""

import importlib.util
import os
import sys
import sysconfig
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from raydist.cluster.stalls import ProbeReply
from raydist.runtime import connection

_CONNECT_SECS = 0.5


def look(phase: str, rank: int, addresses: Sequence[str]) -> ProbeReply:
    """Returns what this worker is doing, from a thread of its own, while a call may be stuck.

    It tries to reach only the chief and its neighbours, so it takes no longer in a large group.
    """
    started = time.monotonic()
    cpu_secs = time.process_time()
    peers = []
    if addresses:
        peers = sorted({each % len(addresses) for each in (0, rank - 1, rank + 1)} - {rank})
    with ThreadPoolExecutor(3) as pool:
        reached = pool.map(lambda peer: connection.reaches(addresses[peer], _CONNECT_SECS), peers)
        time.sleep(0.1)
    busy = (time.process_time() - cpu_secs) / (time.monotonic() - started)
    unreachable = tuple(peer for peer, ok in zip(peers, reached, strict=True) if not ok)
    return ProbeReply(phase, _users_stack(), busy, unreachable)


def _users_stack() -> str:
    """Returns the stack of a thread that runs users' code, from its first such frame, or ""."""
    specs = [
        importlib.util.find_spec(name) for name in ("raydist", "ray", "tensorflow", "keras", "tqdm")
    ]
    known = tuple(os.path.dirname(spec.origin) + os.sep for spec in specs if spec and spec.origin)

    python = sysconfig.get_path("stdlib")

    def is_users(file: str) -> bool:
        is_python = file.startswith(python) and "-packages" not in file
        return not (is_python or file.startswith((*known, "<frozen", "python/ray")))

    for frame in sys._current_frames().values():
        stack = traceback.extract_stack(frame)
        if own := [at for at, each in enumerate(stack) if is_users(each.filename)]:
            return "".join(traceback.format_list(stack[own[0] :])).rstrip()
    return ""
