"""Implements the `context` that hooks on the driver are given."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from raydist.checkpoint import state as states
from raydist.checkpoint.state import Array, Arrays
from raydist.data.options import InputOptions
from raydist.driver import evaluation, exports, schedule
from raydist.driver.executor import Executor
from raydist.driver.model_access import ModelAccess
from raydist.driver.progress import TrainState
from raydist.driver.state import transfer
from raydist.driver.state.checkpointer import Checkpointer
from raydist.errors import ConfigError
from raydist.hooks import variables
from raydist.hooks.base import Context, Signatures, T
from raydist.messages import Metrics, WorkerInfo
from raydist.util import checks, paths
from raydist.worker.worker import Worker


class DriverContext(Context):
    """Gives hooks access to the training loop's state. `hooks.Context` documents each member."""

    def __init__(
        self,
        state: TrainState,
        executor: Executor,
        checkpointer: Checkpointer,
        check_signals: Callable[[], None],
    ) -> None:
        self._state = state
        self._executor = executor
        self._checkpointer = checkpointer
        self._check_signals = check_signals
        self.model_access = ModelAccess(executor, checkpointer)

    @property
    def step(self) -> int:
        return self._state.record.step

    @property
    def epoch(self) -> int:
        return self._state.record.epoch

    @property
    def metrics(self) -> Metrics:
        run = self._state.last_run
        return {**(run.metrics if run else {}), **(self.scores or {})}

    @property
    def workers(self) -> Sequence[WorkerInfo]:
        return self._state.workers

    @property
    def logs(self) -> Metrics:
        return self._state.record.logs

    @property
    def scores(self) -> Metrics | None:
        return dict(self._state.record.scores) if self._state.record.is_scored else None

    @property
    def ends_epoch(self) -> bool:
        return self._state.record.ends_epoch

    @property
    def step_values(self) -> tuple[Arrays, Array]:
        return self._state.last_run.counted if self._state.last_run else ({}, np.empty(0))

    @property
    def learning_rates(self) -> Mapping[str, float]:
        return dict(self._state.last_run.result.rates) if self._state.last_run else {}

    @property
    def rows(self) -> int:
        return self._state.rows

    @property
    def times(self) -> Mapping[str, float]:
        return self._state.times.seconds()

    @property
    def failures(self) -> Sequence[tuple[int, str]]:
        return tuple(self._state.failures)

    @property
    def model_dir(self) -> str:
        return self._checkpointer.store.location

    @property
    def total_epochs(self) -> int | None:
        return self._state.goal.epochs

    @property
    def total_steps(self) -> int | None:
        return self._state.last_step

    @property
    def steps_per_epoch(self) -> int | None:
        return self._state.steps_per_epoch

    @property
    def has_validation(self) -> bool:
        return self._state.has_validation

    @property
    def is_finished(self) -> bool:
        return self._state.is_finished

    def stop(self) -> None:
        self._state.stop_at = schedule.earliest(self.step, self._state.stop_at)

    def save(self) -> None:
        self._checkpointer.request_save()
        if self.step == 0 and self._checkpointer.folder is None:
            self._checkpointer.mark_changed()  # Otherwise step 0 counts as saved already.

    def snapshot(self) -> None:
        self._checkpointer.request_snapshot()

    def wait_for_saves(self) -> None:
        self._checkpointer.wait()

    def keep_checkpoint(self, name: str) -> None:
        checks.instance("name", name, str, "string")
        self._checkpointer.pin(name, self.step)

    def load_checkpoint(self, name: str) -> bool:
        step = self._checkpointer.pins.get(name)
        if step is not None and name not in self._checkpointer.new_pins:
            self._checkpointer.wait()
            state = self._checkpointer.store.pinned(name, step).state
            group = self._executor.require_in_step("load weights")
            group.call(Worker.load_weights, transfer.delivered(group, state), "averages")
            self._executor.mark_written()
            self._checkpointer.mark_changed()
        return step is not None

    def evaluate(self, input: InputOptions) -> Metrics:
        options = evaluation.EvaluationOptions(check=self._check_signals)
        return evaluation.evaluate_live(self._executor, input, self._state, options)

    def get(self, name: str) -> Any:
        group = self._executor.require_in_step("read a variable")
        named = self._executor.model.named
        if name in named and named[name] is None:  # A learning rate with a schedule is no variable.
            return group.call_on([0], Worker.learning_rates)[0][name][()]
        key = variables.find(named, name).key
        return self._executor.state_dict([key])[key][()]

    def set(self, name: str, value: object) -> None:
        self._executor.require_in_step("set a variable")
        key, array = variables.checked(self._executor.model.named, name, value)
        self._executor.load_state_dict({key: array})
        self._checkpointer.mark_changed()

    def weights(self) -> Arrays:
        return states.loaded(self._live_state("read the weights").weights())

    def export(self, path: str | os.PathLike[str], signatures: Signatures = None) -> None:
        path = paths.persistent_location(checks.path("path", path))
        state = self._live_state("export")
        arguments = self._executor.factory, self._state.record, state, path, signatures
        if not self._executor.factory.is_live:
            return exports.export(*arguments)
        with self.model() as model:  # The export loads its weights into this very model.
            weights = model.get_weights()
            try:
                return exports.export(*arguments)
            finally:
                model.set_weights(weights)

    def model(self, *, read_only: bool = False) -> AbstractContextManager[Any]:
        return self.model_access.model(self.step, read_only=read_only)

    def once(self, key: Hashable, fn: Callable[[Any], T]) -> T:
        return self.model_access.once(self.step, key, fn)

    def start_profile(self) -> Callable[[], list[bytes]]:
        group = self._executor.require_in_step("profile")
        group.call(Worker.start_profile)

        def stop() -> list[bytes]:
            if self._executor.require_in_step("profile") is not group:
                raise ConfigError("The workers that were being profiled have been replaced.")
            return group.call(Worker.stop_profile)

        return stop

    def _live_state(self, action: str) -> states.State:
        self._executor.require_in_step(action)
        return self._executor.snapshot()[0]
