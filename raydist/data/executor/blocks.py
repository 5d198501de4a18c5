"""One run of a user's Dataset, as blocks in order."""

import collections
from collections.abc import Sequence
from typing import Any

from raydist.data.executor.nodes import Nodes
from raydist.data.executor.objects import Stored
from raydist.data.executor.thread import ExecutionThread
from raydist.ray_data_compat import Execution, Output, users_code, with_own_context
from raydist.serialization import SettingsOf

# A stream's shares of the object store: for Ray Data's operators, and for blocks that are done.
_WORKING_SHARE, _DONE_SHARE = 0.25, 0.1
_MOST_DONE = 256

Block = tuple[Stored, int]
"""With its rows, of which it has at least one."""


def with_settings(dataset: Any) -> Any:
    """A copy of a Dataset whose functions get the settings that they read in this process."""
    copy = with_own_context(dataset)
    # Each task and actor unpickles the context before it calls them.
    copy.context.set_config("raydist", SettingsOf(users_code(dataset), "A function of the Dataset"))
    return copy


class DatasetRun(ExecutionThread):
    """As an `epoch` of a stream, it pauses while enough blocks wait to be taken."""

    def __init__(self, dataset: Any, nodes: Nodes, epoch: int | None = None) -> None:
        self._dataset, self._nodes, self._epoch = with_settings(dataset), nodes, epoch
        self._store_bytes = nodes.store_bytes()
        self._done: collections.deque[Block] = collections.deque()
        super().__init__()

    def take(self, seconds: float = 0) -> Block | None:
        """The next block, if it comes in time. An error is raised once those before it are taken."""
        with self.changed:
            self.changed.wait_for(lambda: self._done or self.has_ended, seconds)
            if self._done:
                self.changed.notify_all()
                return self._done.popleft()
        if self.error:
            raise self.error
        return None

    @property
    def is_used_up(self) -> bool:
        return self.has_ended and not (self._done or self.error)

    def _open(self) -> Execution:
        limit = int(_WORKING_SHARE * self._store_bytes)
        execution = Execution.of(self._dataset, self._nodes.placement(), self._epoch, limit)
        self._roots = frozenset([execution.roots])
        return execution

    def _has_work(self) -> bool:
        size = sum(stored.size for stored, _ in self._done)
        is_full = size > _DONE_SHARE * self._store_bytes or len(self._done) >= _MOST_DONE
        return self._epoch is None or not is_full

    def _receive(self, outputs: Sequence[Output]) -> None:
        with self.changed:
            self._done.extend(
                (Stored(ref, size, roots=self._roots), rows)
                for ref, rows, size, _ in outputs
                if rows
            )
