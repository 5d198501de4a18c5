"""Divides an input into parts, and defines the step of Ray Data that turns each into predictions."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.extensions import ArrowTensorArray

from raydist.checkpoint.record import Record
from raydist.data import local, names, report, sources, transform
from raydist.data.dataset import SAMPLE_ROWS, ColumnDataset
from raydist.data.executor.dataset_run import with_settings
from raydist.data.options import InputOptions, is_input_fn
from raydist.data.schema import Schema, SchemaError, Shard
from raydist.data.sharding import Topology
from raydist.data.source import Source, bundled, pick
from raydist.data.streams.dataset import dataset_for
from raydist.data.tasks import Ready, ThreadTasks
from raydist.driver.executor import Executor
from raydist.driver.inputs.dataset_cache import known_by
from raydist.driver.inputs.loaders import input_fn
from raydist.driver.prediction.service import Columns, PartRequest, SplitBatches
from raydist.errors import ConfigError, ModelError
from raydist.messages import InputFn
from raydist.runtime import ray_data_compat
from raydist.serialization import Serialized
from raydist.worker.worker import load_engine

# A part is what one task takes. It is small, so that the tasks share any input.
_BATCHES_IN_PART = 64


@dataclasses.dataclass(frozen=True)
class Reading:
    """Says how to read a part.

    Attributes:
        input: The input's options, or its `input_fn`, whose pipeline is the only part.
    """

    input: InputOptions | InputFn
    keep: Sequence[str]
    seed: int


@dataclasses.dataclass(frozen=True)
class Parts:
    """Holds a Dataset of which each `rows_in_part` rows are one part of an input.

    Attributes:
        first: The source of the first rows, unless those come from a Dataset.
        listed: The source of each part, if a row of the Dataset is an index into those. Otherwise
            the Dataset has the input's own rows.
    """

    dataset: Any
    rows_in_part: int
    reading: Reading
    first: Source | None = None
    listed: Sequence[Source] = ()

    @property
    def rows(self) -> int | None:
        """Returns the input's number of rows, if it is known."""
        return sum(each.rows for each in self.listed) or (self.first and self.first.rows) or None

    @property
    def needs_actors(self) -> bool:
        """Returns whether a reader sets something up that should last: TensorFlow, or a class."""
        input = self.reading.input
        return isinstance(input, InputFn) or transform.is_class(input.transform)

    @contextlib.contextmanager
    def example(self) -> Iterator[Shard]:
        """Yields the input's first rows, and adds their place to an error about them."""
        reading = self.reading
        if isinstance(reading.input, InputFn):
            from raydist.engine.inputs import features

            yield next(features.blocks_of(reading.input, ()))[0].example()
            return
        source = self.first
        if source is None:
            rows = ray_data_compat.quieted(self.dataset.limit(SAMPLE_ROWS))
            source = _source_of(reading, rows.take_batch(SAMPLE_ROWS, batch_format="pyarrow"))
        dataset = local.dataset_of(reading.input, source, ThreadTasks(), reading.seed)
        with _explaining(dataset):
            yield dataset.example(_features_of(dataset))


def parts_of(executor: Executor, input: InputOptions, record: Record, keep: Sequence[str]) -> Parts:
    """Opens an input, of which only the features and the `keep` columns are read."""
    seed = executor.factory.config.seed
    if is_input_fn(input):
        source = input_fn(executor, input, record, training=False)
        return Parts(_indices(1), 1, Reading(source, keep, seed))
    input = _without_labels(input, record)
    reading = Reading(dataclasses.replace(input, source=None, stream=False), keep, seed)
    rows = _BATCHES_IN_PART * (input.batch_size or 1)
    if input.stream or sources.is_dataset(input):
        return Parts(with_settings(dataset_for(input, 0, seed)), rows, reading)
    tasks = functools.cache(local.ray_data_tasks)
    opened = sources.prepare(input, tasks, keep, known_by(record, input)).open()
    for warning in report.warnings(opened):
        executor.warn_once(warning)
    if opened.pieces[0].in_driver:
        ((_, table),) = opened.pieces[0].read([], None)
        blocks = [table.slice(start, rows) for start in range(0, len(table), rows)]
        return Parts(ray.data.from_blocks(blocks), rows, reading, opened)
    parts = [
        dataclasses.replace(opened, pieces=each, files=None)
        for each in bundled(opened.pieces, lambda piece: piece.rows, rows)
    ]
    return Parts(_indices(len(parts)), 1, reading, parts[0], parts)


def _indices(count: int) -> Any:
    """Returns a Dataset with a block for each index. `ray.data.range` would need free CPUs."""
    return ray.data.from_blocks([pa.table({"id": [at]}) for at in range(count)])


def _without_labels(input: InputOptions, record: Record) -> InputOptions:
    """Returns options that read only the features: by default, those that the job trained on."""
    features = input.features or [column.name for column in record.features]
    if not features:
        return dataclasses.replace(input, features=None)
    return dataclasses.replace(
        input, features=features, label=None, weight=None, class_weight=None, classes=None
    )


def _source_of(reading: Reading, table: pa.Table) -> Source:
    assert isinstance(reading.input, InputOptions)
    input = dataclasses.replace(reading.input, source=table)
    return sources.prepare(input, ThreadTasks, reading.keep).open()


def _features_of(dataset: ColumnDataset) -> Schema:
    return dataclasses.replace(dataset.schema, targets=())


@contextlib.contextmanager
def _explaining(dataset: ColumnDataset) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise dataset.explain(error) from None
    finally:
        dataset.cancel()


class PartPredictor:
    """Reads one part in each call, has the workers predict it, and adds the `keep` columns.

    Args:
        service: Calls the driver's `PredictionService`.
        listed: Returns one of `Parts.listed` by its index, if there are any.
    """

    def __init__(
        self,
        reading: Serialized,
        service: Callable[[PartRequest], Any],
        listed: Callable[[int], Source] | None,
    ) -> None:
        self._reading: Reading = reading.open().value
        self._service = service
        self._listed = listed
        self._topology: Topology | None = None

    @functools.cached_property
    def _input(self) -> InputOptions:
        """Returns the input's options. A transform that is a class is built once, for all parts."""
        input = self._reading.input
        assert isinstance(input, InputOptions)
        if input.transform and transform.is_class(input.transform):
            return dataclasses.replace(input, transform=input.transform())
        return input

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        reading = self._reading
        if isinstance(reading.input, InputFn):
            yield from self._of_pipeline(reading.input)
            return
        listed = self._listed
        source = listed(table["id"][0].as_py()) if listed else _source_of(reading, table)
        dataset = local.dataset_of(self._input, source, ThreadTasks(), reading.seed)
        example = dataset.example(_features_of(dataset))
        with _explaining(dataset):
            split = functools.partial(_split, dataset)
            predictions = self._predict(example, dataset.start.batch_size, split)
        yield from _with_kept(predictions, source.rows, _kept_columns(source, reading.keep))

    def _of_pipeline(self, source: InputFn) -> Iterator[pa.Table]:
        load_engine()
        from raydist.engine.inputs import features

        for block, kept in features.blocks_of(source, self._reading.keep):
            rows = int(block.rows.sum())

            def split(topology: Topology) -> list[SplitBatches]:
                shards = list(map(local.in_object_store, block.split(topology)))  # noqa: B023
                return [SplitBatches(len(block.rows), rows, shards)]  # noqa: B023

            predictions = self._predict(block.example(), int(block.rows[0]), split)
            yield from _with_kept(predictions, rows, _as_table(kept))

    def _predict(
        self, example: Shard, batch_size: int, split: Callable[[Topology], list[SplitBatches]]
    ) -> list[Columns]:
        """Returns a part's predictions. It is split again if the workers are no longer as many."""
        while True:
            batches = split(self._topology) if self._topology else []
            reply = self._service(PartRequest(Ready(example), self._topology, batch_size, batches))
            if not isinstance(reply, Topology):
                return reply  # type: ignore[no-any-return]
            self._topology = reply


def predict_part(table: pa.Table, *arguments: Any) -> Iterator[pa.Table]:
    """Does a `PartPredictor`'s work in a task, which starts sooner than an actor."""
    yield from PartPredictor(*arguments)(table)


def _split(dataset: ColumnDataset, topology: Topology) -> list[SplitBatches]:
    """Returns all of a dataset's batches, with their shards in the object store."""
    dataset.set_topology(topology)
    found = []
    with contextlib.closing(local.runs_of_epoch(dataset, _features_of(dataset), topology)) as runs:
        for taken in runs:
            shards = [local.in_object_store(each.get()) for each in taken.shards]
            found.append(SplitBatches(len(taken.sizes), int(taken.sizes.sum()), shards))
    return found


def _kept_columns(source: Source, keep: Sequence[str]) -> pa.Table:
    """Reads a part's `keep` columns as one table."""
    if not keep:
        return pa.table({})
    tables = []
    for piece in source.pieces:
        inputs = [each.get() for each in piece.inputs]
        for origin, table in piece.read(keep, None, *inputs):
            tables.append(pick(table, keep, origin.where))
    kept = pa.concat_tables(tables, promote_options="permissive")
    names.require("keep", keep, kept.column_names, source.where)
    return kept


def _with_kept(predictions: Sequence[Columns], rows: int, kept: pa.Table) -> Iterator[pa.Table]:
    """Yields consecutive predictions as tables, each with its rows of the `kept` columns."""
    for name in predictions[0]:
        # A ragged column's rows are those of its outermost lengths.
        outermost = (name, 0) if (name, 0) in predictions[0] else name
        found = sum(len(each[outermost]) for each in predictions)
        if found != rows and not isinstance(name, tuple):
            raise ModelError(f"The prediction {name!r} has {found} rows for {rows} of the input.")
        if name in kept.column_names:
            raise ConfigError(f"keep names {name!r}, which is a prediction's name too. Rename one.")
    done = 0
    for table in map(_as_table, predictions):
        for name in kept.column_names:
            table = table.append_column(name, kept[name].slice(done, len(table)))
        done += len(table)
        yield table


def _as_table(columns: Columns) -> pa.Table:
    """Converts arrays to a table. Under `(name, depth)` are the row lengths of a ragged column."""

    def column(name: str) -> Any:
        values = columns[name]
        depths = sorted(key[1] for key in columns if isinstance(key, tuple) and key[0] == name)
        if values.dtype == object or (depths and values.ndim > 1):
            array = pa.array(values.tolist())
        else:
            array = pa.array(values) if values.ndim == 1 else ArrowTensorArray.from_numpy(values)
        for depth in reversed(depths):
            array = pa.LargeListArray.from_arrays(np.cumsum([0, *columns[name, depth]]), array)
        return array

    return pa.table({name: column(name) for name in columns if isinstance(name, str)})
