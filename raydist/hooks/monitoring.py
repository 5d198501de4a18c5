"""Monitors a metric: tracks its best value, and stops the job or lowers its rate on a plateau."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydist.errors import ConfigError
from raydist.hooks.base import Context, Hook
from raydist.util import checks
from raydist.util.log import logger


@dataclasses.dataclass
class BestMetric:
    """Tracks the best `value` of a metric. A change of `min_delta` or less is no improvement."""

    metric: str
    mode: str
    min_delta: float = 0.0
    value: float | None = None

    def update(self, value: float) -> bool:
        """Records `value` if it is the new best, and returns whether it is. NaN never is."""
        if self.value is None:
            improves = not math.isnan(value)
        elif self.mode == "min":
            improves = value < self.value - self.min_delta
        else:
            improves = value > self.value + self.min_delta
        if improves:
            self.value = value
        return improves

    def resume(
        self, metric: str | None = None, mode: str | None = None, value: float | None = None
    ) -> None:
        """Takes a stored best value, unless that was the best by another metric or mode."""
        self.value = value if (metric, mode) == (self.metric, self.mode) else None


def value_of(metrics: Mapping[str, object], name: str) -> float:
    """Returns a scalar metric, or raises an error that lists the available ones."""
    found = metrics.get(name)
    if not isinstance(found, float):
        known = [key for key, value in metrics.items() if isinstance(value, float)]
        raise ConfigError(
            f"There is no metric {name!r}, only {checks.listed(known)}.{checks.suggest(name, known)}"
        )
    return float(found)


def require_validation(context: Context, metric: str) -> None:
    """Refuses a `val_` metric in a job that has no validation data."""
    if metric.startswith("val_") and not context.has_validation:
        raise ConfigError(f"{metric} comes from an evaluation. Call train_and_evaluate, not train.")


_CONDITIONS = ("no_decrease", "no_increase", "below", "above")
_INITIAL_STATE = {"sum": 0.0, "rows": 0, "best": None, "since": 0, "stopped": False}


class _MetricMonitor(Hook):
    """Serves as the base of the hooks that check a metric, and counts checks with no improvement.

    A `val_` metric is checked after each evaluation. A training metric is checked at the end of
    each epoch, or at the multiples of `every_steps`. A loss is averaged over the rows since the
    last check, so no check depends on the length of runs.
    """

    _sum: float
    _rows: int

    def __init__(self, best: BestMetric, every_steps: int | None, *settings: object) -> None:
        checks.instance("metric", best.metric, str, "metric's name")
        self._best = best
        self._metric = best.metric
        self._period = checks.optional_whole("every_steps", every_steps)
        if every_steps and best.metric.startswith("val_"):
            raise ConfigError(
                f"{best.metric} is checked after each evaluation. Give every_steps to train_and_evaluate."
            )
        self._settings = [best.metric, self._period, *settings]
        self._load(_INITIAL_STATE)

    def before_job(self, context: Context) -> None:
        self._load(_INITIAL_STATE)

    def begin(self, context: Context) -> None:
        require_validation(context, self._metric)

    def next_due_step(self, step: int) -> int | None:
        return (step // self._period + 1) * self._period if self._period else None

    def after_run(self, context: Context) -> None:
        name = self._metric
        if name.startswith("val_"):
            if context.scores is not None:
                self._check(context, value_of(context.metrics, name))
            return
        values, sizes = context.step_values
        if name in values:
            # Adding in order gives the same bits, however the steps are grouped into runs.
            self._sum = float(np.cumsum([self._sum, *(values[name] * sizes)])[-1])
            self._rows += int(sizes.sum())
        is_due = context.step % self._period == 0 if self._period else context.ends_epoch
        if is_due:
            value = self._sum / self._rows if self._rows else value_of(context.metrics, name)
            self._sum = 0.0
            self._rows = 0
            self._check(context, value)

    def get_state(self) -> Any:
        return {
            "settings": self._settings,
            "sum": self._sum,
            "rows": self._rows,
            "best": self._best.value,
            "since": self._checks_since_best,
            "stopped": self._stopped,
        }

    def set_state(self, state: Any) -> None:
        """Restores the state. If that was stored with other settings, the hook starts anew."""
        if state["settings"] == self._settings:
            self._load(state)

    def _load(self, state: dict[str, Any]) -> None:
        self._sum = state["sum"]
        self._rows = state["rows"]
        self._best.value = state["best"]
        self._checks_since_best = state["since"]
        self._stopped = state["stopped"]

    def _check(self, context: Context, value: float) -> None:
        self._checks_since_best = 0 if self._best.update(value) else self._checks_since_best + 1
        self._act(context, value)

    def _act(self, context: Context, value: float) -> None:
        """Reacts to a check that has found the metric at `value`."""
        raise NotImplementedError


class StopOnMetric(_MetricMonitor):
    """Stops the job when a metric no longer improves, or when it passes a threshold.

    The job then stays stopped, unless it is run again with other settings for this hook.

    Args:
        metric: The metric's name. A `val_` metric is checked after each evaluation, and a training
            metric at the end of each epoch.
        when: "no_decrease" or "no_increase" stops after `patience` checks with no improvement.
            "below" or "above" stops when the metric passes `threshold`.
        patience: The number of such checks, 3 by default.
        threshold: The value for "below" and "above".
        min_delta: A change of this size or less is no improvement.
        restore_best: Whether the last checkpoint gets the weights of the best check.
        every_steps: Check a training metric at the multiples of this step instead.
    """

    def __init__(
        self,
        metric: str,
        *,
        when: str = "no_decrease",
        patience: int | None = None,
        threshold: float | None = None,
        min_delta: float = 0.0,
        restore_best: bool = False,
        every_steps: int | None = None,
    ) -> None:
        checks.one_of("when", when, _CONDITIONS)
        checks.flag("restore_best", restore_best)
        by_threshold = when in ("below", "above")
        if by_threshold != (threshold is not None) or (by_threshold and (patience or min_delta)):
            raise ConfigError(
                'when="below" and "above" take a threshold; the others take patience and min_delta.'
            )
        self._threshold = None if threshold is None else checks.number("threshold", threshold)
        self._patience = checks.whole("patience", 3 if patience is None else patience)
        min_delta = checks.number("min_delta", min_delta, least=0)
        self._checkpoint_name = f"StopOnMetric {metric}" if restore_best else None
        best = BestMetric(metric, "min" if when in ("no_decrease", "below") else "max", min_delta)
        super().__init__(best, every_steps, when, self._patience, self._threshold, min_delta)

    def has_stopped_job(self) -> bool:
        return bool(self._stopped)

    def has_last_work(self) -> bool:
        return bool(self._checkpoint_name)

    def before_last_save(self, context: Context) -> None:
        if self._checkpoint_name:
            context.load_checkpoint(self._checkpoint_name)

    def _act(self, context: Context, value: float) -> None:
        if self._checkpoint_name and self._checks_since_best == 0:
            context.keep_checkpoint(self._checkpoint_name)
        if self._threshold is None:
            stops = self._checks_since_best >= self._patience
        else:
            stops = value < self._threshold if self._best.mode == "min" else value > self._threshold
        if stops:
            logger.info("stopping at step %d: %s is %.4g", context.step, self._metric, value)
            self._stopped = True
            context.stop()


class ReduceOnPlateau(_MetricMonitor):
    """Multiplies the learning rate by `factor` after `patience` checks with no improvement.

    `mode` says whether "min" or "max" is best, and the rate is never lowered below `min_rate`.
    `metric`, `min_delta` and `every_steps` are as for `StopOnMetric`.
    """

    def __init__(
        self,
        metric: str,
        *,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 3,
        min_delta: float = 0.0,
        min_rate: float = 0.0,
        every_steps: int | None = None,
    ) -> None:
        checks.one_of("mode", mode, ("min", "max"))
        if not 0 < checks.number("factor", factor) < 1:
            raise ConfigError(f"factor must be between 0 and 1; got {factor!r}.")
        self._factor = factor
        self._patience = checks.whole("patience", patience)
        min_delta = checks.number("min_delta", min_delta, least=0)
        self._min_rate = checks.number("min_rate", min_rate, least=0)
        super().__init__(BestMetric(metric, mode, min_delta), every_steps, mode)

    def begin(self, context: Context) -> None:
        super().begin(context)
        # A rate that follows a schedule can't be set. This fails now, not at the first plateau.
        context.set("learning_rate", context.get("learning_rate"))

    def _act(self, context: Context, value: float) -> None:
        if self._checks_since_best >= self._patience:
            self._checks_since_best = 0
            old = float(context.get("learning_rate"))
            new = max(old * self._factor, self._min_rate)
            if new < old:
                logger.info("step %d: the learning rate goes from %g to %g", context.step, old, new)
                context.set("learning_rate", new)
