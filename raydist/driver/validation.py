"""Evaluation during training, and the best step so far."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping

from raydist.checkpoint.record import Record
from raydist.config import Checkpoints
from raydist.data.options import InputOptions
from raydist.driver import evaluation, schedule
from raydist.driver.executor import Executor
from raydist.driver.inputs.loaders import Loader
from raydist.driver.train_state import TrainState
from raydist.hooks.base import EvaluationHook
from raydist.hooks.best import Best, value_of
from raydist.messages import Metrics


@dataclasses.dataclass(frozen=True)
class Validation:
    """What `train_and_evaluate` scores, and when: with no `trigger`, at the end of each epoch.

    Attributes:
        inputs: By the prefix of their scores.
        in_epoch: For `fit`: whether an epoch, counted from 0, has a validation. As in Keras, that
            takes the weights as they are, and what it writes stays.
    """

    inputs: Mapping[str, InputOptions]
    trigger: schedule.Trigger | None
    steps: int | None
    in_epoch: Callable[[int], bool] | None = None

    def next_step(self, step: int) -> int | None:
        return self.trigger.next_step(step) if self.trigger else None

    def is_due(self, state: TrainState) -> bool:
        record, trigger = state.record, self.trigger
        if self.in_epoch:
            return record.ends_epoch and self.in_epoch(record.epoch - 1)
        is_due = trigger.fires(record.step, time.monotonic()) if trigger else record.ends_epoch
        return is_due or bool(state.goal_reached())

    def is_owed(self, record: Record) -> bool:
        """When training ends."""
        is_due = not self.in_epoch or self.in_epoch(record.epoch - record.ends_epoch)
        return is_due and not record.is_scored

    def score(
        self,
        executor: Executor,
        state: TrainState,
        check: Callable[[], None],
        begin_hooks: Callable[[], list[EvaluationHook]],
        on_open: Callable[[str, Loader], object],
    ) -> Metrics:
        scores: Metrics = {}
        for prefix, input in self.inputs.items():
            hooks = begin_hooks()
            watch = functools.partial(on_open, prefix)
            options = evaluation.Options(self.steps, check, hooks, not self.in_epoch, watch)
            found = evaluation.evaluate_live(executor, input, state, options)
            del found["step"], found["rows"]
            for hook in hooks:
                hook.end(found)
            scores |= {prefix + name: value for name, value in found.items()}
        return scores


def new_best(record: Record, policy: Checkpoints) -> dict[str, object] | None:
    """The new `Record.best`, if this step is the best so far by `Checkpoints(best=...)`."""
    name = policy.best
    if not name or not (record.is_scored if name.startswith("val_") else record.ends_epoch):
        return None
    best = Best(name, policy.mode)
    best.resume(**record.best)
    if not best.update(value_of(record.logs, name)):
        return None
    return {"metric": name, "mode": best.mode, "value": best.value}
