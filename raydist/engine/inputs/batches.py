"""How a batch is cut, in the graph, out of rows that were packed on the host."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import keras
import tensorflow as tf

from raydist.data.schema import Column, Cut, Shard, Slices
from raydist.engine.comm.communicator import on_host
from raydist.engine.types import Array, KerasBatch, Nest, Tensor


class BatchLocation(NamedTuple):
    """Where a batch lies in packed rows: which stored batch, and which of the rows."""

    element: Tensor
    start: Tensor
    stop: Tensor


class Rows(NamedTuple):
    """Each local replica's packed rows, and `Slices`. Within a step, those have lost their first axis."""

    packed: list[Nest]
    elements: Tensor
    starts: Tensor
    sizes: Tensor
    firsts: Tensor
    totals: Tensor


class BatchReader(Protocol):
    """What cuts batches out of rows that were packed to fit `signature`.

    Attributes:
        suits_device: For each tensor of the signature, whether it is cut on the replica's device.
        cuts: If its batches are a dataset's elements, how each of their tensors is divided.
    """

    signature: Nest = None
    cuts: Sequence[Cut] = ()
    suits_device: Sequence[bool] = ()

    def batch(self, packed: Nest, span: BatchLocation) -> KerasBatch: ...

    def element(self, packed: Nest, span: BatchLocation) -> Nest:
        """The batch in the form that a model's own step gets as `data`."""
        return keras.utils.pack_x_y_sample_weight(*self.batch(packed, span))

    def features(self, packed: Nest, span: BatchLocation) -> Nest:
        """What a custom step sees as `batch.features`."""
        return self.batch(packed, span)[0]

    def require_inputs(self) -> None:
        """Says why there are no inputs, if there are none."""
        return


class ShardReader(BatchReader):
    """A `BatchReader` that also packs the rows, for the shards of one schema.

    Attributes:
        columns: The features that the model uses, if they come from columns.
    """

    columns: tuple[Column, ...] = ()

    @abc.abstractmethod
    def pack(self, shard: Shard, notes: set[str]) -> list[Nest]:
        """Returns arrays that fit `signature`, and adds to `notes` what the user should be warned of."""

    def check(self, example: Shard) -> None:
        """Raises if the first rows don't suit the model."""


class ReadyBatch(BatchReader):
    """A reader of a batch that is cut already: `packed` is the batch and its features."""

    def __init__(self, source: BatchReader | None = None) -> None:
        self._source = source

    def batch(self, packed: tuple[KerasBatch, Nest], span: BatchLocation) -> KerasBatch:
        return packed[0]

    def features(self, packed: tuple[KerasBatch, Nest], span: BatchLocation) -> Nest:
        return packed[1]

    def require_inputs(self) -> None:
        if self._source:
            self._source.require_inputs()


class HostReader(BatchReader):
    """A reader of rows that are still on the host, so that only each batch is copied to the device."""

    def __init__(self, source: BatchReader) -> None:
        self._source = source
        self.cuts = source.cuts

    def batch(self, packed: Nest, span: BatchLocation) -> KerasBatch:
        with on_host():
            return self._source.batch(packed, span)

    def element(self, packed: Nest, span: BatchLocation) -> Nest:
        with on_host():
            return self._source.element(packed, span)

    def features(self, packed: Nest, span: BatchLocation) -> Nest:
        with on_host():
            return self._source.features(packed, span)

    def require_inputs(self) -> None:
        self._source.require_inputs()


def suits_device(dtype: tf.DType | str) -> bool:
    """TensorFlow keeps text and int32 on the host, even for a GPU."""
    return tf.as_dtype(dtype) not in (tf.string, tf.int32)


def cutting(*, on_device: bool) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if on_device else on_host()


def whole_batches(slices: Slices) -> tuple[Array, Array, Array]:
    """The fields of each step's `BatchLocation`, where one replica takes all of its rows at once."""
    starts = slices.starts.ravel()
    return slices.elements.ravel(), starts, starts + slices.totals


def rows_in(element: Nest) -> Tensor:
    """Returns the length of the first tensor that has an axis."""
    first = next(x for x in tf.nest.flatten(element) if x is not None and x.shape.rank != 0)
    rows = first.nrows() if isinstance(first, tf.RaggedTensor) else tf.shape(first)[0]
    return tf.cast(rows, tf.int64)


def map_present(fn: Callable[[Tensor], Tensor], nest: Nest) -> Nest:
    """Labels and weights may be `None`, and stay so."""
    return tf.nest.map_structure(lambda leaf: None if leaf is None else fn(leaf), nest)


def rows_of(element: Nest, start: Tensor, stop: Tensor) -> Nest:
    """Some rows of a dataset's element."""

    def rows(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, tf.SparseTensor):
            return tensor[start:stop]
        first, size = (tf.cast([bound], tf.int64) for bound in (start, stop - start))
        inner = tensor.dense_shape[1:]
        corner = tf.concat([first, inner * 0], 0)
        shape = tf.concat([size, inner], 0)
        sliced = tf.sparse.slice(tensor, corner, shape)
        sliced.set_shape([None, *tensor.shape[1:]])
        return sliced

    return map_present(rows, element)


def unpacked(element: Nest) -> KerasBatch:
    """A longer tuple is for a model's own step, and counts as inputs."""
    if not isinstance(element, tuple) or len(element) > 3:
        return element, None, None
    inputs, labels, weights = keras.utils.unpack_x_y_sample_weight(element)
    return inputs, labels, weights
