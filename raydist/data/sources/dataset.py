"""A `ray.data.Dataset` as a source. Ray Data runs it once, and its blocks are kept."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
from ray.data import DataContext, Dataset
from ray.data.block import Block, BlockAccessor

from raydist import ray_compat
from raydist.data import names, roles, types
from raydist.data.decode import Origin
from raydist.data.options import InputOptions
from raydist.data.ray_tasks import Stored
from raydist.data.source import Piece, Source, Tables, pick, pick_types
from raydist.data.tasks import Tasks, result_of
from raydist.errors import InputError

_WHERE = "the Dataset"
_BLOCKS_IN_TASK = 8


def prepare(input: InputOptions, tasks: Callable[[], Tasks]) -> Callable[[], Source]:
    """Where the schema is known without running the Dataset, only the columns in use are read."""
    dataset, unread = input.source, []
    if schema := dataset.schema(fetch_if_missing=False):
        wanted = roles.columns_to_read(input, schema.names, _WHERE)
        if len(wanted) < len(schema.names) and type(dataset).__name__ == "Dataset":
            read = list(names.match(wanted, schema.names, _WHERE).values())
            dataset, unread = dataset.select_columns(read), sorted({*schema.names} - {*read})
    return functools.partial(_open, input, dataset, tasks, unread)


def _open(
    input: InputOptions, dataset: Dataset, tasks: Callable[[], Tasks], unread: Sequence[str]
) -> Source:
    run = tasks()
    with _ordered_and_quiet(dataset.context):
        dataset = dataset.materialize()
        blocks = [(Stored(ref), rows) for ref, rows in ray_compat.blocks(dataset) if rows]
    if not blocks:
        raise InputError("The Dataset has no rows.")
    handles = [handle for handle, _ in blocks]
    results = [
        run.submit(_schemas, handles[at : at + _BLOCKS_IN_TASK], returns=1, queued=True)[0]
        for at in range(0, len(handles), _BLOCKS_IN_TASK)
    ]
    schemas = [schema for result in results for schema in result_of(result, "the Dataset's schema")]
    wanted = roles.columns_to_read(input, schemas[0].names, _WHERE)
    pieces, typed, first_row = [], [], 0
    for (handle, rows), schema in zip(blocks, schemas, strict=True):
        origin = Origin("The Dataset", first_row)
        pieces.append(Piece([(origin, rows)], functools.partial(_read, origin), [handle]))
        typed.append((f"The Dataset from row {first_row}", pick_types(schema, wanted, _WHERE)))
        first_row += rows
    source = Source(pieces, types.unify(typed, input.defaults or {}), _WHERE, left_out=unread)
    places = [(where, schema.names) for (where, _), schema in zip(typed, schemas, strict=True)]
    return roles.note_left_out(source, input, places)


@contextlib.contextmanager
def _ordered_and_quiet(context: DataContext) -> Iterator[None]:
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


def _schemas(*blocks: Block) -> list[list[pa.Schema]]:
    return [[BlockAccessor.for_block(block).to_arrow().schema for block in blocks]]


def _read(origin: Origin, wanted: Sequence[str], limit: int | None, block: Block) -> Tables:
    return [(origin, pick(BlockAccessor.for_block(block).to_arrow(), wanted, _WHERE))]
