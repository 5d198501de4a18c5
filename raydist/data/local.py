"""Reads an `Input` in this process, with no workers."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Generator, Iterator
from typing import Any, cast

from raydist.config import Config
from raydist.data import classes, options, sources
from raydist.data.dataset import ColumnDataset
from raydist.data.options import InputOptions
from raydist.data.replay import ReplayBuffer, RunInput
from raydist.data.schema import Schema, SchemaError, Shard
from raydist.data.sharding import Topology
from raydist.data.source import KnownSchema, Source
from raydist.data.sources import memory
from raydist.data.table import ColumnIterator, TableIterator
from raydist.data.tasks import Handle, Tasks, ThreadTasks
from raydist.errors import ConfigError, WorkerLostError
from raydist.util.log import logger

# This much is read and counted here sooner than tasks on a cluster could start.
SMALL_BYTES = 16 << 20
_BATCH_SIZE = 1024
_ALONE = Topology(1, 1, 1)


def open_dataset(
    input: InputOptions,
    *,
    quiet: bool = False,
    known: KnownSchema | None = None,
    cpus: int | None = None,
) -> ColumnDataset:
    """Opens an input for one pass over all rows, in the source's order.

    Args:
        quiet: Whether to leave out the log line on the columns, and any warnings about them.
        cpus: How many tasks on the cluster may run at once. Without it, and for a source that is
            too small to gain from them, a thread of this process reads all but a Ray Dataset.
    """
    input = dataclasses.replace(input, shuffle=False, shard="auto", drop_remainder=False)
    size = input.batch_size or _BATCH_SIZE
    seed = Config().seed
    if input.stream:
        from raydist.data.streams.dataset import StreamedDataset

        dataset: ColumnDataset = StreamedDataset(
            input, batch_size=size, seed=seed, topology=_ALONE, epoch=0, cpus=cpus
        )
    else:

        @functools.cache
        def tasks() -> Tasks:
            # A transform may take long on few rows.
            gains = cpus and (input.transform or _stored_bytes(input, prepared) > SMALL_BYTES)
            return ray_data_tasks(cpus) if gains or sources.is_dataset(input) else ThreadTasks()

        prepared = sources.prepare(input, tasks, known=known or KnownSchema())
        source = prepared.open()
        dataset = ColumnDataset(input, source, tasks, batch_size=size, seed=seed, topology=_ALONE)
    if quiet:
        return dataset
    columns, warnings = dataset.report(dataset.schema)
    logger.info("%s", columns)
    for warning in warnings:
        logger.warning("%s", warning)
    return dataset


def _stored_bytes(input: InputOptions, prepared: sources.PreparedSource) -> int:
    """Returns the size of the source's files, or an estimate for rows in memory."""
    if sources.is_in_memory(input):
        return memory.estimated_bytes(input.source)
    return sum(size for _, size, _ in prepared.stamp)


def dataset_of(input: InputOptions, source: Source, tasks: Tasks, seed: int = 0) -> ColumnDataset:
    """Returns the dataset of an opened source, sharded for one worker."""
    return ColumnDataset(
        input,
        source,
        lambda: tasks,
        batch_size=input.batch_size or _BATCH_SIZE,
        seed=seed,
        topology=_ALONE,
    )


def iterator_of(
    dataset: ColumnDataset, schema: Schema, stall_secs: float = math.inf, **stream_options: Any
) -> ColumnIterator:
    """Returns the iterator for this kind of dataset. Ray Data is imported only for a stream."""
    if not dataset.start.order.is_stream:
        return TableIterator(dataset, schema, stall_secs)
    from raydist.data.streams.iterator import StreamIterator

    return StreamIterator(cast(Any, dataset), schema, stall_secs, **stream_options)


def shards(dataset: ColumnDataset, schema: Schema) -> Iterator[Shard]:
    """Yields the shards of one epoch, for a single worker."""
    with contextlib.closing(runs_of_epoch(dataset, schema, _ALONE)) as runs:
        for run in runs:
            yield run.shards[0].get()


def runs_of_epoch(
    dataset: ColumnDataset, schema: Schema, topology: Topology
) -> Generator[RunInput, None, None]:
    """Yields all batches of one epoch, in runs that are split for the workers of `topology`."""
    with contextlib.closing(iterator_of(dataset, schema)) as iterator:
        batches = ReplayBuffer(iterator)
        batches.seek(iterator.start, topology, end_epoch=1)
        while batches.cursor.epoch == 0:
            yield batches.take(2**31)


def in_object_store(value: object) -> Handle:
    """Puts a value where workers can fetch it. Unlike `ray_data_tasks`, it loads no Ray Data."""
    import ray

    from raydist.data.executor.objects import ObjectHandle

    if not ray.is_initialized():  # `ray.put` would start it again.
        raise WorkerLostError("Ray was shut down", of_input=True)
    return ObjectHandle(ray.put(value))


def ray_data_tasks(cpus: int | None = None) -> Tasks:
    """Returns `Tasks` that run on Ray Data, which is imported only now."""
    from raydist.data.executor.scheduler import RayDataTasks

    return RayDataTasks(cpus)


def class_names(input: InputOptions) -> list[Any] | dict[str, list[Any]]:
    """Implements `Input.class_names`. The data is read only if `classes` is incomplete."""
    if input.label is None:
        raise ConfigError("class_names needs a label. Name its column: Input(..., label=...).")
    targets = options.targets(input)
    found = {target.output or "": list(target.classes) for target in targets if target.classes}
    if len(found) < len(targets):
        dataset = open_dataset(input)
        try:
            found = classes.by_output(dataset.schema_for({}))
        except SchemaError as error:
            raise dataset.explain(error) from None
        finally:
            dataset.cancel()
    if not found:
        raise ConfigError(
            "The label holds numbers, which are used as they are, so it has no class names."
        )
    return found.get("", found)
