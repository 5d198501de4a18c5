"""Finds in this process what a TPU can't do, since a TPU host takes minutes to come, and is paid for."""

from collections.abc import Iterable
from typing import NamedTuple

from raydist.checkpoint.record import Record
from raydist.checkpoint.store import Saved
from raydist.cluster.group import LocalGroup, WorkerGroup
from raydist.config import Config, Recovery
from raydist.data.options import InputOptions
from raydist.data.tasks import Handle
from raydist.driver.executor import Executor
from raydist.driver.inputs import loaders
from raydist.driver.state import restore
from raydist.driver.validation import Validation
from raydist.errors import ConfigError
from raydist.messages import ModelInfo
from raydist.util.log import logger
from raydist.worker.worker import Worker


class _Use(NamedTuple):
    """An input, and whether it is trained on."""

    input: InputOptions
    training: bool


class _LocalExecutor(Executor):
    """Opens inputs as the job's executor will, for a worker in this process."""

    def start(self) -> WorkerGroup:
        self._group = self._group or LocalGroup()
        return self._group

    def build(self, example: Handle, record: Record, *, training: bool) -> ModelInfo:
        """Only calls `model_fn`, and tries no step."""
        self.group.call(Worker.build, self.factory, example, training)
        return ModelInfo(None, inputs=None, features=())

    def log_once(self, text: str, level: int = 0) -> None:
        """The job's executor says all that again."""


def check_options(config: Config, recovery: Recovery) -> None:
    for name, is_set in (
        ("eager", config.eager),
        ("accumulate", config.accumulate > 1),
        ("shard_optimizer", config.shard_optimizer),
        ("spares", recovery.spares),
    ):
        if is_set:
            raise ConfigError(f"{name} can't be honoured on a TPU. Leave it out.")


def check_training(
    executor: Executor,
    input: InputOptions,
    validation: Validation | None,
    saved: Saved | None,
) -> None:
    uses = [_Use(input, True)]
    if validation:
        uses += [_Use(each, False) for each in validation.inputs.values()]
    _check(executor, uses, saved)


def check_evaluation(executor: Executor, input: InputOptions, saved: Saved) -> None:
    _check(executor, [_Use(input, False)], saved)


def _check(executor: Executor, uses: Iterable[_Use], saved: Saved | None) -> None:
    """Once workers are there, they check each input themselves."""
    request = executor.request
    if not request or request.accelerator != "TPU" or executor.has_workers:
        return
    stand_in = _LocalExecutor(executor.factory, request, executor.params, executor.recovery)
    stand_in.datasets = executor.datasets
    record = saved.record if saved else restore.first_record()
    try:
        for use in uses:
            try:
                refusal = _refusal(stand_in, use, record)
            except Exception:
                # It may need the host's own files. If it doesn't, it fails there too.
                logger.debug("the model could not be checked for a TPU", exc_info=True)
                continue
            if refusal:
                raise refusal
    finally:
        stand_in.replace()


def _refusal(stand_in: Executor, use: _Use, record: Record) -> Exception | None:
    with loaders.opened(stand_in, use.input, record, lambda _: None, training=use.training):
        return stand_in.group.call(Worker.tpu_refusal)[0]
