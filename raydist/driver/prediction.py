"""`predict`: a Ray Dataset whose actors each hold the model, with no strategy."""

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
from raydist.data.executor.blocks import with_settings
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

# What one call of a predictor takes, so that several can share even a small input.
_BATCHES_IN_PART = 64


def predict(executor: Executor, saved: Saved, input: InputOptions, keep: Sequence[str]) -> Any:
    for name in ("shuffle", "drop_remainder"):
        if getattr(input, name):
            raise ConfigError(f"predict gives every row, in the input's order. Leave out {name}.")
    if input.shard in ("file", "off"):
        raise ConfigError(
            f"predict gives every row once, so it can't honour shard={input.shard!r}."
        )
    connection.connect()
    parts, rows_in_call, job = _parts(executor, _for_prediction(input, saved), saved.record, keep)
    # Idle workers would hold what the predictors need.
    executor.make_room_for_data(may_release=True, then_start=False)
    gpus = executor.free_gpus()
    checkpoint = ray.put((saved.record, saved.state.for_use().loaded()))
    dataset = parts.map_batches(
        _PredictionActor,
        fn_constructor_args=(
            serialized(executor.factory),
            [checkpoint],
            serialized(UserCode(job)),
            keep,
        ),
        batch_size=rows_in_call,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            min_size=1, max_size=executor.request.workers if executor.request else 1
        ),
        # With none, workers that start later can't starve them.
        num_cpus=0,
        num_gpus=gpus,
        runtime_env={
            "env_vars": {
                **accelerators.hidden(gpus=not gpus),
                "KERAS_BACKEND": "tensorflow",
                "TF_CPP_MIN_LOG_LEVEL": os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3"),
            }
        },
    )
    dataset.context.execution_options.preserve_order = True
    return dataset


def _for_prediction(input: InputOptions, saved: Saved) -> InputOptions:
    """Only the features are read, by default those that the job was trained on."""
    if is_input_fn(input):
        return input
    trained = [column.name for column in saved.record.features]
    features = input.features or trained or None
    unused: dict[str, Any] = (
        dict.fromkeys(["label", "weight", "class_weight", "classes"]) if features else {}
    )
    return dataclasses.replace(input, features=features, **unused)


def _parts(
    executor: Executor, input: InputOptions, record: Record, keep: Sequence[str]
) -> tuple[Any, int, Any]:
    """A Dataset, how many of its rows make one part, and what a predictor needs to read a part."""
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
        return (
            ray.data.from_blocks([table.slice(at, rows) for at in range(0, len(table), rows)]),
            rows,
            (options, None),
        )
    parts = [
        dataclasses.replace(source, pieces=each, files=None)
        for each in bundled(source.pieces, lambda piece: piece.rows, rows)
    ]
    return ray.data.range(len(parts), override_num_blocks=len(parts)), 1, (options, ray.put(parts))


class _PredictionActor:
    """A Ray Data actor that holds the model, and predicts one part of the input in each call."""

    def __init__(
        self, factory: Serialized, checkpoint: Sequence[Any], job: Serialized, keep: Sequence[str]
    ) -> None:
        load_engine()
        from raydist.engine.model.build import rebuild
        from raydist.engine.serving import Predictor

        self._factory = factory.open()
        self._job = job.open().value
        self._keep = keep
        record, state = ray.get(checkpoint[0])
        self._predictor = Predictor(
            rebuild(self._factory, record.inputs, state),
            record.step,
            eager=self._factory.config.eager,
        )
        self._parts = (
            None
            if isinstance(self._job, InputFn) or self._job[1] is None
            else ray.get(self._job[1])
        )

    @functools.cached_property
    def _input(self) -> InputOptions:
        """A transform that is a class is built once, for all parts."""
        input: InputOptions = self._job[0]
        if input.transform and transform.is_class(input.transform):
            return dataclasses.replace(input, transform=input.transform())
        return input

    def __call__(self, table: pa.Table) -> Iterator[pa.Table]:
        if isinstance(self._job, InputFn):
            yield from map(_as_table, self._predictor.predict_pipeline(self._job, self._keep))
            return
        input = self._input
        if self._parts:
            source = self._parts[table["id"][0].as_py()]
        else:
            source = sources.prepare(
                dataclasses.replace(input, source=table), ThreadTasks, self._keep
            ).open()
        kept = self._kept(source)
        done = 0
        dataset = local.dataset_of(input, source, ThreadTasks(), self._factory.config.seed)
        try:
            for shard in local.shards(dataset, dataclasses.replace(dataset.schema, targets=())):
                for predictions in _merged(self._predictor.predict(shard)):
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

    def _kept(self, source: Source) -> Any:
        if not self._keep:
            return None
        read = (
            piece.read(self._keep, None, *(each.get() for each in piece.inputs))
            for piece in source.pieces
        )
        tables = [pick(table, self._keep, origin.where) for each in read for origin, table in each]
        joined = pa.concat_tables(tables, promote_options="permissive")
        names.require("keep", self._keep, joined.column_names, source.where)
        return joined


def _merged(batches: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Consecutive batches as one, as long as their rows have the same shapes."""
    for _, alike in itertools.groupby(
        batches, lambda batch: [each.shape[1:] for each in batch.values()]
    ):
        some = list(alike)
        yield {name: np.concatenate([batch[name] for batch in some]) for name in some[0]}


def _as_table(columns: dict[str, Any]) -> pa.Table:
    def column(values: Any) -> Any:
        return (
            pa.array(values.tolist())
            if values.dtype == object
            else pa.array(values)
            if values.ndim == 1
            else ArrowTensorArray.from_numpy(values)
        )

    return pa.table({name: column(values) for name, values in columns.items()})
