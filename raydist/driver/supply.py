"""An opened `Input`, made ready for one job and one group of workers."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

from raydist.checkpoint.record import Record
from raydist.data import classes
from raydist.data.feed import Feed
from raydist.data.layout import Misfit
from raydist.data.order import Cursor
from raydist.data.stream import Steps, Stream
from raydist.messages import COLD_SECS


class Supply(Protocol):
    """`example` is what a worker builds its model on, and `start` the cursor of the first step."""

    start: Cursor
    is_endless: bool
    classes: dict[str, list[Any]]

    @property
    def example(self) -> Any: ...

    def steps(self, cursor: Cursor, end_epoch: int | None) -> Steps: ...

    def explaining(self) -> contextlib.AbstractContextManager[None]:
        """An error about a row that is raised in here gets the row's file."""


class ColumnSupply:
    is_endless = False

    def __init__(self, feed: Feed, record: Record, stall_secs: float | None) -> None:
        self._feed = feed
        self._stall_secs = stall_secs or COLD_SECS
        self.start = feed.start
        with self.explaining():
            self._layout = feed.layout_for(record.classes, [each.name for each in record.features])
            self.example = feed.example(self._layout)
        self.classes = classes.of(self._layout)

    def steps(self, cursor: Cursor, end_epoch: int | None) -> Steps:
        return Stream(self._feed, self._layout, cursor, end_epoch, self._stall_secs)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except Misfit as misfit:
            raise self._feed.explain(misfit) from None
