"""Implements `raydist.evaluate`, which is Keras's `evaluate` on any number of workers."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from raydist.config import Config, Recovery
from raydist.fitting import entry, one_pass
from raydist.fitting.resident import Resident
from raydist.input import Input
from raydist.messages import TEST
from raydist.util import checks

if TYPE_CHECKING:
    from ray.train import ScalingConfig


@entry.keras_call
def evaluate(
    model: Any,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    sample_weight: Any = None,
    steps: int | None = None,
    callbacks: Any = None,
    return_dict: bool = False,
    *,
    scaling: "ScalingConfig | None" = None,
    config: Config = Config(),
    recovery: Recovery = Recovery(),
) -> Any:
    """Runs `model.evaluate(x, y, ...)` on workers, and returns what that would.

    The arguments up to `return_dict` are Keras's, and `x` may also be an `Input`. The others are
    those of `fit`.
    """
    from raydist.engine import live
    from raydist.engine.callbacks import protocol
    from raydist.engine.compat import keras_compat

    live.check(model, TEST)
    most = checks.optional_whole("steps", steps) if isinstance(x, Input) else None
    batch_logs = functools.partial(protocol.as_logs, model, training=False)

    def last_logs(scores: Mapping[str, Any]) -> dict[str, Any]:
        return keras_compat.as_evaluate_logs(model, batch_logs(scores))

    resident = Resident.of(model, TEST, scaling, config, recovery)
    arguments = {"y": y, "sample_weight": sample_weight, "batch_size": batch_size}
    with one_pass.opened(resident, x, steps, **arguments) as input:
        logs = one_pass.OnePass(resident, input, batch_logs).run(
            callbacks, verbose, most, last_logs
        )
    return logs if return_dict else keras_compat.in_order_of_metrics(model, logs)
