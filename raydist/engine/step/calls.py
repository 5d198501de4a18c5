"""Where `raydist.apply_gradients` and `raydist.gather` go, which depends on the step that runs."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.types import Function, Gradient, Nest, Optimizer, Tensor, Variable
from raydist.errors import ModelError
from raydist.util import checks

_RESERVED = ("step", "epoch", "rows", "last_loss")
_current = threading.local()


@contextlib.contextmanager
def handling(**handlers: Function | None) -> Iterator[None]:
    """In this thread, the calls go to `apply` and `gather` once their arguments are checked."""
    before = dict(vars(_current))
    vars(_current).update(handlers)
    try:
        yield
    finally:
        vars(_current).clear()
        vars(_current).update(before)


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def apply_gradients(
    optimizer: Optimizer, grads: Sequence[Gradient], weights: list[Variable]
) -> None:
    if not getattr(_current, "apply", None):
        raise ModelError(
            "raydist.apply_gradients can be called only inside a ModelSpec's train_step."
        )
    if len(grads) != len(weights) or not all(isinstance(v, Variable) for v in weights):
        raise ModelError(
            "apply_gradients takes an optimizer, a list of gradients and a list of as many variables."
        )
    _current.apply(optimizer, grads, weights)


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def gather(tensor: Tensor) -> Tensor:
    tensor = tf.convert_to_tensor(tensor) if isinstance(tensor, keras.Variable) else tensor
    if isinstance(tensor, keras.KerasTensor):
        raise ModelError("Call raydist.gather inside a layer, a loss or a step.")
    is_dense = isinstance(tensor, tf.Tensor) and tensor.shape.rank != 0
    if not is_dense or tensor.dtype == tf.string:
        raise ModelError(f"gather takes a dense tensor of numbers, with rows; got {tensor!r:.80}.")
    return _current.gather(tensor) if getattr(_current, "gather", None) else tensor


def check_listed(resolved: ResolvedSpec, optimizer: Optimizer) -> None:
    if not any(optimizer is known for known in resolved.optimizers.values()):
        raise ModelError(
            f"The optimizer {getattr(optimizer, 'name', optimizer)!r} would be left out of checkpoints. "
            "List it in the ModelSpec: optimizer=[...]."
        )


def scalars(returned: Nest) -> dict[str, Tensor]:
    """Returns what a `ModelSpec`'s step has returned, checked, by name and in float64."""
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
    for name in results:
        if not isinstance(name, str) or name in _RESERVED:
            raise ModelError(
                f"A step can't name a result {name!r}. Use a string other than {checks.listed(_RESERVED)}."
            )
