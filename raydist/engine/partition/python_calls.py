"""Holds a step's `tf.py_function` or `tf.numpy_function` in a form that can be sent."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from raydist.engine.types import Function, Nest, Tensor


class PythonCall:
    """Creates the op that calls a user's function. TensorFlow's own op has only a token for it.

    Args:
        function: The user's function.
        dtypes: Those of its outputs.
        takes_tensors: Whether it is a `tf.py_function`, and not a `tf.numpy_function`.
    """

    def __init__(
        self, function: Function, dtypes: Sequence[tf.DType], *, takes_tensors: bool
    ) -> None:
        self.function = function
        self._dtypes = list(dtypes)
        self._takes_tensors = takes_tensors
        self._has_gradient = False
        self._recorded: tuple[tf.GradientTape, Sequence[Tensor], Nest] | None = None

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if not self._takes_tensors:
            return _listed(tf.numpy_function(self.function, inputs, self._dtypes))
        function = self._record if self._has_gradient else self.function
        return _listed(tf.py_function(function, inputs, self._dtypes))

    def gradient(self, dtypes: Sequence[tf.DType]) -> Function:
        """Returns a function that creates the gradient's op, which uses the last call's tape."""
        self._has_gradient = True
        return functools.partial(self._differentiate, list(dtypes))

    def _record(self, *inputs: Tensor) -> Nest:
        with tf.GradientTape(persistent=True) as tape:
            tape.watch([each for each in inputs if each.dtype.is_floating or each.dtype.is_complex])
            returned = self.function(*inputs)
            listed = returned if isinstance(returned, list | tuple) else [returned]
            outputs = list(map(tf.convert_to_tensor, listed, self._dtypes))
        self._recorded = tape, inputs, outputs
        return outputs

    def _differentiate(self, dtypes: list[tf.DType], *upstream: Tensor) -> list[Tensor]:
        def backward(*upstream: Tensor) -> list[Tensor]:
            assert self._recorded
            tape, inputs, outputs = self._recorded
            found = zip(tape.gradient(outputs, inputs, list(upstream)), inputs, strict=True)
            return [tf.zeros_like(x) if each is None else each for each, x in found]

        return _listed(tf.py_function(backward, upstream, dtypes))


def _listed(made: Nest) -> list[Tensor]:
    """Returns an op's outputs as a list. With none, TensorFlow gives the op itself or `None`."""
    return made if isinstance(made, list) else []
