"""An opened `Input`, made ready for one job and one group of workers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from raydist.checkpoint.record import Record
from raydist.data import classes
from raydist.data.dataset import ColumnDataset
from raydist.data.iterator import BatchIterator, ColumnIterator
from raydist.data.order import Cursor
from raydist.data.schema import Column, SchemaError
from raydist.messages import COLD_SECS


class Supply(Protocol):
    """`example` is what a worker builds its model on, and `start` the cursor of the first step."""

    start: Cursor
    is_endless: bool
    classes: dict[str, list[Any]]
    columns: dict[str, str | None]

    @property
    def example(self) -> Any: ...

    def steps(self, cursor: Cursor, end_epoch: int | None) -> BatchIterator: ...

    def explaining(self) -> contextlib.AbstractContextManager[None]:
        """An error about a row that is raised in here gets the row's file."""

    def report(self, taken: Sequence[Column]) -> tuple[str | None, list[str]]:
        """What to log of the columns, once the model has `taken` some, and what to warn of."""


class ReadAgain(Exception):
    """The model takes as text what was read as numbers, so the input is to be opened again."""


class ColumnSupply:
    is_endless = False

    def __init__(
        self,
        feed: ColumnDataset,
        record: Record,
        stall_secs: float | None,
        read_as_text: Callable[[list[str]], None],
    ) -> None:
        self._feed, self._read_as_text = feed, read_as_text
        self._stall_secs = stall_secs or COLD_SECS
        self.start = feed.start
        with self.explaining():
            self._layout = feed.layout_for(record.classes, [each.name for each in record.features])
            self.example = feed.example(self._layout)
        self.classes = classes.of(self._layout)
        # A label may be names in one input and indices in another.
        labels = {name for target in self._layout.targets for name in target.label}
        self.columns = {name: None if name in labels else each for name, each in feed.types.items()}

    def report(self, taken: Sequence[Column]) -> tuple[str | None, list[str]]:
        return self._feed.report(self._layout, {each.name for each in taken})

    def steps(self, cursor: Cursor, end_epoch: int | None) -> BatchIterator:
        return ColumnIterator(self._feed, self._layout, cursor, end_epoch, self._stall_secs)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except SchemaError as misfit:
            if not self._feed.transform and (names := self._feed.guessed_numbers(misfit.as_text)):
                self._feed.cancel()
                self._read_as_text(names)
                raise ReadAgain from None
            raise self._feed.explain(misfit) from None
