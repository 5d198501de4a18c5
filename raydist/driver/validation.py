"""Evaluation during training, and the best step so far."""

import dataclasses
import time
from collections.abc import Callable

from raydist.checkpoint.record import Record
from raydist.config import Checkpoints
from raydist.data.options import InputOptions
from raydist.driver import evaluation, schedule
from raydist.driver.executor import Executor
from raydist.driver.train_state import TrainState
from raydist.hooks.best import Best, value_of
from raydist.messages import Metrics


@dataclasses.dataclass(frozen=True)
class Validation:
    """What `train_and_evaluate` scores, and when: with no `trigger`, at the end of each epoch."""

    input: InputOptions
    trigger: schedule.Trigger | None
    steps: int | None

    def next_step(self, step: int) -> int | None:
        return self.trigger.next_step(step) if self.trigger else None

    def is_due(self, state: TrainState) -> bool:
        record, trigger = state.record, self.trigger
        is_due = trigger.fires(record.step, time.monotonic()) if trigger else record.ends_epoch
        return is_due or bool(state.goal_reached())

    def score(self, executor: Executor, state: TrainState, check: Callable[[], None]) -> Metrics:
        found = evaluation.evaluate_live(executor, self.input, state, self.steps, check)
        return {f"val_{name}": found[name] for name in found if name not in ("step", "rows")}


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
