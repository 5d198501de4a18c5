"""Defines the `batch` that users' steps are given."""

import functools

import keras
import tensorflow as tf

from raydist.engine.inputs.batches import BatchLocation, BatchReader
from raydist.engine.types import Nest, Tensor


class Batch:
    """Holds a step's rows: the global batch, or one replica's rows in a step on each replica.

    A replica with no rows is given one row of padding. `size` is the number of real rows, or `None`
    if all are real.

    Attributes:
        labels: The labels, or `None` if the input has none.
        global_size: The number of real rows over all replicas, as a float to divide by.
        first_row: Where this replica's rows begin in the global batch, and so in `gather`'s result.
        step: The number of steps done before this one. In an evaluation, the number of its batches
            done.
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
        """Returns the features as a dict by column, or as an `input_fn` yields them."""
        return self._reader.features(self._packed, self._span)

    @functools.cached_property
    def element(self) -> Nest:
        """Returns the `data` argument of a model's own `train_step` or `test_step`."""
        self._reader.require_inputs()
        return self._reader.element(self._packed, self._span)

    @property
    def inputs(self) -> Nest:
        """Returns the features in the structure that the model takes."""
        self._reader.require_inputs()
        return self.tensors[0]

    @property
    def weights(self) -> Nest:
        """Returns the sample weights, or ones if there are none. Padding has weight 0.

        If the outputs have weights of their own, there is a tensor for each.
        """
        self.weights_were_read = True
        floatx = keras.config.floatx()
        _, start, stop = self._span
        if self._size is None:
            is_real = tf.ones([stop], floatx)
        else:
            is_real = tf.cast(tf.range(stop - start) < self._size, floatx)

        def filled(weights: Tensor | None) -> Tensor:
            if weights is None:
                return is_real
            new_axes = (None,) * (weights.shape.rank - 1)
            return is_real[(..., *new_axes)] * tf.cast(weights, floatx)

        return tf.nest.map_structure(filled, self.tensors[2])
