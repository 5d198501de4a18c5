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


def may_pay(comm: Communicator, cut: ShardLayout) -> bool:
    """For a weight that travels alone. All replicas give one answer, though their graphs may differ."""
    is_shared = len(set(cut.bounds)) == len(cut.bounds)
    is_large_matrix = len(cut.shape) == 2 and cut.bounds[-1] >= _LEAST_VALUES
    # A GPU would have to wait for the host to choose the way.
    is_ring = isinstance(comm, RingCommunicator)
    return is_ring and is_shared and is_large_matrix and not tf.executing_eagerly()


class FactoredGradient:
    """One replica's gradient of a matrix, which its graph may show to be `left.T @ right`.

    Attributes:
        offer: The factors side by side, or no rows unless those take fewer bytes than the gradient.
    """

    def __init__(self, gradient: Tensor, cut: ShardLayout, gradient_dtype: str | None) -> None:
        self._gradient = gradient
        self._cut = cut
        self._factors = _factors_of(gradient)
        self.offer = self._offer(gradient_dtype)

    def _offer(self, gradient_dtype: str | None) -> Tensor:
        dtype = self._gradient.dtype
        width = sum(self._cut.shape)
        if not self._factors:
            with tf.control_dependencies([self._gradient]):
                return tf.identity(tf.zeros((0, width), dtype))
        sent_size = 2 if gradient_dtype and dtype == tf.float32 else dtype.size
        own_bytes = self._cut.bounds[-1] * sent_size // (len(self._cut.bounds) - 1)
        rows = tf.shape(self._factors[0])[0]
        rows = tf.where(rows < own_bytes // (width * dtype.size), rows, 0)
        return tf.ensure_shape(tf.concat([each[:rows] for each in self._factors], 1), (None, width))

    def own_part(self, offers: Tensor, reduce_scatter: Callable[[Tensor], Tensor]) -> Tensor:
        """Of the sum over replicas: from the rows that all have offered, or with none the usual way."""
        if not (factors := self._factors):
            return reduce_scatter(self._gradient)
        (height, width), span = self._cut.shape, self._cut.span(current.id)

        def from_offers() -> Tensor:
            first, last = span.start // width, -(-span.stop // width)
            rows = tf.matmul(offers[:, first:last], offers[:, height:], transpose_a=True)
            return tf.reshape(rows, [-1])[span.start - first * width :][: len(span)]

        def multiplied() -> Tensor:
            return tf.matmul(*factors, transpose_a=True)

        # A replica that offers no rows will need the product, so it computes that before the gather.
        is_needed = tf.size(self.offer) == 0
        early = tf.cond(is_needed, multiplied, lambda: tf.zeros((0, width), offers.dtype))

        def from_gradient() -> Tensor:
            product = tf.cond(is_needed, lambda: early, multiplied)
            return reduce_scatter(tf.ensure_shape(product, (height, width)))

        return tf.cond(tf.size(offers) > 0, from_offers, from_gradient)


def _factors_of(gradient: Tensor) -> list[Tensor]:
    """None, if the graph has another use for their product."""
    if not tf.is_symbolic_tensor(gradient) or gradient.consumers():
        return []
    op = gradient.op
    while op.type in ("Identity", "EnsureShape"):
        op = op.inputs[0].op
    if op.type != "MatMul" or not op.get_attr("transpose_a") or op.get_attr("transpose_b"):
        return []
    return list(op.inputs)
