"""Schedules evaluation during training, and finds the best step so far."""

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
    """Says which inputs are scored during training, and when.

    Attributes:
        inputs: The inputs, by the prefix of their scores' names, such as "val_".
        trigger: When to score. With `None`, that is at the end of each epoch.
        steps: The most batches to score of each input.
        in_epoch: Tells whether an epoch of `fit`, counted from 0, ends with a validation. As in
            Keras, that takes the weights as they are, and what it writes to variables stays.
    """

    inputs: Mapping[str, InputOptions]
    trigger: schedule.Trigger | None
    steps: int | None
    in_epoch: Callable[[int], bool] | None = None

    def next_step(self, step: int) -> int | None:
        """Returns the next step at which the trigger fires, if it counts steps."""
        return self.trigger.next_step(step) if self.trigger else None

    def is_due(self, state: TrainState) -> bool:
        """Tells whether a validation follows the run that has just ended."""
        record = state.record
        trigger = self.trigger
        if self.in_epoch:
            return record.ends_epoch and self.in_epoch(record.epoch - 1)
        is_due = trigger.fires(record.step, time.monotonic()) if trigger else record.ends_epoch
        return is_due or bool(state.goal_reached())

    def is_due_at_end(self, record: Record) -> bool:
        """Tells whether the step at which training has ended still has to be scored."""
        last_epoch = record.epoch - 1 if record.ends_epoch else record.epoch
        is_due = not self.in_epoch or self.in_epoch(last_epoch)
        return is_due and not record.is_scored

    def score(
        self,
        executor: Executor,
        state: TrainState,
        check: Callable[[], None],
        begin_hooks: Callable[[], list[EvaluationHook]],
        on_open: Callable[[str, Loader], object],
    ) -> Metrics:
        """Evaluates each input with the workers' weights, and returns the scores with prefixes.

        `begin_hooks` returns the hooks for one input. `on_open` is given each prefix and its
        loader.
        """
        scores: Metrics = {}
        for prefix, input in self.inputs.items():
            hooks = begin_hooks()
            watch = functools.partial(on_open, prefix)
            options = evaluation.EvaluationOptions(
                self.steps, check, hooks, restores=not self.in_epoch, on_open=watch
            )
            found = evaluation.evaluate_live(executor, input, state, options)
            del found["step"], found["rows"]
            for hook in hooks:
                hook.end(found)
            scores |= {prefix + name: value for name, value in found.items()}
        return scores


def new_best(record: Record, policy: Checkpoints) -> dict[str, object] | None:
    """Returns a new `Record.best` if this step is the best by `policy.best`, or else `None`."""
    name = policy.best
    if not name or not (record.is_scored if name.startswith("val_") else record.ends_epoch):
        return None
    best = Best(name, policy.mode)
    best.resume(**record.best)
    if not best.update(value_of(record.logs, name)):
        return None
    return {"metric": name, "mode": best.mode, "value": best.value}
