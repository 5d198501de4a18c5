"""Holds every private name of the way in which Keras 2 reads the data of `fit` and its like."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from raydist.engine.compat import keras2_compat
from raydist.engine.compat.keras2_compat import Keras2Object
from raydist.engine.compat.patching import put
from raydist.engine.types import Array, Dataset, Nest

# The job decides how many passes there are, and may need more than the call's `epochs`.
_ENDLESS = 2**40


def _adapters() -> Any:
    return keras2_compat.library().src.engine.data_adapter


def split_validation(arrays: Nest, validation_split: float) -> tuple[Nest, Nest]:
    """Returns the training and the validation arrays, split as Keras 2's `fit` splits them."""
    return tuple(_adapters().train_validation_split(arrays, validation_split))


@contextlib.contextmanager
def cached_for_validation(model: Keras2Object, reader: "Keras2Reader") -> Iterator[None]:
    """Has the model's `evaluate` read this validation data in the block, as it does within `fit`."""
    put(model, "_eval_data_handler", reader.handler_for_keras())
    try:
        yield
    finally:
        put(model, "_eval_data_handler", None)


class Keras2Reader:
    """Drives Keras 2's own `DataHandler`. It has the members of an `EpochReader`.

    Args:
        arguments: The handler's arguments that describe the data.
        epochs: The number of epochs to train, or `None` if each pass starts the data anew.

    Attributes:
        element_spec: The type of the batches, as Keras 2's step would get them.
        ran_out: Whether the data has had fewer batches than an epoch should.
    """

    def __init__(
        self, model: Keras2Object, arguments: Mapping[str, Any], epochs: int | None = None
    ) -> None:
        self.arguments = {"shuffle": False, "steps_per_epoch": None, **arguments}
        self._model = model
        self._is_training = epochs is not None
        with tf.device("CPU:0"):
            handler = self._build_handler(self.arguments, _ENDLESS if self._is_training else 1)
            adapter = handler._adapter
            self.element_spec: Nest = handler._dataset.element_spec
            self.batch_size: int | None = adapter.batch_size()
            self.steps: int | None = handler.inferred_steps
            self.given: Nest = self._tensors() if self.batch_size else None
            self.arrays = self._dense_arrays(adapter)
            if self.arrays is not None:
                handler = self._build_handler_of_orders()
            elif self.batch_size and epochs and (self.steps or 0) > adapter.get_size():
                # Arrays are one stream that has the rows `epochs` times, which can run out.
                handler._dataset = handler._dataset.take(adapter.get_size() * epochs)
        self.dataset: Dataset | None = handler._dataset if self.arrays is None else None
        self._handler = handler
        self._tell_end = handler._adapter.on_epoch_end
        put(handler._adapter, "on_epoch_end", lambda: None)
        self._for_keras: Any = None
        self._is_begun = False
        self._has_ended = False
        self._skips = False
        self.overran = False
        self.ran_out = False

    def reset(self) -> None:
        """Goes back to the start of the data."""
        self._handler._insufficient_data = False
        self._epochs = self._handler.enumerate_epochs()

    def begin(self) -> Iterator[Nest]:
        """Begins an epoch, and returns its batches, which another thread may read."""
        self.tell_end()
        self._is_begun = True
        self._skips = False
        self.overran = False
        _, iterator = next(self._epochs, (None, iter(())))
        return self._batches(iterator) if self.arrays is None else self._indices(iterator)

    def skip(self) -> None:
        """Makes this epoch yield no more batches, unless later epochs depend on reading them."""
        handler = self._handler
        self._skips = bool(handler._adapter.should_recreate_iterator() and handler.inferred_steps)

    def end(self) -> None:
        """Notes that the epoch has ended. Training data is told only after the callbacks."""
        self._has_ended |= self._is_begun
        self._is_begun = False
        if not self._is_training:
            self.tell_end()

    def tell_end(self) -> None:
        """Calls the data's `on_epoch_end`, if an epoch has ended since the last time."""
        if self._has_ended:
            self._has_ended = False
            self._tell_end()

    def handler_for_keras(self) -> Any:
        """Returns a handler of this data for Keras 2's own `evaluate`, always the same one."""
        if self._for_keras is None:
            self._for_keras = _adapters().DataHandler(
                model=self._model,
                steps_per_execution=self._model._steps_per_execution,
                **self.arguments,
            )
        return self._for_keras

    def _batches(self, iterator: Iterator[Nest]) -> Iterator[Nest]:
        handler = self._handler
        with handler.catch_stop_iteration():
            for _ in handler.steps():
                if self._skips:
                    return
                if (batch := next(iterator, None)) is None:
                    self.overran = True
                    raise StopIteration
                yield batch
        self.ran_out = handler._insufficient_data

    def _indices(self, orders: Iterator[tf.Tensor]) -> Iterator[Array]:
        assert self.batch_size
        order = np.asarray(next(orders))
        for start in range(0, len(order), self.batch_size):
            yield order[start : start + self.batch_size]

    def _build_handler(self, arguments: Mapping[str, Any], epochs: int) -> Any:
        return _adapters().DataHandler(
            model=self._model, epochs=epochs, distribute=False, **arguments
        )

    def _build_handler_of_orders(self) -> Any:
        """Returns a handler whose every batch is an epoch's order of the rows.

        Keras's pipeline for arrays takes longer per batch than a small step does.
        """
        rows = np.arange(len(tf.nest.flatten(self.arrays)[0]))
        arguments = {"x": rows, "batch_size": len(rows), "shuffle": self.arguments["shuffle"]}
        return self._build_handler(arguments, _ENDLESS if self._is_training else 1)

    def _tensors(self) -> Nest:
        given = tuple(map(self.arguments.get, ("x", "y", "sample_weight")))
        return _adapters().pack_x_y_sample_weight(*_adapters()._process_tensorlike(given))

    def _dense_arrays(self, adapter: Any) -> Nest:
        """Returns the data as NumPy arrays, if each batch is just some of their rows, or `None`."""
        given = self.arguments
        is_plain = (
            type(adapter) is _adapters().TensorLikeDataAdapter
            and adapter._shuffle != "batch"
            and self.steps == adapter.get_size()
            and not given.get("class_weight")
            and not tf.nest.is_nested(given.get("sample_weight"))
        )
        if not (is_plain and all(map(_has_numbers, tf.nest.flatten(self.given)))):
            return None
        self.given = tf.nest.map_structure(lambda x: np.ascontiguousarray(x.numpy()), self.given)
        return self.given


def _has_numbers(leaf: object) -> bool:
    return isinstance(leaf, tf.Tensor) and np.dtype(leaf.dtype.as_numpy_dtype).kind in "biuf"
