"""Reads an `Input` in this process, with no workers."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from raydist.data import classes, options, sources
from raydist.data.dataset import ColumnDataset
from raydist.data.iterator import ColumnIterator
from raydist.data.options import InputOptions
from raydist.data.schema import Schema, SchemaError, Shard
from raydist.data.sharding import Topology
from raydist.data.source import Source
from raydist.data.tasks import Tasks, ThreadTasks
from raydist.errors import ConfigError
from raydist.log import logger

_BATCH_SIZE = 1024


def open_dataset(input: InputOptions, *, quiet: bool = False) -> ColumnDataset:
    """Every row once, in the source's order."""
    input = dataclasses.replace(input, shuffle=False, shard="auto", drop_remainder=False)
    tasks: Tasks = ThreadTasks()
    if sources.is_dataset(input):
        from raydist.data.ray_tasks import RayTasks
        from raydist.runtime import connect

        connect()
        tasks = RayTasks()
    dataset = dataset_of(input, sources.prepare(input, lambda: tasks).open(), tasks)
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
        topology=Topology(1, 1, 1),
    )


def shards(dataset: ColumnDataset, schema: Schema) -> Iterator[Shard]:
    batches = ColumnIterator(dataset, schema, dataset.start, end_epoch=1)
    while batches.get_state().epoch == 0:
        yield next(iter(batches.take(2**31).rows(0).values())).get()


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
    if not found:
        raise ConfigError(
            "The label holds numbers, which are used as they are, so it has no class names."
        )
    return found.get("", found)
