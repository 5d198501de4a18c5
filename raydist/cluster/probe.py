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
    """Only the chief and the ring's neighbours are tried, so it takes no longer in a large group."""
    started = time.monotonic(), time.process_time()
    peers = (
        sorted({each % len(addresses) for each in (0, rank - 1, rank + 1)} - {rank})
        if addresses
        else []
    )
    with ThreadPoolExecutor(3) as pool:
        reached = pool.map(lambda peer: connection.reaches(addresses[peer], _CONNECT_SECS), peers)
        time.sleep(0.1)
    busy = (time.process_time() - started[1]) / (time.monotonic() - started[0])
    return ProbeReply(
        phase,
        _users_stack(),
        busy,
        tuple(peer for peer, ok in zip(peers, reached, strict=True) if not ok),
    )


def _users_stack() -> str:
    """From the first frame that is in neither Python's library nor the frameworks."""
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
