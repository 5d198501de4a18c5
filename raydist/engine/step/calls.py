"""Routes `raydist.apply_gradients` and `raydist.gather` to the step that is running.

It also checks their arguments, and what a custom step returns.
"""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.types import Function, Gradient, Nest, Optimizer, Tensor, Variable
from raydist.errors import ModelError
from raydist.util import checks

_RESERVED = ("step", "epoch", "rows", "last_loss")


class _StepContext(threading.local):
    """Holds the handlers of the step that this thread traces or runs.

    Attributes:
        apply: Implements `raydist.apply_gradients`. It is `None` outside a `train_step`.
        gather: Implements `raydist.gather`. With `None`, that returns its argument.
        batch_ops: The replica's `GlobalBatchOps`, in a step that runs on each replica. With
            `None`, the patched functions take the rows that they get for the whole batch.
    """

    apply: Function | None = None
    gather: Function | None = None
    batch_ops: Any = None


context = _StepContext()


@contextlib.contextmanager
def handling(**handlers: object) -> Iterator[None]:
    """Sets these attributes of `context` for the block."""
    before = dict(vars(context))
    vars(context).update(handlers)
    try:
        yield
    finally:
        vars(context).clear()
        vars(context).update(before)


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def apply_gradients(
    optimizer: Optimizer, grads: Sequence[Gradient], weights: list[Variable]
) -> None:
    """Checks the arguments of `raydist.apply_gradients`, and passes them to the step's handler."""
    if not context.apply:
        raise ModelError(
            "raydist.apply_gradients can be called only inside a ModelSpec's train_step."
        )
    if len(grads) != len(weights) or not all(isinstance(v, Variable) for v in weights):
        raise ModelError(
            "apply_gradients takes an optimizer, a list of gradients and a list of as many variables."
        )
    context.apply(optimizer, grads, weights)


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def gather(tensor: Tensor) -> Tensor:
    """Checks the argument of `raydist.gather`, and passes it to the step's handler, if any."""
    tensor = tf.convert_to_tensor(tensor) if isinstance(tensor, keras.Variable) else tensor
    if isinstance(tensor, keras.KerasTensor):
        raise ModelError("Call raydist.gather inside a layer, a loss or a step.")
    is_dense = isinstance(tensor, tf.Tensor) and tensor.shape.rank != 0
    if not is_dense or tensor.dtype == tf.string:
        raise ModelError(f"gather takes a dense tensor of numbers, with rows; got {tensor!r:.80}.")
    return context.gather(tensor) if context.gather else tensor


def check_listed(resolved: ResolvedSpec, optimizer: Optimizer) -> None:
    """Raises if the `ModelSpec` doesn't list the optimizer."""
    if not any(optimizer is known for known in resolved.optimizers.values()):
        raise ModelError(
            f"The optimizer {getattr(optimizer, 'name', optimizer)!r} would be left out of checkpoints. "
            "List it in the ModelSpec: optimizer=[...]."
        )


def scalars(returned: Nest) -> dict[str, Tensor]:
    """Checks what a `ModelSpec`'s step has returned, and returns it as float64 scalars by name."""
    if not isinstance(returned, Mapping):
        returned = {} if returned is None else {"loss": returned}
    check_names(returned)
    for name, value in returned.items():
        if isinstance(value, list | tuple) or tf.convert_to_tensor(value).shape.rank:
            raise ModelError(
                f"A step must return a scalar or a dict of scalars, but {name!r} is {value!r:.80}. "
                "Return tf.reduce_sum(values * batch.weights) / batch.global_size."
            )
    return {name: tf.cast(value, tf.float64) for name, value in returned.items()}


def check_names(results: Mapping[str, object]) -> None:
    """Raises if a result's name is not a string, or is one that raydist logs itself."""
    for name in results:
        if not isinstance(name, str) or name in _RESERVED:
            raise ModelError(
                f"A step can't name a result {name!r}. Use a string other than {checks.listed(_RESERVED)}."
            )
