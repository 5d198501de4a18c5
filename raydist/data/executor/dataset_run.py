"""Runs a user's Dataset once, and gives its blocks in order.

Ray runs a task again when its process dies or one of its blocks is lost, and takes only the missing
blocks from the new attempt. If the task shuffles with no seed, that would repeat some rows and drop
others. So every task stores a checksum of each block before it yields it, in Ray's key-value store,
which outlasts the nodes, and a later attempt compares its blocks with those.
"""

import atexit
import collections
import functools
import itertools
import pickle
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ray import cloudpickle

from raydist.data.executor.consumer import ExecutionConsumer
from raydist.data.executor.nodes import Nodes
from raydist.data.executor.objects import ObjectHandle
from raydist.errors import WorkerLostError
from raydist.runtime import ray_compat, ray_data_compat
from raydist.serialization import SettingsOf

_DIFFERED = "differed"


def nondeterminism_error() -> WorkerLostError:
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
            raise nondeterminism_error()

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
                raise nondeterminism_error()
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


# A stream's shares of the object store: for Ray Data's operators, and for blocks that are done.
_WORKING_SHARE, _DONE_SHARE = 0.25, 0.1
_MOST_DONE = 256
# Each running task may hold three blocks, whatever the budget.
_STREAM_BLOCK_BYTES = 32 << 20

DatasetBlock = tuple[ObjectHandle, int]
"""A block and the number of its rows, of which it has at least one."""


def with_settings(dataset: Any) -> Any:
    """Returns a copy of a Dataset whose functions get the settings that they read in this process."""
    copy = ray_data_compat.with_own_context(dataset)
    code = ray_data_compat.users_code(dataset)
    # Each task and actor unpickles the context before it calls them.
    copy.context.set_config("raydist", SettingsOf(code, "A function of the Dataset"))
    return copy


class DatasetRun(ExecutionConsumer):
    """Runs a Dataset. As an `epoch` of a stream, it pauses while enough blocks wait to be taken.

    Attributes:
        taken_bytes: The size of the blocks that `take` has returned.
    """

    def __init__(self, dataset: Any, nodes: Nodes, epoch: int | None = None) -> None:
        self._dataset = with_settings(dataset)
        self._epoch = epoch
        self._store_bytes = nodes.store_bytes()
        self.taken_bytes = 0
        self._done: collections.deque[tuple[DatasetBlock, int]] = collections.deque()
        self._check: Callable[[], None] = lambda: None
        super().__init__(nodes, dataset.name or "dataset", kills=False)

    def take(self, seconds: float = 0) -> DatasetBlock | None:
        """Returns the next block, or `None` if none comes in time.

        An error is raised only once the blocks before it have been taken.
        """
        with self.changed:
            self.changed.wait_for(lambda: self._done or self.has_ended, seconds)
            if self._done:
                self.changed.notify_all()
                block, size = self._done.popleft()
                self.taken_bytes += size
                return block
        if self.error:
            raise self.error
        return None

    @property
    def is_used_up(self) -> bool:
        """Returns whether the Dataset has ended well, and all its blocks have been taken."""
        return self.has_ended and not (self._done or self.error)

    def _plan(self) -> tuple[Any, Sequence[Any]]:
        context = self._dataset.context
        options = context.execution_options
        options.preserve_order = True
        if self._epoch is not None:
            limits = options.resource_limits
            largest = context.target_max_block_size
            room = min(limits.object_store_memory, int(_WORKING_SHARE * self._store_bytes))
            options.resource_limits = limits.copy(object_store_memory=room)
            context.target_max_block_size = largest and min(largest, _STREAM_BLOCK_BYTES)
        last, callbacks = ray_data_compat.plan_of(self._dataset, self._epoch)
        self._check = compare_attempts(last, self._nodes)
        # The plan holds the arguments of its read tasks.
        self._roots = frozenset([last])
        return last, callbacks

    def _execute(self, name: str, kills: bool) -> None:
        try:
            super()._execute(name, kills)
        finally:
            # Attempts that differ end the run early, or with an error of Ray's that hides the cause.
            self._check()

    def _has_work(self) -> bool:
        size = sum(size for _, size in self._done)
        is_full = size > _DONE_SHARE * self._store_bytes or len(self._done) >= _MOST_DONE
        return self._epoch is None or not is_full

    def receive(self, ref: Any, metadata: Any) -> None:
        self._check()
        if metadata.num_rows:
            block = ObjectHandle(ref, self._roots), metadata.num_rows
            with self.changed:
                self._done.append((block, metadata.size_bytes))
                self.changed.notify_all()
