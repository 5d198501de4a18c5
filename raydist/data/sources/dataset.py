"""Opens a `ray.data.Dataset` as a source. Ray Data runs it once, and its blocks are kept."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
from ray.data import Dataset
from ray.data.block import BlockAccessor

from raydist.data import names, roles, types
from raydist.data.decode import Origin
from raydist.data.executor.dataset_run import DatasetBlock, DatasetRun
from raydist.data.executor.nodes import Nodes
from raydist.data.options import InputOptions
from raydist.data.source import FilePart, Source, Tables, pick, pick_types
from raydist.data.tasks import InputWait, Tasks, result_of
from raydist.errors import InputError
from raydist.util.log import logger

_WHERE = "the Dataset"
_BLOCKS_IN_TASK = 8
# Ray spills to disk from this share of the object store on.
_SPILLING_SHARE = 0.8


def prepare(input: InputOptions, tasks: Callable[[], Tasks]) -> Callable[[], Source]:
    """Checks the column names if the schema is known, and returns a function that runs the Dataset."""
    dataset, unread = select_used_columns(input, input.source)

    def read() -> Source:
        run = tasks()
        return source_of(input, _materialize(dataset), run, unread)

    return read


def select_used_columns(input: InputOptions, dataset: Dataset) -> tuple[Dataset, list[str]]:
    """Returns the Dataset with only the columns in use, and the names of the dropped columns.

    It drops none if the Dataset is materialized, or must run to show its schema.
    """
    if schema := dataset.schema(fetch_if_missing=False):
        wanted = roles.columns_to_read(input, schema.names, _WHERE)
        if len(wanted) < len(schema.names) and type(dataset).__name__ == "Dataset":
            read = list(names.match(wanted, schema.names, _WHERE).values())
            return dataset.select_columns(read), sorted({*schema.names} - {*read})
    return dataset, []


def source_of(
    input: InputOptions, blocks: Sequence[DatasetBlock], tasks: Tasks, unread: Sequence[str]
) -> Source:
    """Returns a source with one piece for each block. `unread` names the dropped columns."""
    if not blocks:
        raise InputError("The Dataset has no rows.")
    handles = [handle for handle, _ in blocks]
    results = [
        tasks.submit(_schemas, handles[at : at + _BLOCKS_IN_TASK], returns=1)[0]
        for at in range(0, len(handles), _BLOCKS_IN_TASK)
    ]
    schemas = [schema for result in results for schema in result_of(result, "the Dataset's schema")]
    wanted = roles.columns_to_read(input, schemas[0].names, _WHERE)
    pieces = []
    typed = []
    first_row = 0
    for block, schema in zip(blocks, schemas, strict=True):
        pieces.append(piece_of(first_row, block))
        typed.append((f"The Dataset from row {first_row}", pick_types(schema, wanted, _WHERE)))
        _, rows = block
        first_row += rows
    source = Source(pieces, types.unify(typed, input), _WHERE, left_out=unread)
    places = [(where, schema.names) for (where, _), schema in zip(typed, schemas, strict=True)]
    return roles.note_left_out(source, input, places)


def piece_of(first_row: int, block: DatasetBlock) -> FilePart:
    """Returns the piece that reads one block, which begins at `first_row` of the Dataset."""
    handle, rows = block
    spans = [(Origin("The Dataset", first_row), rows)]
    return FilePart(spans, functools.partial(_read, first_row), [handle])


def read_block(block: Any, first_row: int, start: int, stop: int, wanted: Sequence[str]) -> Tables:
    """Reads rows `start` to `stop` of a block that begins at `first_row` of the Dataset."""
    table = BlockAccessor.for_block(block).to_arrow().slice(start, stop - start)
    return [(Origin("The Dataset", first_row + start), pick(table, wanted, _WHERE))]


def _read(first_row: int, wanted: Sequence[str], limit: int | None, block: Any) -> Tables:
    return read_block(block, first_row, 0, len(block), wanted)


def _schemas(*blocks: Any) -> list[list[pa.Schema]]:
    return [[BlockAccessor.for_block(block).to_arrow().schema for block in blocks]]


def _materialize(dataset: Dataset) -> list[DatasetBlock]:
    """Runs the Dataset and returns all its blocks. It warns once if Ray will spill them to disk."""
    nodes = Nodes()
    patience = InputWait("the Dataset to run")
    run = DatasetRun(dataset, nodes)
    blocks = list[DatasetBlock]()
    room = _SPILLING_SHARE * nodes.store_bytes()
    try:
        while not run.is_used_up:
            patience.tick(len(blocks))
            if block := run.take(0.25):
                blocks.append(block)
                if run.taken_bytes > room:
                    room = math.inf
                    logger.warning(
                        "the Dataset is too large for the object store (%d MiB), so Ray spills it to "
                        "disk. To run it in each epoch and hold only a part, use "
                        "Input(..., stream=True)",
                        nodes.store_bytes() >> 20,
                    )
    finally:
        run.close()
    return blocks
