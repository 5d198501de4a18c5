"""Opens an `Input` of columns: finds its schema, and plans its order and its sharding."""

import collections
import dataclasses
import functools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from raydist.data import classes, decode, names, options, report, roles, transform
from raydist.data import columns as cols
from raydist.data.block_cache import BlockCache
from raydist.data.columns import Columns
from raydist.data.csv import Csv
from raydist.data.decode import Decoder
from raydist.data.options import InputOptions
from raydist.data.order import Cursor, plan_order
from raydist.data.schema import EXAMPLE_ROWS, STRING, Schema, SchemaError, Shard
from raydist.data.sharding import Sharding, Topology
from raydist.data.source import (
    TASK_BYTES,
    FilePart,
    KnownSchema,
    PieceRead,
    Source,
    bundled,
    cell_fix,
    read_blocks,
)
from raydist.data.split import Batches, split_for_workers
from raydist.data.tasks import Handle, Tasks, result_of
from raydist.errors import InputError, also_a
from raydist.util import checks
from raydist.util.log import logger

# The rows from which shapes and sizes are learnt.
SAMPLE_ROWS = 64
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class ConsecutiveRows:
    """Stands for consecutive rows from number `first`, which a task gets with `gather(*inputs)`."""

    first: int
    gather: Callable[..., Columns]
    inputs: Sequence[Handle]


class ColumnDataset:
    """Holds an opened source with its schema, order and sharding.

    Making one checks all that the first rows can show. It calls `tasks` only when there is work to
    run as a task.

    Attributes:
        types: The type of each column, before any transform.
        row_bytes: The estimated size of a row. `output_row_bytes` is that after the transform.
        start: The cursor before the first step.
    """

    def __init__(
        self,
        input: InputOptions,
        source: Source,
        tasks: Callable[[], Tasks],
        *,
        batch_size: int,
        seed: int,
        topology: Topology,
    ) -> None:
        self.source = source
        self._make_tasks = tasks
        self._scanned: dict[str, list[str]] = {}
        self._reports: dict[tuple[str, ...], tuple[str, list[str]]] = {}
        self._stated = (input.source.types or ()) if isinstance(input.source, Csv) else ()
        decoder = Decoder(
            source.kinds, dict(input.defaults or {}), to_transform=bool(input.transform)
        )
        sample = self._read_sample(decoder)
        self._sample = sample
        described = decode.describe(sample, source.kinds)
        self._decoder = dataclasses.replace(decoder, expected=described)
        self.types = {name: column.dtype for name, column in described.items()}
        self.row_bytes = self.output_row_bytes = cols.row_bytes(sample)
        if self.row_bytes > decode.MAX_ROW_BYTES:
            raise InputError(
                f"Rows of {source.where} take {self.row_bytes >> 20} MiB, and the limit is "
                f"{decode.MAX_ROW_MIB} MiB. Split them, or store them smaller."
            )
        self.transform: transform.Transform | None = None
        where = source.where
        if input.transform:
            used = [name for group in options.mentioned(input).values() for name in group]
            learning = transform.Transform(transform.UserFunction(input.transform), described)
            self.transform, self._sample = self._learn(
                learning, seed, used if input.features else None
            )
            assert self.transform.decoder and self.transform.decoder.expected
            described = dict(self.transform.decoder.expected)
            where = transform.WHERE
            self.output_row_bytes = cols.row_bytes(self._sample)
        self.schema = roles.build_schema(input, list(described.values()), where)
        self.sharding, self.start = self._plan(
            input, batch_size, seed, topology, _fingerprint(sample)
        )

    def _learn(
        self, given: transform.Transform, seed: int, keep: Sequence[str] | None
    ) -> tuple[transform.Transform, Columns]:
        """Runs the transform on the first rows, to learn what it returns.

        A class may be costly to build, so only its pool of actors does that.
        """
        learn = functools.partial(given.learn, self._sample, seed, keep)
        try:
            if given.set_up:
                (handle,) = self.tasks.submit(learn, [], returns=1, set_up=given.set_up)
                decoder, sample, seconds = result_of(handle, "the transform to be built")
            else:
                ((decoder, sample, seconds),) = learn()
        except SchemaError as error:
            self.cancel()
            raise self.explain(error) from None
        return dataclasses.replace(given, decoder=decoder, seconds=seconds), sample

    def _plan(
        self, input: InputOptions, batch_size: int, seed: int, topology: Topology, fingerprint: int
    ) -> tuple[Sharding, Cursor]:
        """Returns the sharding, and the cursor before the first step."""
        where = self.source.where
        rows = self.source.rows
        files = self.source.files if input.shard == "file" else ()
        if files is None:
            raise InputError(f'shard="file" needs files, and {where} has none. Use shard="data".')
        sharding = Sharding(topology, input.drop_remainder, files)
        sharding.check(input.shard, batch_size)
        order = plan_order(rows, self.row_bytes, batch_size, shuffle=input.shuffle, seed=seed)
        start = Cursor(order, batch_size, fingerprint=fingerprint)
        if input.shard in ("file", "off"):
            start = dataclasses.replace(start, shard=input.shard, workers=topology.workers)
        if sharding.steps_left(start) == 0:
            raise no_full_batch(rows, batch_size)
        return sharding, start

    @functools.cached_property
    def tasks(self) -> Tasks:
        return self._make_tasks()

    @functools.cached_property
    def blocks(self) -> BlockCache:
        order = self.start.order
        # A single window needs every row at once, so nothing is gained by dividing it.
        block_rows = order.chunk_rows if order.window_rows < order.rows else order.rows
        return BlockCache(
            self.source, self._decoder, self.tasks, row_bytes=self.row_bytes, block_rows=block_rows
        )

    def cancel(self) -> None:
        """Cancels the dataset's tasks, if it has started any."""
        if "tasks" in vars(self):
            self.tasks.cancel()

    @property
    def topology(self) -> Topology:
        return self.sharding.topology

    def set_topology(self, topology: Topology) -> None:
        """Sets the topology for the iterators that are made from now on."""
        self.sharding = dataclasses.replace(self.sharding, topology=topology)

    def schema_for(self, known: classes.Classes, features: Sequence[str] = ()) -> Schema:
        """Returns the schema for a job that has `known` classes, and was trained on `features`."""
        schema = classes.assign(self.schema, known, self.scan)
        if not features or len(features) == len(schema.features) == 1:
            return schema
        found = names.match(features, schema.features, self.source.where)
        # Features that the user lists under other names are matched with the job's by position.
        # If the names are the same, they are matched by name.
        if schema.features_given and not len(found) == len(features) == len(schema.features):
            return schema
        if len(found) < len(features):
            raise InputError(
                f"This job was trained on the features {checks.listed(features)}, but "
                f"{self.source.where} has {checks.listed(schema.features)}. If they mean the "
                "same, list them in that order: features=[...]."
            )
        return dataclasses.replace(schema, features=tuple(found.values()), features_given=True)

    def guessed_numbers(self, among: Iterable[str]) -> list[str]:
        """Returns which of these columns are stored as text, but were guessed to be numbers."""
        guessed = self.source.guesses.columns
        types = self.types
        return [name for name in among if name in guessed and types.get(name, STRING) != STRING]

    def has_types(self, known: KnownSchema) -> bool:
        """Returns whether no column that the job knows as text was guessed to be numbers."""
        return not self.guessed_numbers(name for name in known.types if known.types[name] == STRING)

    def report(self, schema: Schema, taken: Collection[str] = ()) -> tuple[str, list[str]]:
        """Returns a log line that lists the columns, and warnings about guesses.

        `taken` are the features that the model takes, if those are known.
        """
        features = [name for name in schema.features if name in taken] or schema.features
        unused = set() if self.transform else set(self.schema.features) - set(features)
        key = (*features, *(name for target in schema.targets for name in target.label))
        if key not in self._reports:
            line = report.columns(self.source, schema, features)
            self._reports[key] = line, report.warnings(self.source, unused)
        return self._reports[key]

    def example(self, schema: Schema) -> Shard:
        """Returns the first rows as a shard of one batch, to build the model on."""
        rows = min(EXAMPLE_ROWS, cols.count(self._sample))
        columns = cols.select(self._sample, slice(rows))
        first = Batches(self.start, np.array([[rows]]), np.arange(rows), columns)
        (shard,) = split_for_workers(schema, Topology(1, 1, 1), None, first)
        size = self.start.batch_size
        return dataclasses.replace(shard, batch_rows=min(size, self.start.order.rows or size))

    def scan(self, name: str) -> list[str]:
        """Returns the distinct values of a text column, sorted. Only that column is read."""
        if name in self._scanned:
            return self._scanned[name]
        if self.types.get(name) != STRING:
            problem = f"transform makes the label {name!r}, so list its values: classes=[...]."
            raise InputError(problem)
        decoder = dataclasses.replace(
            self._decoder, kinds={name: self._decoder.kinds[name]}, to_transform=False
        )
        found = set[str]()
        results = collections.deque[Callable[[], set[str]]]()
        for group in self._groups_to_scan(name):
            reads = [PieceRead(piece.read, len(piece.inputs), [(0, piece.rows)]) for piece in group]
            results.append(self._compute(functools.partial(_distinct, decoder, reads), group))
            if len(results) > 2 and len(results) > 2 * self.tasks.parallelism:
                found |= results.popleft()()
        values = sorted(found.union(*(result() for result in results)))
        if name not in self._stated and (text := report.check_classes(self.source, name, values)):
            logger.warning("%s", text)
        self._scanned[name] = values
        return values

    def in_order(self, rows: int) -> Iterator[ConsecutiveRows]:
        """Reads the source once from its start, in ranges of `rows` rows, before any transform."""
        blocks = BlockCache(
            self.source, self._decoder, self.tasks, row_bytes=self.row_bytes, block_rows=rows
        )
        total = self.source.rows
        for first in range(0, total, rows):
            yield ConsecutiveRows(first, _joined, blocks.take(first, min(first + rows, total)))

    def explain(self, error: SchemaError) -> InputError:
        """Returns the error for the user, with the file and the row that `error` is about."""
        if isinstance(error, transform.BatchError):
            places = report.rows(map(self._locate, sorted(error.ids)))
            explained = also_a(InputError, error.original)
            explained.args = InputError(f"{error.problem}{places}\n\n{error.trace}".strip()).args
            return explained
        origin = decode.Origin(self.source.where[0].upper() + self.source.where[1:])
        if error.row_id is not None:
            origin = self._locate(error.row_id)
        problem = error.problem
        if mixed := self.source.guesses.mixed.get(error.column):
            problem += f" It is text because of {mixed}. {cell_fix(error.column)}"
        elif error.column in self.guessed_numbers(error.as_text):
            problem += f" To read it as text, use {report.as_text(error.column)}."
        return origin.error(error.column, problem, None if error.row_id is None else 0)

    def _locate(self, row: int) -> decode.Origin:
        return self.source.locate(row)

    def _groups_to_scan(self, name: str) -> Iterable[Sequence[FilePart]]:
        """Returns the pieces that `scan` reads, in a group for each task."""
        return bundled(self.source.pieces, lambda piece: piece.rows, TASK_BYTES // 16)

    def _read_sample(self, decoder: Decoder) -> Columns:
        """Reads the first `SAMPLE_ROWS` rows.

        The order depends on their size, so they must not depend on how the source is cut into
        pieces.
        """
        pieces = []
        reads = []
        left = SAMPLE_ROWS
        for piece in self.source.pieces:
            if left > 0:
                pieces.append(piece)
                reads.append(PieceRead(piece.read, len(piece.inputs), [(0, left)], left))
            left -= piece.rows
        read = functools.partial(_read_concatenated, decoder, reads)
        return self._compute(read, pieces)() if pieces[0].inputs else read()[0]

    def _compute(self, fn: Callable[..., list[T]], pieces: Sequence[FilePart]) -> Callable[[], T]:
        """Starts `fn` where the pieces' rows are. Returns a function that waits for its result."""
        if pieces[0].in_driver:
            return lambda: fn()[0]
        inputs = [given for piece in pieces for given in piece.inputs]
        (handle,) = self.tasks.submit(fn, inputs, returns=1)
        return lambda: result_of(handle, f"{self.source.where} to be read")


def no_full_batch(rows: int, batch_size: int) -> InputError:
    """Returns the error for an input whose only batch is short, and is to be dropped."""
    return InputError(
        f"drop_remainder=True leaves nothing: batch_size is {batch_size}, and there are only "
        f"{rows} rows. Lower batch_size, or set drop_remainder=False."
    )


def _joined(*blocks: Columns) -> Columns:
    return cols.concat(blocks, any_shapes=True)


def _read_concatenated(
    decoder: Decoder, reads: Sequence[PieceRead], *inputs: object
) -> list[Columns]:
    blocks = read_blocks(decoder, reads, *inputs)
    try:
        return [cols.concat(blocks, any_shapes=decoder.to_transform)]
    except ValueError:
        # Reading them again against the first one's shapes names the column and the file.
        strict = dataclasses.replace(decoder, expected=decode.describe(blocks[0], decoder.kinds))
        return [cols.concat(read_blocks(strict, reads, *inputs))]


def _distinct(decoder: Decoder, reads: Sequence[PieceRead], *inputs: object) -> list[set[str]]:
    found: set[str] = set()
    for block in read_blocks(decoder, reads, *inputs):
        ((name, column),) = block.items()
        found.update(classes.as_text(cols.flat(column), name).unique().tolist())
    return [found]


def _fingerprint(sample: Columns) -> int:
    """Returns a checksum of the values, which ignores their precision and the columns' order."""
    total = 0
    for column in sample.values():
        values = cols.flat(column).ravel()
        is_text = values.dtype == object
        data = repr(values.tolist()).encode() if is_text else values.astype("<f4").tobytes()
        total += zlib.crc32(data)
    return total % 2**32
