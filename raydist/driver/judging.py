"""Evaluates during training, and keeps track of the best step."""

import dataclasses
import time
from typing import TYPE_CHECKING

from raydist.config import Checkpoints
from raydist.data.options import InputOptions
from raydist.driver import schedule
from raydist.hooks import watching
from raydist.hooks.exporters import Exporter

if TYPE_CHECKING:
    from raydist.driver.training import Training


@dataclasses.dataclass(frozen=True)
class Validation:
    """With no `trigger` it is due at the end of each epoch."""

    input: InputOptions
    trigger: schedule.Trigger | None
    steps: int | None


class Judge:
    def __init__(self, training: "Training", policy: Checkpoints) -> None:
        self._training, self._policy, self._context = training, policy, training.context

    def begin(self) -> None:
        if self._policy.best:
            watching.require_evaluation(self._context, self._policy.best)

    def after_run(self) -> bool:
        """Returns whether it evaluated."""
        is_due = self._is_due()
        if is_due:
            self._validate()
        elif not self._training.validation:
            self._training.update(scores={})
        self._pin_if_best()
        return is_due

    def finish(self) -> None:
        if self._training.validation and not self._context._evaluated:
            self._validate()
            self._pin_if_best()

    def _is_due(self) -> bool:
        validation, record = self._training.validation, self._training.record
        if validation is None:
            return False
        trigger = validation.trigger
        is_due = trigger.fires(record.step, time.monotonic()) if trigger else record.ends_epoch
        return is_due or bool(self._training.goal.reached(record.step, record.epoch))

    def _validate(self) -> None:
        training = self._training
        assert training.validation
        found = training.evaluate(training.validation.input, training.validation.steps)
        scores = {
            f"val_{name}": each for name, each in found.items() if name not in ("step", "rows")
        }
        training.update(scores=scores, scored_at=training.record.step)
        training.runner.history.note(scores)
        for exporter in training.hooks.of_kind(Exporter):
            exporter._after_evaluation(self._context)

    def _pin_if_best(self) -> None:
        name, mode, record = self._policy.best, self._policy.mode, self._training.record
        if not name or not (
            self._context._evaluated if name.startswith("val_") else record.ends_epoch
        ):
            return
        value, by = watching.reading(record.logs, name), {"metric": name, "mode": mode}
        best = record.best["value"] if by.items() <= record.best.items() else None
        if watching.is_better(value, best, mode):
            self._training.update(best={**by, "value": value})
            self._context._pin("best")
