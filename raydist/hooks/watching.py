"""Hooks that act on a metric."""

from typing import Any

import numpy as np

from raydist.errors import ConfigError
from raydist.hooks.base import Context, Hook
from raydist.hooks.best import Best, require_validation, value_of
from raydist.util import checks
from raydist.util.log import logger

_CONDITIONS = ("no_decrease", "no_increase", "below", "above")
_FRESH = {"sum": 0.0, "rows": 0, "best": None, "since": 0, "stopped": False}


class _Watcher(Hook):
    """A hook that checks a metric: a `val_` one after each evaluation, and another at each epoch's
    end or `every_steps`.

    A loss is its mean since the last check, so no check depends on the length of runs.
    """

    _sum: float
    _rows: int

    def __init__(self, best: Best, every_steps: int | None, *settings: object) -> None:
        checks.instance("metric", best.metric, str, "metric's name")
        self._best = best
        self._metric = best.metric
        self._period = checks.optional_whole("every_steps", every_steps)
        if every_steps and best.metric.startswith("val_"):
            raise ConfigError(
                f"{best.metric} is checked after each evaluation. Give every_steps to train_and_evaluate."
            )
        self._settings = [best.metric, self._period, *settings]
        self._load(_FRESH)

    def before_job(self, context: Context) -> None:
        self._load(_FRESH)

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
            self._sum = float(np.cumsum([self._sum, *(values[name] * sizes)])[-1])
            self._rows += int(sizes.sum())
        if context.step % self._period == 0 if self._period else context.ends_epoch:
            value = self._sum / self._rows if self._rows else value_of(context.metrics, name)
            self._sum = 0.0
            self._rows = 0
            self._check(context, value)

    def get_state(self) -> Any:
        values = self._sum, self._rows, self._best.value, self._since, self._stopped
        return {"settings": self._settings, **dict(zip(_FRESH, values, strict=True))}

    def set_state(self, state: Any) -> None:
        """With other settings it is another hook, which starts afresh."""
        if state["settings"] == self._settings:
            self._load(state)

    def _load(self, state: dict[str, Any]) -> None:
        self._sum = state["sum"]
        self._rows = state["rows"]
        self._best.value = state["best"]
        self._since = state["since"]
        self._stopped = state["stopped"]

    def _check(self, context: Context, value: float) -> None:
        self._since = 0 if self._best.update(value) else self._since + 1
        self._act(context, value)

    def _act(self, context: Context, value: float) -> None:
        raise NotImplementedError


class StopOnMetric(_Watcher):
    """Stops the job for good, unless it is run again with other settings.

    Args:
        metric: A `val_` metric is checked after each evaluation, and another at each epoch's end.
        when: "no_decrease" or "no_increase" for `patience` checks, or "below" or "above" `threshold`.
        patience: 3 by default.
        min_delta: A smaller change is no improvement.
        restore_best: Put the best check's weights in the last checkpoint.
        every_steps: Check a training metric at these steps instead.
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
        self._kept_as = f"StopOnMetric {metric}" if restore_best else None
        best = Best(metric, "min" if when in ("no_decrease", "below") else "max", min_delta)
        super().__init__(best, every_steps, when, self._patience, self._threshold, min_delta)

    def has_stopped_job(self) -> bool:
        return bool(self._stopped)

    def has_last_work(self) -> bool:
        return bool(self._kept_as)

    def before_last_save(self, context: Context) -> None:
        if self._kept_as:
            context.load_checkpoint(self._kept_as)

    def _act(self, context: Context, value: float) -> None:
        if self._kept_as and self._since == 0:
            context.keep_checkpoint(self._kept_as)
        if self._threshold is None:
            stops = self._since >= self._patience
        else:
            stops = value < self._threshold if self._best.mode == "min" else value > self._threshold
        if stops:
            logger.info("stopping at step %d: %s is %.4g", context.step, self._metric, value)
            self._stopped = True
            context.stop()


class ReduceOnPlateau(_Watcher):
    """Multiplies the learning rate by `factor` after `patience` checks with no improvement.

    `metric` and `every_steps` are as for `StopOnMetric`.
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
        super().__init__(Best(metric, mode, min_delta), every_steps, mode)

    def begin(self, context: Context) -> None:
        super().begin(context)
        # A schedule is refused now, and not at the first plateau.
        context.set("learning_rate", context.get("learning_rate"))

    def _act(self, context: Context, value: float) -> None:
        if self._since >= self._patience:
            self._since = 0
            old = float(context.get("learning_rate"))
            if (new := max(old * self._factor, self._min_rate)) < old:
                logger.info("step %d: the learning rate goes from %g to %g", context.step, old, new)
                context.set("learning_rate", new)
