"""Walks a feed from a cursor, and keeps the windows ahead of it dealt."""

import collections
import dataclasses
import functools
import uuid
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from raydist.data.deal import Cut, batch_sizes, deal
from raydist.data.feed import Feed
from raydist.data.order import Cursor
from raydist.data.tasks import Handle, wait_for


@dataclasses.dataclass(frozen=True)
class Window:
    """The steps of one window, dealt into a shard for each worker."""

    key: str
    start: Cursor
    stop: int
    shards: Sequence[Handle]


@dataclasses.dataclass(frozen=True)
class Work:
    """The rows for one run: `len(sizes)` steps of `window`, from its step `offset`."""

    window: Window
    offset: int
    sizes: NDArray[Any]
    upcoming: Window | None


class Stream:
    """Making one starts the reading. It ends where epoch number `end_epoch` would begin."""

    # The window in use, and the next, which workers stage while they compute.
    DEALT = 2

    def __init__(self, feed: Feed, cursor: Cursor, cut: Cut, end_epoch: int | None) -> None:
        self._feed = feed
        self._cut = cut
        self._end_epoch = end_epoch
        self._windows: collections.deque[Window] = collections.deque()
        self.cursor = self._dealt_to = self._rolled(cursor, cursor.position)
        self._deal_ahead()

    def steps_left(self, end_epoch: int) -> int:
        cursor = self.cursor
        if cursor.epoch >= end_epoch:
            return 0
        in_epoch = -(-self._feed.epoch_rows // cursor.batch_size)
        in_this = -(-(self._feed.epoch_end(cursor) - cursor.position) // cursor.batch_size)
        return in_this + (end_epoch - cursor.epoch - 1) * in_epoch

    def take(self, most_steps: int) -> Work:
        """Moves the cursor on, by at least one step and never past the end of a window."""
        self._deal_ahead()
        window, cursor = self._windows[0], self.cursor
        if cursor.position == window.start.position:
            wait_for(window.shards[0], "the input to be read")
        stop = min(cursor.position + most_steps * cursor.batch_size, window.stop)
        upcoming = self._windows[1] if len(self._windows) > 1 else None
        if stop == window.stop:
            self._windows.popleft()
        self.cursor = self._rolled(cursor, stop)
        offset = (cursor.position - window.start.position) // cursor.batch_size
        return Work(
            window, offset, batch_sizes(stop - cursor.position, cursor.batch_size), upcoming
        )

    def _rolled(self, cursor: Cursor, position: int) -> Cursor:
        """The cursor at `position`, or at the start of the next epoch if this one ends there."""
        if position < self._feed.epoch_end(cursor):
            return dataclasses.replace(cursor, position=position)
        return dataclasses.replace(self._feed.start, epoch=cursor.epoch + 1)

    def _deal_ahead(self) -> None:
        while len(self._windows) < self.DEALT:
            start = self._dealt_to
            if self._end_epoch is not None and start.epoch >= self._end_epoch:
                return
            steps = -(
                -(start.order.window_end(start.position) - start.position) // start.batch_size
            )
            stop = min(start.position + steps * start.batch_size, self._feed.epoch_end(start))
            firsts, blocks = self._feed.blocks(start.order.spans(start.epoch, start.position, stop))
            task = functools.partial(deal, self._feed.layout, start, stop, self._cut, firsts)
            shards = self._feed.tasks.submit(task, blocks, returns=self._cut.workers)
            self._windows.append(Window(uuid.uuid4().hex, start, stop, shards))
            self._dealt_to = self._rolled(start, stop)
