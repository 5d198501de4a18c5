"""Implements `predict` as a Ray Dataset, whose actors each hold a plain copy of the model."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import ray.data
from ray.data.extensions import ArrowTensorArray

from raydist.checkpoint.record import Record
from raydist.checkpoint.store import Saved
from raydist.cluster.actor_group import serialized
from raydist.data import local, names, report, sources, transform
from raydist.data.executor.dataset_run import with_settings
from raydist.data.options import InputOptions, is_input_fn
from raydist.data.schema import SchemaError
from raydist.data.source import Source, bundled, pick
from raydist.data.streams.dataset import dataset_for
from raydist.data.tasks import ThreadTasks
from raydist.driver.executor import Executor
from raydist.driver.inputs.dataset_cache import known_by
from raydist.driver.inputs.loaders import input_fn
from raydist.errors import ConfigError
from raydist.messages import InputFn, UserCode
from raydist.runtime import accelerators, connection
from raydist.serialization import Serialized
from raydist.worker.worker import load_engine

# A part is what one call of a predictor takes. It is small, so that predictors share any input.
_BATCHES_IN_PART = 64


def predict(executor: Executor, saved: Saved, input: InputOptions, keep: Sequence[str]) -> Any:
    """Returns a lazy Ray Dataset of a checkpoint's predictions, with the input's `keep` columns."""
    for name in ("shuffle", "drop_remainder"):
        if getattr(input, name):
            raise ConfigError(f"predict gives every row, in the input's order. Leave out {name}.")
    if input.shard in ("file", "off"):
        raise ConfigError(
            f"predict gives every row once, so it can't honour shard={input.shard!r}."
        )
    connection.connect()
    parts, rows_in_call, reading = _parts(
        executor, _for_prediction(input, saved), saved.record, keep
    )
    # Idle workers would hold what the predictors need.
    executor.make_room_for_data(may_release=True, then_start=False)
    gpus = executor.free_gpus()
    checkpoint = ray.put((saved.record, saved.state.for_use().loaded()))
    dataset = parts.map_batches(
        _PredictionActor,
        fn_constructor_args=(
            serialized(executor.factory),
            [checkpoint],
            serialized(UserCode(reading)),
            keep,
        ),
        batch_size=rows_in_call,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            min_size=1, max_size=executor.request.workers if executor.request else 1
        ),
        # Predictors reserve no CPU, so workers that start later can't starve them.
        num_cpus=0,
        num_gpus=gpus,
        runtime_env={
            "env_vars": {
                **accelerators.hiding_environment(gpus=not gpus),
                "KERAS_BACKEND": "tensorflow",
                "TF_CPP_MIN_LOG_LEVEL": os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3"),
            }
        },
    )
    dataset.context.execution_options.preserve_order = True
    return dataset


def _for_prediction(input: InputOptions, saved: Saved) -> InputOptions:
    """Returns options that read only the features: by default, those that the job trained on."""
    if is_input_fn(input):
        return input
    trained = [column.name for column in saved.record.features]
    features = input.features or trained
    if not features:
        return dataclasses.replace(input, features=None)
    return dataclasses.replace(
        input, features=features, label=None, weight=None, class_weight=None, classes=None
    )


def _parts(
    executor: Executor, input: InputOptions, record: Record, keep: Sequence[str]
) -> tuple[Any, int, Any]:
    """Returns a Dataset of parts, how many of its rows make one part, and how to read a part.

    The last is an `InputFn`, or else a pair: the input's options, and a reference to a list of
    sources. A row of the Dataset is then an index into that list. If the reference is `None`, the
    Dataset has the input's own rows.
    """
    if is_input_fn(input):
        return ray.data.range(1), 1, input_fn(executor, input, record, training=False)
    options = dataclasses.replace(input, source=None, stream=False)
    rows = _BATCHES_IN_PART * (input.batch_size or 1)
    if input.stream or sources.is_dataset(input):
        dataset = with_settings(dataset_for(input, 0, executor.factory.config.seed))
        return dataset, rows, (options, None)
    source = sources.prepare(
        input, functools.cache(local.ray_data_tasks), keep, known_by(record, input)
    ).open()
    for warning in report.warnings(source):
        executor.warn_once(warning)
    if source.pieces[0].in_driver:
        ((_, table),) = source.pieces[0].read([], None)
        blocks = [table.slice(start, rows) for start in range(0, len(table), rows)]
        return ray.data.from_blocks(blocks), rows, (options, None)
    parts = [
        dataclasses.replace(source, pieces=each, files=None)
        for each in bundled(source.pieces, lambda piece: piece.rows, rows)
    ]
    return ray.data.range(len(parts), override_num_blocks=len(parts)), 1, (options, ray.put(parts))


class _PredictionActor:
    """Holds the model in a Ray Data actor, and predicts one part of the input in each call."""

    def __init__(
        self,
        factory: Serialized,
        checkpoint: Sequence[Any],
        reading: Serialized,
        keep: Sequence[str],
    ) -> None:
        load_engine()
        from raydist.engine.model.build import rebuild
        from raydist.engine.serving import Predictor

        self._factory = factory.open()
        self._reading = reading.open().value
        self._keep = keep
        record, state = ray.get(checkpoint[0])
        self._predictor = Predictor(
            rebuild(self._factory, record.inputs, state),
            record.step,
            eager=self._factory.config.eager,
        )
        self._parts = None
        if not isinstance(self._reading, InputFn) and self._reading[1] is not None:
            self._parts = ray.get(self._reading[1])

    @functools.cached_property
    def _input(self) -> InputOptions:
        """Returns the input's options. A transform that is a class is built once, for all parts."""
        input: InputOptions = self._reading[0]
        if input.transform and transform.is_class(input.transform):
            return dataclasses.replace(input, transform=input.transform())
        return input

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        if isinstance(self._reading, InputFn):
            yield from map(_as_table, self._predictor.predict_pipeline(self._reading, self._keep))
            return
        input = self._input
        if self._parts:
            source = self._parts[table["id"][0].as_py()]
        else:
            source = sources.prepare(
                dataclasses.replace(input, source=table), ThreadTasks, self._keep
            ).open()
        kept = self._kept_columns(source)
        done = 0
        dataset = local.dataset_of(input, source, ThreadTasks(), self._factory.config.seed)
        try:
            for shard in local.shards(dataset, dataclasses.replace(dataset.schema, targets=())):
                for predictions in _concatenated(self._predictor.predict(shard)):
                    result = _as_table(predictions)
                    for name in self._keep:
                        if name in predictions:
                            raise ConfigError(
                                f"keep names {name!r}, which is a prediction's name too. Rename one."
                            )
                        result = result.append_column(name, kept[name].slice(done, len(result)))
                    done += len(result)
                    yield result
        except SchemaError as error:
            raise dataset.explain(error) from None

    def _kept_columns(self, source: Source) -> Any:
        """Reads a part's `keep` columns as one table, or returns `None` if there are none."""
        if not self._keep:
            return None
        tables = []
        for piece in source.pieces:
            inputs = [each.get() for each in piece.inputs]
            for origin, table in piece.read(self._keep, None, *inputs):
                tables.append(pick(table, self._keep, origin.where))
        kept = pa.concat_tables(tables, promote_options="permissive")
        names.require("keep", self._keep, kept.column_names, source.where)
        return kept


def _concatenated(batches: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yields consecutive batches as one, as long as their rows have the same shapes."""
    for _, alike in itertools.groupby(
        batches, lambda batch: [each.shape[1:] for each in batch.values()]
    ):
        some = list(alike)
        yield {name: np.concatenate([batch[name] for batch in some]) for name in some[0]}


def _as_table(columns: dict[str, Any]) -> pa.Table:
    def column(values: Any) -> Any:
        if values.dtype == object:
            return pa.array(values.tolist())
        if values.ndim == 1:
            return pa.array(values)
        return ArrowTensorArray.from_numpy(values)

    return pa.table({name: column(values) for name, values in columns.items()})
