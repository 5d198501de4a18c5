"""Reads an `Input` in this process, with no workers."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, cast

from raydist.config import Config
from raydist.data import classes, options, sources
from raydist.data.dataset import ColumnDataset
from raydist.data.iterator import BatchIterator, ColumnIterator
from raydist.data.options import InputOptions
from raydist.data.schema import Schema, SchemaError, Shard
from raydist.data.sharding import Topology
from raydist.data.source import KnownSchema, Source
from raydist.data.tasks import Tasks, ThreadTasks
from raydist.errors import ConfigError
from raydist.log import logger

_BATCH_SIZE = 1024
_ALONE = Topology(1, 1, 1)


def open_dataset(
    input: InputOptions, *, quiet: bool = False, known: KnownSchema | None = None
) -> ColumnDataset:
    """Every row once, in the source's order."""
    input = dataclasses.replace(input, shuffle=False, shard="auto", drop_remainder=False)
    if input.stream:
        from raydist.data.streams.dataset import StreamedDataset

        size = input.batch_size or _BATCH_SIZE
        dataset: ColumnDataset = StreamedDataset(
            input, batch_size=size, seed=Config().seed, topology=_ALONE, epoch=0
        )
    else:
        tasks = ray_data_tasks() if sources.is_dataset(input) else ThreadTasks()
        prepared = sources.prepare(input, lambda: tasks, known=known or KnownSchema())
        dataset = dataset_of(input, prepared.open(), tasks)
    if quiet:
        return dataset
    columns, warnings = dataset.report(dataset.schema)
    logger.info("%s", columns)
    for warning in warnings:
        logger.warning("%s", warning)
    return dataset


def dataset_of(input: InputOptions, source: Source, tasks: Tasks, seed: int = 0) -> ColumnDataset:
    return ColumnDataset(
        input,
        source,
        lambda: tasks,
        batch_size=input.batch_size or _BATCH_SIZE,
        seed=seed,
        topology=_ALONE,
    )


def shards(dataset: ColumnDataset, schema: Schema) -> Iterator[Shard]:
    with contextlib.ExitStack() as stack:
        if dataset.start.order.is_stream:
            from raydist.data.streams.iterator import StreamIterator

            batches: BatchIterator = StreamIterator(cast(Any, dataset), schema, dataset.start, 1)
            batches.set_state(dataset.start)
            stack.callback(cast(StreamIterator, batches).close)
        else:
            batches = ColumnIterator(dataset, schema, dataset.start, end_epoch=1)
        while batches.get_state().epoch == 0:
            yield next(iter(batches.take(2**31).rows(0).values())).get()


def ray_data_tasks() -> Tasks:
    from raydist.data.executor.jobs import RayDataTasks

    return RayDataTasks()


def class_names(input: InputOptions) -> list[Any] | dict[str, list[Any]]:
    if input.label is None:
        raise ConfigError("class_names needs a label. Name its column: Input(..., label=...).")
    targets = options.targets(input)
    found = {target.output or "": list(target.classes) for target in targets if target.classes}
    if len(found) < len(targets):
        dataset = open_dataset(input)
        try:
            found = classes.of(dataset.schema_for({}))
        except SchemaError as error:
            raise dataset.explain(error) from None
        finally:
            dataset.cancel()
    if not found:
        raise ConfigError(
            "The label holds numbers, which are used as they are, so it has no class names."
        )
    return found.get("", found)
