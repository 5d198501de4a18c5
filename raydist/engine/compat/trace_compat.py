"""The private names and patches with which a worker's model is traced as one process's."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.distribute import distribute_utils, values_util
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.ops import script_ops

from raydist.engine.compat.patching import patched
from raydist.engine.types import ConcreteFunction, Function, Tensor, Variable


def as_plain_variables() -> AbstractContextManager[None]:
    """In here, each distributed variable acts as its first copy, as it does for an export."""
    return patched(values_util, "is_saving_non_distributed", lambda _: True, this_thread=True)


def container_of(variable: Variable) -> Variable:
    """Returns the distributed variable of which this is a copy, or else the variable itself."""
    return distribute_utils.value_container(variable)


def owners_of(function: ConcreteFunction, handles: Sequence[Tensor]) -> list[Variable | Tensor]:
    """Returns for each of a function's handles its variable, or else the handle itself."""
    owners = {id(copy.handle): v for v in function.variables for copy in getattr(v, "values", [v])}
    return [container_of(owners[id(each)]) if id(each) in owners else each for each in handles]


def tracing_anew() -> AbstractContextManager[None]:
    """In here a user's `tf.function` neither uses nor keeps a trace, which may hold raydist's marks."""
    fresh: dict[int, Any] = {}

    def call(original: Function, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        fn = function.python_function
        package = str(getattr(fn, "__module__", "")).partition(".")[0]
        if package in ("tensorflow", "keras", "raydist") or any(
            function is x for _, x in fresh.values()
        ):
            return original(function, *args, **kwargs)
        if id(function) not in fresh:
            fresh[id(function)] = function, function._clone(fn)
        return original(fresh[id(function)][1], *args, **kwargs)

    return patched(polymorphic_function.Function, "__call__", call, this_thread=True)


def making_python_ops(make_op: Function) -> AbstractContextManager[None]:
    """In here a Python function's op is `make_op(make, function)`, and `make` is TensorFlow's way."""

    def call(original: Function, func: Function, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("is_grad_func"):
            return original(func, *args, **kwargs)
        return make_op(lambda function: original(function, *args, **kwargs), func)

    return patched(script_ops, "_internal_py_func", call, this_thread=True)


@contextlib.contextmanager
def passing_scaled_losses(through: Function) -> Iterator[None]:
    """In here each loss that would scale itself to the global batch on a replica goes `through`."""

    def call(original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
        loss = original(*args, **kwargs)
        return loss if loss.shape.rank else through(loss)

    with (
        patched(keras.losses.Loss, "__call__", call, this_thread=True),
        patched(tf.nn, "compute_average_loss", call, this_thread=True),
        patched(tf.nn, "scale_regularization_loss", call, this_thread=True),
    ):
        yield


@contextlib.contextmanager
def noting_replica_context() -> Iterator[list[str]]:
    """Yields a list that gets each module which asks for the replica context, but for Keras's own."""
    askers: list[str] = []

    def ask(original: Function) -> Any:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        asker = next(name for name in modules if not name.startswith("raydist.engine.compat"))
        askers.extend([] if asker.startswith("keras.") else [asker])
        return original()

    with patched(tf.distribute, "get_replica_context", ask, this_thread=True):
        yield askers
