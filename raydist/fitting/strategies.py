"""Takes a model that was built under `MirroredStrategy` as the one-process model that it is."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

P = ParamSpec("P")


def as_one_process(call: Callable[P, Any]) -> Callable[P, Any]:
    """Decorates a function of a model, so that it sees no strategy in the model or in its data."""

    @functools.wraps(call)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        from raydist.engine.model import unmirrored

        args = (model, *map(unmirrored.plain_data, args))
        kwargs = {name: unmirrored.plain_data(value) for name, value in kwargs.items()}
        if not unmirrored.strategies_of(model):
            return call(*args, **kwargs)
        callbacks = inspect.signature(call).bind(*args, **kwargs).arguments.get("callbacks")
        with unmirrored.hiding_strategy(model, callbacks):
            return call(*args, **kwargs)

    return wrapper  # type: ignore[return-value]
