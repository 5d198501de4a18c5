"""Sends a large dense layer's inputs and output gradients, where they are smaller than its gradient.

That gradient is their product, summed over rows. So a replica that has all replicas' rows computes
its own shard of the sum at once, with as much arithmetic as its own whole gradient would take.
"""

from collections.abc import Callable

import tensorflow as tf

from raydist.engine.comm.communicator import Communicator, RingCommunicator, current
from raydist.engine.sharding.layout import ShardLayout
from raydist.engine.types import Tensor

# For a smaller gradient, asking the others for their number of rows costs more than it can save.
_LEAST_VALUES = 1 << 18


def may_pay(comm: Communicator, layout: ShardLayout) -> bool:
    """Returns whether sending factors may save time, for a weight that has a bucket to itself.

    All replicas give one answer, though their graphs may differ.
    """
    all_have_values = len(set(layout.bounds)) == len(layout.bounds)
    is_large_matrix = len(layout.shape) == 2 and layout.bounds[-1] >= _LEAST_VALUES
    # A GPU would have to wait for the host to choose between factors and gradient.
    is_ring = isinstance(comm, RingCommunicator)
    return is_ring and all_have_values and is_large_matrix and not tf.executing_eagerly()


class FactoredGradient:
    """Holds one replica's gradient of a matrix, which its graph may show to be `left.T @ right`.

    Attributes:
        payload: The factors side by side, or no rows unless sending them saves bytes.
    """

    def __init__(self, gradient: Tensor, layout: ShardLayout, gradient_dtype: str | None) -> None:
        self._gradient = gradient
        self._layout = layout
        self._factors = _factors_of(gradient)
        self.payload = self._payload(gradient_dtype)

    def _payload(self, gradient_dtype: str | None) -> Tensor:
        dtype = self._gradient.dtype
        width = sum(self._layout.shape)
        if not self._factors:
            with tf.control_dependencies([self._gradient]):
                return tf.identity(tf.zeros((0, width), dtype))
        sent_size = 2 if gradient_dtype and dtype == tf.float32 else dtype.size
        own_bytes = self._layout.bounds[-1] * sent_size // (len(self._layout.bounds) - 1)
        rows = tf.shape(self._factors[0])[0]
        rows = tf.where(rows < own_bytes // (width * dtype.size), rows, 0)
        return tf.ensure_shape(tf.concat([each[:rows] for each in self._factors], 1), (None, width))

    def own_part(self, gathered: Tensor, reduce_scatter: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns this replica's shard of the gradient's sum over replicas.

        It is computed from all replicas' factors, which are `gathered`. If that has no rows, the
        whole gradient goes through `reduce_scatter`.
        """
        if not (factors := self._factors):
            return reduce_scatter(self._gradient)
        height, width = self._layout.shape
        span = self._layout.span(current.id)

        def from_factors() -> Tensor:
            first = span.start // width
            last = -(-span.stop // width)
            rows = tf.matmul(gathered[:, first:last], gathered[:, height:], transpose_a=True)
            return tf.reshape(rows, [-1])[span.start - first * width :][: len(span)]

        def multiplied() -> Tensor:
            return tf.matmul(*factors, transpose_a=True)

        # A replica that sends no rows will need the product, so it computes that before the gather.
        is_needed = tf.size(self.payload) == 0
        early = tf.cond(is_needed, multiplied, lambda: tf.zeros((0, width), gathered.dtype))

        def from_gradient() -> Tensor:
            product = tf.cond(is_needed, lambda: early, multiplied)
            return reduce_scatter(tf.ensure_shape(product, (height, width)))

        return tf.cond(tf.size(gathered) > 0, from_factors, from_gradient)


def _factors_of(gradient: Tensor) -> list[Tensor]:
    """Returns a gradient's two factors, or none if it is no such product or has other uses."""
    if not tf.is_symbolic_tensor(gradient) or gradient.consumers():
        return []
    op = gradient.op
    while op.type in ("Identity", "EnsureShape"):
        op = op.inputs[0].op
    if op.type != "MatMul" or not op.get_attr("transpose_a") or op.get_attr("transpose_b"):
        return []
    return list(op.inputs)
