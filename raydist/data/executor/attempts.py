"""Checks that a task of a Dataset gives the same blocks each time that Ray runs it.

Ray runs a task again when its process dies or one of its blocks is lost, and takes only the missing
blocks from the new attempt. If the task shuffles with no seed, that would repeat some rows and
drop others. So every task stores a checksum of each block before it gives it, in Ray's key-value
store, which outlasts the nodes.
"""

import atexit
import functools
import itertools
import pickle
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from ray import cloudpickle

from raydist.data.executor.nodes import Nodes
from raydist.errors import WorkerLostError
from raydist.runtime import ray_compat, ray_data_compat

_DIFFERED = "differed"


def remade() -> WorkerLostError:
    """Returns the error for a Dataset whose task gave other rows when Ray ran it again."""
    problem = "rows were lost, and the Dataset gave other ones when Ray made them again"
    return WorkerLostError(problem, of_input=True)


def compare_attempts(last: Any, nodes: Nodes) -> Callable[[], None]:
    """Has each step of a plan compare its attempts. The checksums last as long as the plan.

    Returns a function that raises if two attempts have differed. The task raises too, but that is
    not enough: if the error replaces a block that Ray has had already, Ray just ends the task.
    """
    prefix = f"raydist/blocks/{uuid.uuid4().hex}/"
    ray_data_compat.pass_blocks_through(last, functools.partial(_compared, prefix))

    def check() -> None:
        if nodes.is_connected() and ray_compat.stored(prefix + _DIFFERED):
            raise remade()

    def forget() -> None:
        atexit.unregister(forget)
        if nodes.is_connected():
            ray_compat.forget(prefix)

    weakref.finalize(last, forget)
    # A finalizer that runs at exit may find Ray gone.
    atexit.register(forget)
    return check


def _compared(prefix: str, step: int, blocks: Iterator[Any], task: int) -> Iterator[Any]:
    """Yields a task's blocks, and raises if one differs from that of an earlier attempt."""
    for index in itertools.count():
        key = f"{prefix}{step}/{task}/{index}"
        try:
            # The end is compared too, since an attempt may give fewer blocks.
            block = next(blocks, None)
            checksum = _checksum(block)
            if ray_compat.store_once(key, checksum) != checksum:
                raise remade()
        except Exception:
            if ray_compat.stored(key):
                ray_compat.store_once(prefix + _DIFFERED, b"yes")
            raise
        if block is None:
            return
        yield block


def _checksum(block: object) -> bytes:
    buffers: list[pickle.PickleBuffer] = []
    total = zlib.crc32(cloudpickle.dumps(block, 5, buffers.append))
    for buffer in buffers:
        total = zlib.crc32(buffer.raw(), total)
    return total.to_bytes(4, "little")
