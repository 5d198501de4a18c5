"""The `context` that hooks on the driver are given."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from raydist.data.options import InputOptions
from raydist.driver import exports
from raydist.messages import WorkerInfo
from raydist.worker.worker import Worker

if TYPE_CHECKING:
    from raydist.driver.training import Training


class DriverContext:
    """Implements `hooks.Context`. The names with an underscore are for raydist's own hooks."""

    def __init__(self, training: "Training") -> None:
        self._training = training
        self._model_dir = training.store.location
        self._validates = training.validation is not None
        self._epochs = training.goal.epochs
        self._last_step: int | None = None
        self.workers: Sequence[WorkerInfo] = ()

    @property
    def step(self) -> int:
        return self._training.record.step

    @property
    def epoch(self) -> int:
        return self._training.record.epoch

    @property
    def metrics(self) -> Mapping[str, Any]:
        training = self._training
        return {**training.runner.metrics, **(training.record.scores if self._evaluated else {})}

    def stop(self) -> None:
        self._training.stop_at = min(self.step, self._training.stop_at or self.step)

    def save(self) -> None:
        keeper = self._training.keeper
        keeper.save_wanted = True
        keeper.is_changed |= self.step == 0 and keeper.folder is None

    def evaluate(self, input: InputOptions) -> dict[str, Any]:
        return self._training.evaluate(input)

    def get(self, name: str) -> Any:
        return self._training.workers("read a variable").get(name)

    def set(self, name: str, value: Any) -> None:
        self._training.workers("set a variable").group.call(Worker.set_variable, name, value)
        self._training.keeper.is_changed = True

    @property
    def _rows(self) -> int:
        """The rows that this call of `train` has computed."""
        return self._training.runner.rows

    @property
    def _times(self) -> dict[str, float]:
        return self._training.times.seconds()

    @property
    def _is_finished(self) -> bool:
        return self._training.record.finished

    @property
    def _has_begun(self) -> bool:
        return self._training.has_begun

    @property
    def _failures(self) -> list[tuple[int, str]]:
        return self._training.failed

    @property
    def _rates(self) -> dict[str, float]:
        return self._training.runner.rates

    @property
    def _run_values(self) -> tuple[Mapping[str, NDArray[Any]], NDArray[Any]]:
        """What each step of the last run gave, and its rows. Skipped steps are left out."""
        return self._training.runner.counted

    @property
    def _logs(self) -> Mapping[str, Any]:
        return self._training.record.logs

    @property
    def _scores(self) -> Mapping[str, Any]:
        return self._training.record.scores

    @property
    def _evaluated(self) -> bool:
        return self._training.record.scored_at == self.step

    @property
    def _ends_epoch(self) -> bool:
        return self._training.record.ends_epoch

    @property
    def _current_epoch(self) -> int:
        """The epoch of the last step, counted from 1."""
        return self.epoch + (not self._ends_epoch)

    def _weights(self) -> Mapping[str, NDArray[Any]]:
        groups = self._training.workers("read the weights").snapshot()[0].groups
        return {**groups["model"], **groups["state"]}

    def _on_workers(self, method: str) -> list[Any]:
        return self._training.workers(method).group.call(getattr(Worker, method))

    def _call_on_workers(self, hook: int, event: str, *, chief_only: bool) -> None:
        training = self._training
        with training.risking("call a hook") as executor:
            replies = executor.call_users(training.call(hook, event), chief_only=chief_only)
        if any(reply.stop for reply in replies):
            self.stop()
        if any(reply.save for reply in replies):
            self.save()
        training.keeper.is_changed |= any(reply.writes for reply in replies)

    def _wait_for_saves(self) -> None:
        self._training.saver.flush()

    def _snapshot_soon(self) -> None:
        self._training.keeper.snapshot_wanted = True

    def _pin(self, name: str) -> None:
        """Has this step saved, and kept until the name is pinned to another."""
        self._training.update(pins={**self._training.record.pins, name: self.step})
        self._training.keeper.is_changed = True
        self.save()

    def _load_pinned(self, name: str) -> None:
        training = self._training
        step = training.record.pins.get(name, self.step)
        if step != self.step:
            training.workers("load weights").group.call(
                Worker.load_weights, training.store.find(step).state, "averages"
            )
            training.keeper.is_changed = True

    def _export(self, path: str, signatures: Any) -> None:
        executor = self._training.workers("export")
        exports.export(
            executor.factory, self._training.record, executor.snapshot()[0], path, signatures
        )

    def _shadow(self) -> Any:
        from raydist.engine.callback_model import CallbackModel

        executor = self._training.workers("copy the model")
        return CallbackModel(executor.factory, executor.built, executor.snapshot()[0])

    @contextlib.contextmanager
    def _shadowing(self, shadow: Any) -> Iterator[None]:
        """The shadow holds the live state in here, and what is changed in it reaches the workers."""
        executor = self._training.workers("copy the model")
        shadow.load(executor.snapshot()[0], executor.group.call(Worker.learning_rates)[0])
        yield
        weights, rates = shadow.changes()
        if weights:
            executor.group.call(Worker.load_weights, weights, "none")
            self._training.keeper.is_changed = True
        for name, rate in rates.items():
            self.set(name, rate)
