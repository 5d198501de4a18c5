"""Supports models that override `fit`, `evaluate` or `predict`, as to prepare their data."""

import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

from raydist.driver.evaluation import Validation
from raydist.driver.executor import Executor
from raydist.driver.progress import TrainState
from raydist.errors import ConfigError
from raydist.fitting import callers
from raydist.input import Input
from raydist.messages import Metrics
from raydist.util.log import logger

P = ParamSpec("P")

_calls = threading.local()
# For each decorated function, the form of it that calls no override.
_direct_forms: dict[Callable[..., Any], Callable[..., Any]] = {}


def passed_to_fit() -> frozenset[str]:
    """Returns the names of the arguments that the current call of `fit` was given explicitly."""
    return frozenset(_calls.passed)


def through_own_method(call: Callable[P, Any]) -> Callable[P, Any]:
    """Decorates `fit`, `evaluate` or `predict` so that it calls a model's override, if it has one.

    Each call of Keras's method that the override makes then comes back to the decorated function.
    """
    name = call.__name__
    signature = inspect.signature(call)
    raydist_options = [
        option for option, each in signature.parameters.items() if each.kind is each.KEYWORD_ONLY
    ]

    def direct(*args: Any, **kwargs: Any) -> Any:
        _calls.passed = [*list(signature.parameters)[: len(args)], *kwargs]
        return call(*args, **kwargs)

    @functools.wraps(call)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        from raydist.engine.compat import keras_compat

        if not keras_compat.has_own_method(model, name) or _is_called_by_override(model, name):
            return direct(model, *args, **kwargs)
        options = {option: kwargs.pop(option) for option in raydist_options if option in kwargs}
        return _call_override(model, name, functools.partial(direct, **options), args, kwargs)

    _direct_forms[wrapper] = direct
    return wrapper  # type: ignore[return-value]


def directly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `fit`, `evaluate` or `predict` in the place of Keras's method, beneath any override."""
    return _direct_forms[function](*args, **kwargs)


def _call_override(model: Any, name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls the model's own method of this name, with `call` in the place of Keras's."""
    from raydist.engine.compat import keras_compat

    is_running = False
    has_run = False

    def take_over(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_running, has_run
        if is_running:  # A callback uses another model, such as a probe.
            return original(*args, **kwargs)
        is_running = True
        has_run = True
        try:
            return call(*args, **kwargs)
        finally:
            is_running = False

    with keras_compat.patched_model_method(name, take_over):
        result = getattr(model, name)(*args, **kwargs)
    if not has_run:
        logger.warning(
            "%s.%s never calls Keras's %s, so it has run in this process, with no workers and no "
            "checkpoints",
            type(model).__name__,
            name,
            name,
        )
    return result


def _is_called_by_override(model: Any, name: str) -> bool:
    """Returns whether the model's own method of this name is on the call stack.

    That method may itself call raydist's function, which must then not call it a second time. Only
    the stack tells such a call from one that comes from outside.
    """
    methods = [vars(each).get(name) for each in (model, *type(model).__mro__)]
    codes = {getattr(inspect.unwrap(each), "__code__", None) for each in methods if each}
    return any(
        frame.f_code in codes or frame.f_locals["name"] == name
        for frame in callers.frames()
        if frame.f_code in (*codes, _call_override.__code__)
        and any(value is model for value in frame.f_locals.values())
    )


@dataclasses.dataclass(frozen=True)
class OwnValidation(Validation):
    """Validates a model that overrides `evaluate`. `run` calls that method in this process."""

    run: Callable[[], Mapping[str, Any]] = dict

    def score(self, executor: Executor, state: TrainState, *_: Any) -> Metrics:
        with state.times.spending("evaluation"):
            return {f"val_{name}": score for name, score in self.run().items()}


def own_evaluation(model: Any, x: Any, arguments: Mapping[str, Any]) -> Callable[[list[Any]], Any]:
    """Returns a function that takes the callbacks and calls the model's own `evaluate`."""
    from raydist.engine.compat.keras_data_compat import OwnEvaluation

    name = type(model).__name__
    if isinstance(x, Input):
        raise ConfigError(
            f"{name} overrides evaluate, which can't read an Input. Give validation_data as arrays "
            "or as a tf.data.Dataset."
        )
    logger.info("%s overrides evaluate, so validation runs in this process", name)
    return OwnEvaluation(model, x=x, **arguments)
