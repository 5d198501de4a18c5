"""Counts the tokens that a `TextVectorization` makes of some rows, with the layer's own code."""

import dataclasses
from collections.abc import Sequence

import pyarrow as pa
import tensorflow as tf

from raydist.data import columns as cols
from raydist.data.columns import Columns, Ragged, Values
from raydist.data.statistics.counters import row_ids, side_by_side
from raydist.data.statistics.summaries import TokenCounts
from raydist.engine.compat import preprocessing_compat
from raydist.engine.types import Layer, Tensor


@dataclasses.dataclass(frozen=True)
class TextCounter:
    """Counts the tokens in these columns, and with `by_row` the rows that have each.

    With `as_matrix`, single texts reach the layer with shape (rows, 1).
    """

    layer: Layer
    names: Sequence[str]
    by_row: bool
    as_matrix: bool

    def __call__(self, columns: Columns, first: int) -> TokenCounts:
        values = side_by_side(cols.unpacked({x: columns[x] for x in self.names}), self.names, first)
        with tf.device("CPU:0"):
            tokens = as_lists(preprocessing_compat.tokens(self.layer, self._as_tensor(values)))
            distinct, indices = tf.unique(tf.reshape(tokens.values, [-1]), tf.int64)
        lists = Ragged(indices.numpy().reshape(tokens.values.shape), tokens.row_splits.numpy())
        rows = row_ids(lists) if self.by_row else None
        found = pa.array(distinct.numpy(), pa.large_binary())
        return TokenCounts.of(found, lists.values.ravel(), rows, len(lists))

    def _as_tensor(self, values: Values) -> Tensor:
        texts = tf.constant(cols.flat(values), tf.string)
        if isinstance(values, Ragged):
            return tf.RaggedTensor.from_row_splits(texts, values.offsets)
        return texts[:, None] if self.as_matrix and texts.shape.rank == 1 else texts


def as_lists(tensor: Tensor) -> tf.RaggedTensor:
    """Returns any batch as a ragged tensor in which only the first axis of a row varies."""
    if isinstance(tensor, tf.SparseTensor):
        rows = tensor.indices[:, 0]
        return tf.RaggedTensor.from_value_rowids(tensor.values, rows, tensor.dense_shape[0])
    if not isinstance(tensor, tf.RaggedTensor):
        rows = len(tensor)
        values = tf.reshape(tensor, [-1])
        return tf.RaggedTensor.from_uniform_row_length(values, len(values) // max(rows, 1), rows)
    return tensor.merge_dims(1, tensor.ragged_rank) if tensor.ragged_rank > 1 else tensor
