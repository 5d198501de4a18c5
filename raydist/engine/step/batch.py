"""The `batch` that users' steps are given."""

import functools

import keras
import tensorflow as tf

from raydist.engine.inputs.batches import BatchLocation, BatchReader
from raydist.engine.types import Nest, Tensor


class Batch:
    """The rows of a step: the global batch, or one replica's rows if the step runs on each.

    A replica with no rows is given one of padding. `size` says how many are real, unless all are.

    Attributes:
        labels: `None` if the input has none.
        global_size: The real rows over all replicas, as a float to divide by.
        first_row: Where this replica's rows begin in the global batch, and so in what `gather` gives.
        step: The steps done before this one. In an evaluation, its batches done.
        training: Whether this is a step of training.
        tensors: The inputs, labels and weights as Keras's own step takes them.
    """

    def __init__(
        self,
        reader: BatchReader,
        packed: Nest,
        span: BatchLocation,
        size: Tensor | None,
        total: Tensor,
        first_row: Tensor,
        step: Tensor,
        training: bool,
    ) -> None:
        self._reader = reader
        self._packed = packed
        self._span = span
        self._size = size
        self.tensors = reader.batch(packed, span)
        self.labels = self.tensors[1]
        self.global_size = tf.cast(total, keras.config.floatx())
        self.first_row = first_row
        self.step = step
        self.training = training
        self.weights_were_read = False

    @property
    def features(self) -> Nest:
        """A dict by column. From an `input_fn`, the features as it yields them."""
        return self._reader.features(self._packed, self._span)

    @functools.cached_property
    def element(self) -> Nest:
        """What a model's own step gets as its `data`."""
        self._reader.require_inputs()
        return self._reader.element(self._packed, self._span)

    @property
    def inputs(self) -> Nest:
        """As the model takes them."""
        self._reader.require_inputs()
        return self.tensors[0]

    @property
    def weights(self) -> Nest:
        """Never `None`, and 0 on padding. If outputs have weights of their own, one for each."""
        self.weights_were_read = True
        floatx = keras.config.floatx()
        (_, start, stop) = self._span
        if self._size is None:
            is_real = tf.ones([stop], floatx)
        else:
            is_real = tf.cast(tf.range(stop - start) < self._size, floatx)

        def filled(weights: Tensor | None) -> Tensor:
            if weights is None:
                return is_real
            return is_real[(..., *[None] * (weights.shape.rank - 1))] * tf.cast(weights, floatx)

        return tf.nest.map_structure(filled, self.tensors[2])
