"""Implements `raydist.function`, which is `tf.function` for a step that runs on workers."""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import wrapt

from raydist.config import Recovery
from raydist.driver import executor
from raydist.errors import ConfigError
from raydist.fitting.function_state import FunctionState

if TYPE_CHECKING:
    from ray.train import ScalingConfig

# Functions that ask for the same workers share them, and so can share variables.
_states = weakref.WeakValueDictionary[str, FunctionState]()


def function(
    fn: Callable[..., Any] | None = None,
    *,
    scaling: "ScalingConfig | None" = None,
    recovery: Recovery = Recovery(),
) -> Any:
    """Takes the place of `tf.function` around a step, which then runs on workers.

    Each call's tensors are a global batch, and it returns what one process would. Between calls the
    variables stay on the workers, and yet the caller can read and write them as usual.

    Args:
        fn: The step. To give it an `input_signature` or the like, pass a `tf.function`. Without
            `fn`, this returns a decorator.
        scaling: Ray Train's `ScalingConfig`. With `None`, the result is a plain `tf.function`.
        recovery: What happens when a worker dies or stalls.
    """
    if fn is None:
        return functools.partial(function, scaling=scaling, recovery=recovery)
    if not callable(fn):
        raise ConfigError(f"fn must be a function, such as a training step; got {fn!r:.80}.")
    from raydist.engine import functions

    if scaling is None:
        if recovery != Recovery():
            raise ConfigError("recovery needs workers. Give scaling=ScalingConfig(...).")
        return functions.as_tf_function(fn)
    made = FunctionState(scaling, recovery)
    state = _states.setdefault(repr((made.executor.request, recovery)), made)
    return DistributedFunction(functions.as_tf_function(fn), state)


class DistributedFunction(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Runs a `tf.function` on workers. In all else it is that function, as to a SavedModel.

    The proxy keeps only those attributes for itself whose names begin with `_self_`.
    """

    def __init__(self, plain: Any, state: FunctionState) -> None:
        from raydist.engine.functions import FunctionTracer

        super().__init__(plain)
        self._self_state = state
        self._self_tracer = FunctionTracer(plain, state.functions, state.accelerator)
        self._self_methods = weakref.WeakKeyDictionary[object, DistributedFunction]()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        from raydist.engine import functions

        # During a call such as `fit`, that call has the workers and the variables.
        if functions.must_run_here() or executor.is_any_in_use():
            return self.__wrapped__(*args, **kwargs)
        self._self_state.start_workers()
        if not (found := self._self_tracer.step_for(args, kwargs)):
            return self.__wrapped__(*args, **kwargs)
        step, block = found
        return step.result_of(self._self_state.call(step, block))

    def __get__(self, instance: object, owner: type | None = None) -> "DistributedFunction":
        """Binds a method. As with `tf.function`, each instance has traces of its own."""
        if instance is None:
            return self
        if instance not in self._self_methods:
            bound = self.__wrapped__.__get__(instance, owner)
            self._self_methods[instance] = DistributedFunction(bound, self._self_state)
        return self._self_methods[instance]
