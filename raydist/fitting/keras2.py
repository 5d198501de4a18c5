"""Lets `fit`, `evaluate`, `predict` and `explain` take a Keras 2 model."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec

from raydist.config import Config
from raydist.errors import ConfigError
from raydist.input import Input

P = ParamSpec("P")

# The options of `Config` that need raydist to do the optimizer's update or batch norm itself. Each
# has the values that ask for neither.
_LEFT_TO_KERAS = {
    "accumulate": (1,),
    "gradient_dtype": (None,),
    "shard_optimizer": (None, False),
    "nonfinite": (None, "continue"),
    "batch_norm": (None, "global"),
}


def bridged(call: Callable[P, Any]) -> Callable[P, Any]:
    """Decorates one of those functions, which then gets a Keras 3 model in place of a Keras 2 one."""
    name = call.__name__

    @functools.wraps(call)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        keras2 = sys.modules.get("tf_keras")
        if not (keras2 and isinstance(model, keras2.Model)):
            return call(model, *args, **kwargs)
        from raydist.engine.keras2 import bridge, calls

        if name in ("fit", "explain"):
            _check_config(kwargs.get("config"))
        with bridge.bridge_to(model) as opened:
            translated = calls.Keras2Call(call, opened, lambda data: isinstance(data, Input))
            return getattr(translated, name)(*args, **kwargs)

    return wrapper  # type: ignore[return-value]


def _check_config(config: object) -> None:
    for option, allowed in _LEFT_TO_KERAS.items() if isinstance(config, Config) else ():
        if (value := getattr(config, option)) not in allowed:
            raise ConfigError(
                f"Config({option}={value!r}) can't be honoured with a Keras 2 model, whose own step "
                "computes the update and batch norm. Leave it out, or move the model to Keras 3."
            )
