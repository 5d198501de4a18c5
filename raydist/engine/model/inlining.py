"""Runs the user's `tf.function`s as plain code while a step is traced."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from raydist.engine.compat import tf_compat
from raydist.engine.types import Function, TfFunction


def inlined(is_active: Callable[[], object]) -> AbstractContextManager[None]:
    """A function would else keep the trace of one loop, or of a trial, for all that follow."""

    def call(original: Function, function: TfFunction, /, *args: Any, **kwargs: Any) -> Any:
        fn = function.python_function
        package = str(getattr(fn, "__module__", "")).partition(".")[0]
        if not is_active() or package in ("tensorflow", "keras", "raydist"):
            return original(function, *args, **kwargs)
        return (fn if tf.executing_eagerly() else tf_compat.with_autograph(fn))(*args, **kwargs)

    return tf_compat.patched_function_calls(call)
