"""Walks a feed from a cursor, and keeps the steps ahead of it dealt."""

import collections
import dataclasses
import functools
import itertools
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from raydist.data import split
from raydist.data.dataset import ColumnDataset
from raydist.data.order import Cursor
from raydist.data.schema import Schema
from raydist.data.tasks import Handle, wait_for
from raydist.messages import COLD_SECS

# What one task transforms, at most, so that several can work on one window.
TRANSFORM_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class RunInput:
    """The rows for one run: `len(sizes)` steps, from step `offset` of what `rows(rank)` names."""

    offset: int
    sizes: NDArray[Any]
    rows: Callable[[int], Any]
    batch_size: int


class BatchIterator(Protocol):
    """An input as the driver sees it. After the run of each `take`, call `settle`."""

    cursor: Cursor

    def steps_left(self, end_epoch: int) -> int | None:
        """The steps until epoch number `end_epoch` would begin, if that can be known."""

    def take(self, most_steps: int) -> RunInput:
        """At least one step, and never past the end of an epoch."""

    def settle(self) -> None:
        """Brings `cursor` up to date."""


@dataclasses.dataclass(frozen=True)
class _Hand:
    """Consecutive steps, dealt into a shard for each worker."""

    key: str
    sizes: NDArray[Any]
    shards: Sequence[Handle]


class ColumnIterator:
    """Making one starts the reading. It ends where epoch number `end_epoch` would begin.

    Only a few hands are dealt ahead of the cursor, and only their rows are read, so slow training
    holds the reading back.
    """

    def __init__(
        self,
        feed: ColumnDataset,
        layout: Schema,
        cursor: Cursor,
        end_epoch: int | None,
        stall_secs: float = math.inf,
    ) -> None:
        self._stall_secs, self._is_first = stall_secs, True
        self._feed = feed
        self._deal = functools.partial(split.deal, layout, feed.sharding.cut, feed.transform)
        self._offset = 0
        self.cursor = self._moved(cursor, 0)
        self._coming = self._hands(self.cursor, end_epoch)
        # The hand in use, the next, which workers stage meanwhile, and any being transformed.
        ahead = 2 + (feed.tasks.lanes - 1 if feed.transform else 0)
        self._dealt = collections.deque(itertools.islice(self._coming, ahead))

    def steps_left(self, end_epoch: int) -> int:
        steps_left, later = self._feed.sharding.steps_left, end_epoch - self.cursor.epoch - 1
        return 0 if later < 0 else steps_left(self.cursor) + later * steps_left(self._feed.start)

    def take(self, most_steps: int) -> RunInput:
        if self._offset == len(self._dealt[0].sizes):
            self._dealt.popleft()
            self._dealt.extend(itertools.islice(self._coming, 1))
            self._offset = 0
        hands, offset = list(itertools.islice(self._dealt, 2)), self._offset
        if offset == 0:
            most_secs = max(self._stall_secs, COLD_SECS if self._is_first else 0)
            wait_for(hands[0].shards[0], "the input to be read", most_secs)
            self._is_first = False
        sizes = hands[0].sizes[offset : offset + most_steps]
        self._offset += len(sizes)
        self.cursor = self._moved(self.cursor, len(sizes))
        return RunInput(
            offset,
            sizes,
            lambda rank: {hand.key: hand.shards[rank] for hand in hands},
            self.cursor.batch_size,
        )

    def settle(self) -> None:
        """`take` has moved the cursor already."""

    def _moved(self, cursor: Cursor, steps: int) -> Cursor:
        if steps < self._feed.sharding.steps_left(cursor):
            return dataclasses.replace(cursor, position=cursor.position + steps * cursor.batch_size)
        return dataclasses.replace(self._feed.start, epoch=cursor.epoch + 1)

    def _hands(self, cursor: Cursor, end_epoch: int | None) -> Iterator[_Hand]:
        """Submits the tasks for each hand as it is asked for."""
        feed, plan = self._feed, self._feed.sharding
        while end_epoch is None or cursor.epoch < end_epoch:
            steps = plan.steps_in_window(cursor)
            sizes = plan.owned(cursor, steps).sum(axis=1)
            soon = () if feed.blocks.keeps else plan.spans(cursor, steps, to_region_end=True)
            firsts, blocks = feed.blocks.fetch(plan.spans(cursor, steps), soon)
            each = self._steps_in_hand(steps, cursor.batch_size)
            hands = [sizes[at : at + each] for at in range(0, steps, each)]
            collect = functools.partial(split.collect, plan, cursor, list(map(len, hands)), firsts)
            if len(hands) == 1:
                tasks = [(functools.partial(_collect_and_deal, collect, self._deal), blocks)]
            else:
                tasks = [
                    (self._deal, [part])
                    for part in feed.tasks.submit(collect, blocks, returns=len(hands))
                ]
            del blocks
            for hand in hands:
                fn, inputs = tasks.pop(0)
                shards = feed.tasks.submit(fn, inputs, returns=plan.cut.workers)
                del inputs  # A paused generator would keep these rows in the store.
                yield _Hand(uuid.uuid4().hex, hand, shards)
            cursor = self._moved(cursor, steps)

    def _steps_in_hand(self, steps: int, batch_size: int) -> int:
        feed = self._feed
        if not feed.transform:
            return steps
        fitting = TRANSFORM_BYTES // (feed.dealt_row_bytes * batch_size)
        return max(min(fitting, max(-(-steps // feed.tasks.lanes), 8)), 1)


def _collect_and_deal(collect: Callable[..., Any], dealer: Callable[..., Any], *blocks: Any) -> Any:
    return dealer(*collect(*blocks))
