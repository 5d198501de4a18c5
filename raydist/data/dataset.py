"""A `ray.data.Dataset` as a source. Ray Data runs it once, and its blocks are kept."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from ray.data.block import BlockAccessor

from raydist import ray_private
from raydist.data import columns as cols
from raydist.data.input import Input, columns_in_use
from raydist.data.layout import Column, Columns
from raydist.data.ray_tasks import Stored
from raydist.data.source import SAMPLE_ROWS, Piece, Source
from raydist.data.tasks import Tasks, wait_for
from raydist.errors import InputError

_WHERE = "The Dataset"


def open_dataset(input: Input, dataset: Any, tasks: Tasks) -> Source:
    with _ordered_and_quiet(dataset.context):
        kept = dataset.materialize()
        blocks = [(Stored(ref), rows) for ref, rows in ray_private.blocks(kept) if rows]
    if not blocks:
        raise InputError("The Dataset has no rows.")
    names = columns_in_use(input, kept.schema().names, "the Dataset")
    (handle,) = tasks.submit(functools.partial(_sample, names), [blocks[0][0]], returns=1)
    wait_for(handle, "the first rows of the Dataset")
    sample = handle.get()
    pieces, first_row = [], 0
    for block, rows in blocks:
        read = functools.partial(_read, cols.describe(sample), cols.Origin(_WHERE, first_row))
        pieces.append(Piece(rows, read, [block]))
        first_row += rows
    return Source(pieces, sample)


@contextlib.contextmanager
def _ordered_and_quiet(context: Any) -> Iterator[None]:
    """Without `preserve_order` the order of blocks depends on timing."""
    options, logger = context.execution_options, logging.getLogger("ray.data")
    before = options.preserve_order, context.enable_progress_bars, logger.level
    options.preserve_order, context.enable_progress_bars = True, False
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        options.preserve_order, context.enable_progress_bars, level = before
        logger.setLevel(level)


def _sample(names: Sequence[str], block: Any) -> list[Columns]:
    table = BlockAccessor.for_block(block).to_arrow().slice(0, SAMPLE_ROWS)
    return [cols.from_table(table, names, cols.Origin(_WHERE))]


def _read(expected: Sequence[Column], origin: cols.Origin, block: Any) -> Columns:
    table = BlockAccessor.for_block(block).to_arrow()
    columns = cols.from_table(table, [column.name for column in expected], origin)
    return cols.conform(columns, expected, origin)
