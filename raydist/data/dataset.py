"""An opened `Input` of columns: what its rows look like, and how they are ordered and sharded."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from raydist import checks
from raydist.data import classes, decode, names, options, report, roles, transform
from raydist.data import columns as cols
from raydist.data.blocks import Blocks
from raydist.data.columns import Columns
from raydist.data.csv import Csv
from raydist.data.options import InputOptions
from raydist.data.order import Cursor, plan_order
from raydist.data.schema import EXAMPLE_ROWS, STRING, Schema, SchemaError, Shard
from raydist.data.sharding import Sharding, Topology
from raydist.data.source import (
    TASK_BYTES,
    KnownSchema,
    Piece,
    Reading,
    Source,
    bundled,
    cell_fix,
    read_blocks,
)
from raydist.data.split import Batches, deal
from raydist.data.tasks import Tasks, result_of
from raydist.errors import InputError
from raydist.log import logger
from raydist.serialization import Portable

# The rows from which shapes and sizes are learnt.
SAMPLE_ROWS = 64


class ColumnDataset:
    """Making one checks all that the first rows can show. It needs `tasks` only for staged rows.

    Attributes:
        types: Of the columns that are read, before any transform.
    """

    def __init__(
        self,
        input: InputOptions,
        source: Source,
        tasks: Callable[[], Tasks],
        *,
        batch_size: int,
        seed: int,
        cut: Topology,
    ) -> None:
        self._source = source
        self._make_tasks = tasks
        self._scanned: dict[str, list[Any]] = {}
        self._reports: dict[tuple[str, ...], tuple[str, list[str]]] = {}
        self._stated = (input.source.types or ()) if isinstance(input.source, Csv) else ()
        decoder = decode.Decoder(source.kinds, dict(input.defaults or {}))
        self._sample = sample = self._read_sample(decoder)
        described = decode.describe(sample, source.kinds)
        self._decoder = dataclasses.replace(decoder, expected=described)
        self.types = {name: each.dtype for name, each in described.items()}
        self.row_bytes = self.dealt_row_bytes = cols.row_bytes(sample)
        if self.row_bytes > decode.MAX_ROW_BYTES:
            raise InputError(
                f"Rows of {source.where} take {self.row_bytes >> 20} MiB, and the limit is "
                f"{decode.MAX_ROW_BYTES >> 20} MiB. Split them, or store them smaller."
            )
        self.transform: transform.Transform | None = None
        where = source.where
        if input.transform:
            used = [name for group in options.mentioned(input).values() for name in group]
            learning = transform.Transform(Portable(input.transform, "transform"), described)
            self.transform, self._sample = learning.learn(
                sample, seed, used if input.features else None
            )
            assert self.transform.decoder and self.transform.decoder.expected
            described, where = dict(self.transform.decoder.expected), transform.WHERE
            self.dealt_row_bytes = cols.row_bytes(self._sample)
        self.layout = roles.build_layout(input, list(described.values()), where)
        self.sharding, self.start = self._plan(input, batch_size, seed, cut, _fingerprint(sample))

    def _plan(
        self, input: InputOptions, batch_size: int, seed: int, cut: Topology, fingerprint: int
    ) -> tuple[Sharding, Cursor]:
        source = self._source
        if input.shard == "file" and source.files is None:
            raise InputError(
                f'shard="file" needs files, and {source.where} has none. Use shard="data".'
            )
        sharding = Sharding(
            cut, input.drop_remainder, (input.shard == "file" and source.files) or ()
        )
        sharding.check(input.shard, batch_size)
        order = plan_order(
            source.rows, self.row_bytes, batch_size, shuffle=input.shuffle, seed=seed
        )
        start = Cursor(order, batch_size, fingerprint=fingerprint)
        if input.shard in ("file", "off"):
            start = dataclasses.replace(start, shard=input.shard, workers=cut.workers)
        if sharding.steps_left(start) == 0:
            raise InputError(
                f"drop_remainder=True leaves nothing: batch_size is {batch_size}, and there are "
                f"only {source.rows} rows. Lower batch_size, or set drop_remainder=False."
            )
        return sharding, start

    @functools.cached_property
    def tasks(self) -> Tasks:
        return self._make_tasks()

    @functools.cached_property
    def blocks(self) -> Blocks:
        order = self.start.order
        # A single window needs every row at once, so nothing is gained by cutting it up.
        block_rows = order.chunk_rows if order.window_rows < order.rows else order.rows
        return Blocks(
            self._source, self._decoder, self.tasks, row_bytes=self.row_bytes, block_rows=block_rows
        )

    def cancel(self) -> None:
        if "tasks" in vars(self):
            self.tasks.cancel()

    def recut(self, cut: Topology) -> None:
        """For streams that are made from here on."""
        self.sharding = dataclasses.replace(self.sharding, cut=cut)

    def layout_for(self, known: classes.Classes, features: Sequence[str] = ()) -> Schema:
        """The layout for a job that has `known` classes, and was trained on these features."""
        layout = classes.assign(self.layout, known, self.scan)
        if not features or layout.features_given or len(features) == len(layout.features) == 1:
            return layout
        found = names.match(features, layout.features, self._source.where)
        if len(found) < len(features):
            raise InputError(
                f"This job was trained on the features {checks.listed(features)}, but "
                f"{self._source.where} has {checks.listed(layout.features)}. If they mean the "
                "same, list them in that order: features=[...]."
            )
        return dataclasses.replace(layout, features=tuple(found.values()), features_given=True)

    def guessed_numbers(self, among: Iterable[str]) -> list[str]:
        """Those of the columns that are stored as text, and were taken for numbers."""
        guessed, types = self._source.guesses.columns, self.types
        return [name for name in among if name in guessed and types.get(name, STRING) != STRING]

    def has_types(self, known: KnownSchema) -> bool:
        """Whether its guesses give text wherever the job has text."""
        return not self.guessed_numbers(
            name for name, each in known.types.items() if each == STRING
        )

    def report(self, layout: Schema, taken: Collection[str] = ()) -> tuple[str, list[str]]:
        """A line on the columns, and warnings. `taken` are the model's features, if it is known."""
        features = [name for name in layout.features if name in taken] or layout.features
        unused = set() if self.transform else set(self.layout.features) - set(features)
        key = (*features, *(name for target in layout.targets for name in target.label))
        if key not in self._reports:
            self._reports[key] = (
                report.columns(self._source, layout, features),
                report.doubts(self._source, unused),
            )
        return self._reports[key]

    def example(self, layout: Schema) -> Shard:
        """The first rows, as one batch."""
        rows = min(EXAMPLE_ROWS, cols.count(self._sample))
        first = Batches(
            self.start, np.array([[rows]]), np.arange(rows), cols.select(self._sample, slice(rows))
        )
        return deal(layout, Topology(1, 1, 1), None, first)[0]

    def scan(self, name: str) -> list[Any]:
        """The distinct values of a column, sorted. Only that column is read."""
        if name not in self._scanned:
            column = (self._decoder.expected or {}).get(name)
            if column is None or (column.dtype == STRING) != (
                self.layout.column(name).dtype == STRING
            ):
                raise InputError(
                    f"transform makes the label {name!r}, so list its values: classes=[...]."
                )
            decoder = dataclasses.replace(self._decoder, kinds={name: self._decoder.kinds[name]})
            groups = bundled(self._source.pieces, lambda piece: piece.rows, TASK_BYTES // 16)
            found = [
                self._compute(functools.partial(_distinct, decoder, _whole(each)), each)
                for each in groups
            ]
            values = sorted(set().union(*(result() for result in found)))
            if name not in self._stated and (
                doubt := report.check_classes(self._source, name, values)
            ):
                logger.warning("%s", doubt)
            self._scanned[name] = values
        return self._scanned[name]

    def explain(self, misfit: SchemaError) -> InputError:
        origin = decode.Origin(self._source.where[0].upper() + self._source.where[1:])
        if misfit.row_id is not None:
            origin = self._source.locate(misfit.row_id)
        problem = misfit.problem
        if mixed := self._source.guesses.mixed.get(misfit.column):
            problem += f" It is text because of {mixed}. {cell_fix(misfit.column)}"
        elif misfit.column in self.guessed_numbers(misfit.as_text):
            problem += f" To read it as text, use {report.as_text(misfit.column)}."
        return origin.error(misfit.column, problem, None if misfit.row_id is None else 0)

    def _read_sample(self, decoder: decode.Decoder) -> Columns:
        """The same rows however the source is cut, since the order depends on their size."""
        pieces, readings, left = [], [], SAMPLE_ROWS
        for piece in self._source.pieces:
            if left > 0:
                pieces.append(piece)
                readings.append(Reading(piece.read, len(piece.inputs), [(0, left)], left))
            left -= piece.rows
        read = functools.partial(_joined, decoder, readings)
        sample: Columns = self._compute(read, pieces)() if pieces[0].inputs else read()[0]
        return sample

    def _compute(self, fn: Callable[..., list[Any]], pieces: Sequence[Piece]) -> Callable[[], Any]:
        """Starts `fn` where the pieces' rows are, and returns a way to get its one result."""
        if pieces[0].in_driver:
            return lambda: fn()[0]
        inputs = [each for piece in pieces for each in piece.inputs]
        (handle,) = self.tasks.submit(fn, inputs, returns=1, queued=True)
        return lambda: result_of(handle, f"{self._source.where} to be read")


def _whole(pieces: Sequence[Piece]) -> list[Reading]:
    return [Reading(piece.read, len(piece.inputs), [(0, piece.rows)]) for piece in pieces]


def _joined(decoder: decode.Decoder, readings: Sequence[Reading], *inputs: Any) -> list[Columns]:
    blocks = read_blocks(decoder, readings, *inputs)
    try:
        return [cols.concat(blocks)]
    except ValueError:
        # Reading them again against the first one's shapes names the column and the file.
        expected = decode.describe(blocks[0], decoder.kinds)
        return [
            cols.concat(
                read_blocks(dataclasses.replace(decoder, expected=expected), readings, *inputs)
            )
        ]


def _distinct(decoder: decode.Decoder, readings: Sequence[Reading], *inputs: Any) -> list[set[Any]]:
    found: set[Any] = set()
    for block in read_blocks(decoder, readings, *inputs):
        ((name, column),) = block.items()
        values = cols.flat(column)
        unique = (
            classes.as_text(values, name).unique() if values.dtype == object else np.unique(values)
        )
        found.update(unique.tolist())
    return [found]


def _fingerprint(sample: Columns) -> int:
    """The same for the same values, whatever their width and the order of their columns."""
    total = 0
    for column in sample.values():
        values = cols.flat(column).ravel()
        data = (
            repr(values.tolist()).encode()
            if values.dtype == object
            else values.astype("<f4").tobytes()
        )
        total += zlib.crc32(data)
    return total % 2**32
