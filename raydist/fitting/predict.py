"""Implements `raydist.predict`, which is Keras's `predict` on any number of workers."""

import contextlib
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raydist.config import Config, Recovery
from raydist.driver import idle_workers, returned
from raydist.driver.runner import CompletedRun
from raydist.driver.state import restore
from raydist.errors import ConfigError
from raydist.fitting import earlier_calls, entry, one_pass
from raydist.fitting.resident import Resident
from raydist.input import Input
from raydist.messages import PREDICT, Array

if TYPE_CHECKING:
    from ray.train import ScalingConfig

    from raydist.engine.live import LiveModel


@entry.keras_call
def predict(
    model: Any,
    x: Any,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    callbacks: Any = None,
    *,
    scaling: "ScalingConfig | None" = None,
    keep: str | Sequence[str] = (),
    config: Config = Config(),
    recovery: Recovery = Recovery(),
) -> Any:
    """Runs `model.predict(x, ...)` on workers, and returns what that would, in the rows' order.

    The arguments up to `callbacks` are Keras's, and the others are those of `fit`.

    If `x` is an `Input`, it returns a lazy `ray.data.Dataset` that has its own copy of the weights.
    That has a `prediction` column or one for each named output, and the input's `keep` columns.
    """
    from raydist.engine import live

    live.check(model, PREDICT)
    if isinstance(x, Input):
        given = {"batch_size": batch_size, "steps": steps, "callbacks": callbacks}
        for name in (name for name in given if given[name] is not None):
            raise ConfigError(
                f"{name} can't be used with an Input, which batches its own rows, and whose "
                "predictions are a lazy Dataset of all of them. Leave it out."
            )
        return _as_dataset(model, x, keep, verbose, scaling, config, recovery)
    if keep:
        raise ConfigError("keep names columns, so it needs an Input: predict(model, Input(...)).")
    resident = Resident.of(model, PREDICT, scaling, config, recovery)
    if resident.executor.factory.config.eager:
        return live.predict_eagerly(model, x, batch_size, verbose, steps, callbacks)
    outputs = _Outputs(resident.live)
    with one_pass.opened(resident, x, steps, batch_size=batch_size) as input:
        walk = one_pass.OnePass(resident, input, outputs.batch_logs, outputs.add)
        walk.run(callbacks, verbose, None, lambda _: {})
    return resident.live.predict_step.joined(outputs.stretches)


class _Outputs:
    """Collects what the steps return, as stretches of consecutive batches."""

    def __init__(self, live: "LiveModel") -> None:
        self._live = live
        self.stretches: list[dict[Hashable, Array]] = []
        self._reported = 0

    def add(self, run: CompletedRun) -> None:
        can_join = self._live.predict_step.result.is_dense
        assemble = returned.in_stretches if can_join else returned.by_step
        self.stretches += assemble(run.result.returned, len(run.sizes))

    def batch_logs(self, scores: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a callback's logs, which have the outputs since it last got some."""
        new = self.stretches[self._reported :]
        self._reported = len(self.stretches)
        return {"outputs": self._live.predict_step.joined(new, as_tensors=True)}


def _as_dataset(
    model: Any,
    input: Input,
    keep: str | Sequence[str],
    verbose: str | int,
    scaling: "ScalingConfig | None",
    config: Config,
    recovery: Recovery,
) -> Any:
    """Packs the model and traces its step now, for workers to run when the Dataset is read."""
    from raydist.driver.prediction import dataset, service
    from raydist.engine import live
    from raydist.engine.inputs import binding

    if live.is_eager(model, config):
        raise ConfigError(
            "An eager model has no graph to send to workers, so it can't predict an Input. Leave "
            "out run_eagerly=True and Config(eager=True)."
        )
    idle_workers.reclaim()
    made = Resident.new(model, PREDICT, scaling, config, recovery)
    resident = Resident(made.live, service.executor_like(made.executor, made.executor.factory))
    executor = resident.executor
    record = earlier_calls.with_columns(restore.first_record(), model, input)
    if keep and not (record.features or input.features or input.columns or input.transform):
        # Otherwise each kept column would count as a feature, which a date can't be.
        input = dataclasses.replace(input, features=binding.input_columns(model) or None)
    parts = dataset.open_parts(executor, input, record, keep)
    with parts.example() as example, contextlib.closing(resident.live):
        resident.live.build(live.first_batch(model, example))
        sender = resident.send(as_columns=True)
        topology = executor.topology()
        sender.begin(executor.factory, topology.workers * topology.devices, sender.reader(example))
    return dataset.predictions(executor, parts, record, None, has_bar=verbose != 0)
