"""The `batch` that users' steps are given."""

from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from raydist.engine.step.loss import by_row

if TYPE_CHECKING:
    from raydist.engine.step.microbatches import Reader


class Batch:
    """One replica's rows of a step. A replica with no rows is given one of padding.

    Attributes:
        labels: `None` if the input has none.
        global_size: The real rows over all replicas, as a float to divide by.
        step: The steps done before this one. In an evaluation, its batches done.
        training: Whether this is a step of training.
        parts: The inputs, labels and weights as Keras's own step takes them.
    """

    def __init__(
        self,
        reader: "Reader",
        where: tuple[Any, ...],
        size: Any,
        total: Any,
        step: Any,
        *,
        training: bool,
    ) -> None:
        self._reader, self._where, self._size = reader, where, size
        self.parts = reader.batch(*where)
        self.labels = self.parts[1]
        self.global_size = tf.cast(total, keras.config.floatx())
        self.step = step
        self.training = training
        self.weights_were_read = False

    @property
    def features(self) -> Any:
        """A dict by column. From an `input_fn`, the features as it yields them."""
        return self._reader.features(*self._where)

    @property
    def inputs(self) -> Any:
        """As the model takes them."""
        self._reader.require_inputs()
        return self.parts[0]

    @property
    def weights(self) -> Any:
        """Never `None`, and 0 on padding. If outputs have weights of their own, one for each."""
        self.weights_were_read = True
        floatx, (*_, start, stop) = keras.config.floatx(), self._where
        is_real = tf.cast(tf.range(stop - start) < self._size, floatx)

        def filled(weights: Any) -> Any:
            return is_real if weights is None else by_row(is_real, tf.cast(weights, floatx))

        return tf.nest.map_structure(filled, self.parts[2])
