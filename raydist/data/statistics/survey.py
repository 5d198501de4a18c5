"""Runs counters over all rows as tasks, and merges what they find.

The rows of each task and the order of merging follow from the rows alone. So the result has the
same bits however many tasks run at once, and whichever of them have to run again.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from raydist.data import columns as cols
from raydist.data.columns import Columns
from raydist.data.dataset import ColumnDataset, ConsecutiveRows
from raydist.data.order import Cursor
from raydist.data.split import SEGMENT_BYTES
from raydist.data.statistics.counters import RowCounter
from raydist.data.statistics.summaries import Mergeable
from raydist.data.tasks import Handle, SmallResult, Tasks, result_of
from raydist.data.transform import Transform

# Counting this many rows takes several times as long as starting a task.
TASK_ROWS = 1 << 18
# A transform or a tokenizer takes far longer for each row.
COSTLY_TASK_ROWS = 1 << 14
# Tokens take many times the memory of their text.
_TEXT_BYTES = 2 << 20


@dataclasses.dataclass(frozen=True)
class _Tally(SmallResult):
    """Holds each counter's summary of the rows of so many `tasks`."""

    summaries: list[Mergeable]
    tasks: int = 1

    def merged(self, other: "_Tally") -> "_Tally":
        pairs = zip(self.summaries, other.summaries, strict=True)
        return _Tally([ours.merged(theirs) for ours, theirs in pairs], self.tasks + other.tasks)


def of_dataset(
    dataset: ColumnDataset, counters: Sequence[RowCounter], *, tokenizes: bool
) -> list[Mergeable]:
    """Returns each counter's summary of all the dataset's rows, after any transform.

    `tokenizes` says that a counter splits texts, so that each task should get fewer rows.
    """
    transform = dataset.transform
    most = COSTLY_TASK_ROWS if tokenizes or transform else TASK_ROWS
    most_bytes = _TEXT_BYTES if tokenizes else SEGMENT_BYTES
    most = min(most, most_bytes // max(dataset.row_bytes, dataset.output_row_bytes))
    # A transform gets the batches that it would get in training without a shuffle.
    unit = dataset.start.batch_size if transform else 1
    set_up = transform.set_up if transform else None

    def submit(part: ConsecutiveRows) -> Handle:
        cursor = dataclasses.replace(dataset.start, position=part.first)
        count = functools.partial(_read_and_count, counters, transform, cursor, part.gather)
        return dataset.tasks.submit(count, part.inputs, returns=1, set_up=set_up)[0]

    parts = dataset.in_order(max(most // unit, 1) * unit)
    return _merge(dataset.tasks, map(submit, parts))


def of_blocks(
    tasks: Tasks, blocks: Iterable[Columns], counters: Sequence[RowCounter]
) -> list[Mergeable]:
    """Returns each counter's summary of blocks of rows that come from this process."""

    def submit() -> Iterator[Handle]:
        first = 0
        for block in blocks:
            count = functools.partial(_count, counters, first)
            yield tasks.submit(count, [tasks.put(block)], returns=1)[0]
            first += cols.count(block)

    return _merge(tasks, submit())


def _merge(tasks: Tasks, handles: Iterable[Handle]) -> list[Mergeable]:
    """Merges the tasks' tallies in pairs of equal size, which keeps errors and costs small."""
    stack: list[_Tally] = []
    for tally in _results(tasks, handles):
        while stack and stack[-1].tasks == tally.tasks:
            tally = stack.pop().merged(tally)
        stack.append(tally)
    return functools.reduce(_Tally.merged, reversed(stack)).summaries


def _results(tasks: Tasks, handles: Iterable[Handle]) -> Iterator[_Tally]:
    """Yields the tasks' results in order, and starts only a few tasks ahead, to bound memory."""
    started = collections.deque[Handle]()
    for handle in handles:
        started.append(handle)
        if len(started) > 2 * tasks.parallelism:
            yield result_of(started.popleft(), "the rows to be counted")
    while started:
        yield result_of(started.popleft(), "the rows to be counted")


def _read_and_count(
    counters: Sequence[RowCounter],
    transform: Transform | None,
    cursor: Cursor,
    gather: Callable[..., Columns],
    *inputs: Any,
) -> list[_Tally]:
    columns = gather(*inputs)
    if transform:
        rows = cols.count(columns)
        sizes = np.diff([*range(0, rows, cursor.batch_size), rows])
        ids = cursor.position + np.arange(rows)
        columns = transform.apply(cols.unpacked(columns), ids, sizes, cursor)
    return _count(counters, cursor.position, columns)


def _count(counters: Sequence[RowCounter], first: int, columns: Columns) -> list[_Tally]:
    return [_Tally([counter(columns, first) for counter in counters])]
