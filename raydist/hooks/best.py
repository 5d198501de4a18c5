"""Tracks the best value of a metric, for early stopping, exports and the best checkpoint."""

import dataclasses
import math
from collections.abc import Mapping

from raydist.errors import ConfigError
from raydist.hooks.base import Context
from raydist.util import checks


@dataclasses.dataclass
class Best:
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
