"""The best value of a metric so far, for all that keeps, exports or stops by it."""

import dataclasses
import math
from collections.abc import Mapping

from raydist.errors import ConfigError
from raydist.hooks.base import Context
from raydist.util import checks


@dataclasses.dataclass
class Best:
    """The best `value` of a metric so far. A change of `min_delta` or less is no improvement."""

    metric: str
    mode: str
    min_delta: float = 0.0
    value: float | None = None

    def update(self, value: float) -> bool:
        """Returns whether `value` is the new best."""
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
        """A stored value counts only if it was the best by the same metric and mode."""
        self.value = value if (metric, mode) == (self.metric, self.mode) else None


def value_of(metrics: Mapping[str, object], name: str) -> float:
    if not isinstance(found := metrics.get(name), float):
        known = [key for key, value in metrics.items() if isinstance(value, float)]
        raise ConfigError(
            f"There is no metric {name!r}, only {checks.listed(known)}.{checks.suggest(name, known)}"
        )
    return float(found)


def require_validation(context: Context, metric: str) -> None:
    if metric.startswith("val_") and not context.has_validation:
        raise ConfigError(f"{metric} comes from an evaluation. Call train_and_evaluate, not train.")
