"""Hooks that act on a metric."""

import math
from typing import Any

import numpy as np

from raydist import checks
from raydist.errors import ConfigError
from raydist.hooks.base import DriverHook
from raydist.log import logger

_CONDITIONS = ("no_decrease", "no_increase", "below", "above")


def reading(metrics: Any, name: str) -> float:
    if not isinstance(metrics.get(name), float):
        known = [key for key, value in metrics.items() if isinstance(value, float)]
        raise ConfigError(
            f"There is no metric {name!r}, only {checks.listed(known)}.{checks.suggest(name, known)}"
        )
    return float(metrics[name])


def is_better(value: float, best: float | None, mode: str, margin: float = 0) -> bool:
    if best is None:
        return not math.isnan(value)
    return value < best - margin if mode == "min" else value > best + margin


def require_evaluation(context: Any, name: str) -> None:
    if name.startswith("val_") and not context._validates:
        raise ConfigError(f"{name} comes from an evaluation. Call train_and_evaluate, not train.")


class _Watcher(DriverHook):
    """Checks a `val_` metric after each evaluation, and another at each epoch's end or `every_steps`.

    A loss is its mean since the last check, so no check depends on the length of runs.
    """

    def __init__(self, metric: str, every_steps: int | None, *settings: Any) -> None:
        checks.instance("metric", metric, str, "metric's name")
        self._metric = metric
        self._period = checks.optional_whole("every_steps", every_steps)
        if every_steps and metric.startswith("val_"):
            raise ConfigError(
                f"{metric} is checked after each evaluation. Give every_steps to train_and_evaluate."
            )
        self._settings = [metric, self._period, *settings]
        self._reset()

    def _reset(self) -> None:
        self._state: dict[str, Any] = {
            "sum": 0.0,
            "rows": 0,
            "best": None,
            "since": 0,
            "stopped": False,
        }

    def begin(self, context: Any) -> None:
        require_evaluation(context, self._metric)

    def after_run(self, context: Any) -> None:
        state, name = self._state, self._metric
        if name.startswith("val_"):
            if context._evaluated:
                self._check(context, reading(context.metrics, name))
            return
        values, sizes = context._run_values
        if name in values:
            state["sum"] = float(np.cumsum([state["sum"], *(values[name] * sizes)])[-1])
            state["rows"] += int(sizes.sum())
        if context.step % self._period == 0 if self._period else context._ends_epoch:
            value = (
                state["sum"] / state["rows"] if state["rows"] else reading(context.metrics, name)
            )
            state.update(sum=0.0, rows=0)
            self._check(context, value)

    def get_state(self) -> Any:
        return {"settings": self._settings, **self._state}

    def set_state(self, state: Any) -> None:
        """With other settings it is another hook, which starts afresh."""
        if state["settings"] == self._settings:
            self._state = {name: state[name] for name in self._state}

    def _next_step(self, step: int) -> int | None:
        return (step // self._period + 1) * self._period if self._period else None

    def _improves(self, value: float, mode: str, min_delta: float) -> bool:
        improves = is_better(value, self._state["best"], mode, min_delta)
        self._state.update(
            {"best": value, "since": 0} if improves else {"since": self._state["since"] + 1}
        )
        return improves

    def _check(self, context: Any, value: float) -> None:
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
        self._min_delta = checks.number("min_delta", min_delta, least=0)
        self._mode = "min" if when in ("no_decrease", "below") else "max"
        self._pin = f"StopOnMetric {metric}" if restore_best else None
        self._has_last_work = restore_best
        super().__init__(
            metric, every_steps, when, self._patience, self._threshold, self._min_delta
        )

    def _check(self, context: Any, value: float) -> None:
        if self._improves(value, self._mode, self._min_delta) and self._pin:
            context._pin(self._pin)
        if (
            self._state["since"] >= self._patience
            if self._threshold is None
            else is_better(value, self._threshold, self._mode)
        ):
            logger.info("stopping at step %d: %s is %.4g", context.step, self._metric, value)
            self._state["stopped"] = True
            context.stop()

    def _has_stopped(self) -> bool:
        return bool(self._state["stopped"])

    def _finish(self, context: Any) -> None:
        if self._pin:
            context._load_pinned(self._pin)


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
        self._mode, self._factor = mode, factor
        self._patience = checks.whole("patience", patience)
        self._min_delta = checks.number("min_delta", min_delta, least=0)
        self._min_rate = checks.number("min_rate", min_rate, least=0)
        super().__init__(metric, every_steps, mode)

    def begin(self, context: Any) -> None:
        super().begin(context)
        # A schedule is refused now, and not at the first plateau.
        context.set("learning_rate", context.get("learning_rate"))

    def _check(self, context: Any, value: float) -> None:
        self._improves(value, self._mode, self._min_delta)
        if self._state["since"] >= self._patience:
            self._state["since"] = 0
            old = float(context.get("learning_rate"))
            if (new := max(old * self._factor, self._min_rate)) < old:
                logger.info("step %d: the learning rate goes from %g to %g", context.step, old, new)
                context.set("learning_rate", new)
