"""Makes the lazy Ray Dataset of an input's predictions."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from typing import Any

import ray.data

from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.checkpoint.store import Saved
from raydist.cluster import placement
from raydist.cluster.actor_group import serialized
from raydist.data.options import InputOptions
from raydist.driver import idle_workers
from raydist.driver.executor import Executor
from raydist.driver.inputs import loaders
from raydist.driver.prediction import parts, service
from raydist.driver.prediction.parts import PartPredictor, Parts
from raydist.driver.prediction.progress import RowsBar
from raydist.driver.prediction.relay import Served
from raydist.errors import ConfigError
from raydist.messages import UserCode
from raydist.runtime import accelerators, ray_data_compat
from raydist.util import checks


def predict(
    executor: Executor, saved: Saved, input: InputOptions, keep: str | Sequence[str]
) -> Any:
    """Returns a checkpoint's predictions. The `Trainer`'s idle workers are lent to them."""
    predicts_from = saved.record.inputs, saved.state.about.get("element")
    factory = dataclasses.replace(executor.factory, predicts_from=predicts_from)
    own = service.executor_like(executor, factory)
    own.pin_model_fn()
    executor.lend()
    opened = open_parts(own, input, saved.record, keep)
    return predictions(own, opened, saved.record, saved.state.for_use().loaded(), has_bar=True)


def open_parts(
    executor: Executor, input: InputOptions, record: Record, keep: str | Sequence[str]
) -> Parts:
    """Checks that every row of the input can be predicted once and in order, and opens it."""
    kept = [keep] if isinstance(keep, str) else keep
    kept = checks.list_of_instances("keep", kept, str, "column's name")
    loaders.check(executor, input)
    for name in ("shuffle", "drop_remainder"):
        if getattr(input, name):
            raise ConfigError(f"predict gives every row, in the input's order. Leave out {name}.")
    if input.shard in ("file", "off"):
        raise ConfigError(
            f"predict gives every row once, so it can't honour shard={input.shard!r}."
        )
    if not placement.leaves_room_for_data(None, cpus=1):
        idle_workers.close()
    return parts.parts_of(executor, input, record, kept)


def predictions(
    executor: Executor, opened: Parts, record: Record, weights: State | None, *, has_bar: bool
) -> Any:
    """Returns the Dataset. The arguments before `has_bar` are a `PredictionService`'s."""
    assert executor.request
    bar = RowsBar(opened.rows, is_shown=has_bar)
    served = Served(service.PredictionService(executor, record, weights, bar))
    listed = Served(opened.listed.__getitem__) if opened.listed else None
    arguments = serialized(UserCode(opened.reading)), served, listed
    # One more part is read while the workers predict.
    readers = executor.request.workers + 1
    # Ray would tell the user to tune that number whenever an input has fewer parts.
    warnings.filterwarnings("ignore", "The maximum number of concurrent tasks for .*predict_part")
    how: dict[str, Any] = {
        "fn": parts.predict_part,
        "fn_args": arguments,
        "compute": ray.data.TaskPoolStrategy(size=readers),
    }
    if opened.needs_actors:
        how = {
            "fn": PartPredictor,
            "fn_constructor_args": arguments,
            "compute": ray.data.ActorPoolStrategy(min_size=1, max_size=readers),
            "runtime_env": {"env_vars": _environment()},
        }
    dataset = opened.dataset.map_batches(
        **how,
        batch_size=opened.rows_in_part,
        batch_format="pyarrow",
        # They reserve no CPU, so that the workers can't starve them.
        num_cpus=0,
    )
    dataset.context.execution_options.preserve_order = True
    return ray_data_compat.quieted(dataset)


def _environment() -> dict[str, str]:
    return {
        **accelerators.hiding_environment(gpus=True),
        "KERAS_BACKEND": "tensorflow",
        "TF_CPP_MIN_LOG_LEVEL": os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3"),
    }
