"""Reads the features of an `input_fn`, without its labels, and lays out predicted columns."""

from collections.abc import Hashable, Iterator, Mapping, Sequence

import tensorflow as tf

from raydist.engine.inputs.blocks import Block, BlockReader
from raydist.engine.inputs.epochs import first_epoch
from raydist.engine.types import Array, Nest, Tensor
from raydist.errors import ModelError
from raydist.messages import InputFn

_BLOCK_SECS = 0.5


def blocks_of(
    source: InputFn, keep: Sequence[str]
) -> Iterator[tuple[Block, dict[Hashable, Array]]]:
    """Yields the features in blocks, each with its rows of the features that `keep` names."""
    kept: list[dict[str, Nest]] = []

    def features_of(element: Nest) -> Nest:
        features = element[0] if isinstance(element, tuple) else element
        if keep and not (isinstance(features, Mapping) and set(keep) <= set(features)):
            raise ModelError(
                "To keep columns, the input_fn must yield a dict of features that has them."
            )
        kept.append({name: features[name] for name in keep})
        return (features,)

    reader = BlockReader()
    reader.begin(map(features_of, first_epoch(source)))
    while True:
        block = reader.read(seconds=_BLOCK_SECS)
        own = [kept.pop(0) for _ in block.rows]
        joined = {name: _joined([each[name] for each in own]) for name in keep}
        yield block, {name: each.numpy() for name, each in flat_columns(joined).items()}
        if block.is_last:
            return


def flat_columns(columns: Mapping[str, Tensor]) -> dict[Hashable, Tensor]:
    """Returns columns as dense tensors, whose rows can be joined from one batch to the next.

    A ragged one becomes its values, and under `(name, depth)` the row lengths of each depth.
    """
    found: dict[Hashable, Tensor] = {}
    for name, column in columns.items():
        values = tf.sparse.to_dense(column) if isinstance(column, tf.SparseTensor) else column
        if isinstance(values, tf.RaggedTensor):
            found |= {(name, at): x for at, x in enumerate(values.nested_row_lengths())}
            values = values.flat_values
        values = tf.convert_to_tensor(values)
        if values.shape.rank == 0:
            raise ModelError(f"The column {name!r} is a scalar, but needs a value for each row.")
        # Arrow has no such type.
        found[name] = tf.cast(values, tf.float32) if values.dtype == tf.bfloat16 else values
    return found


def _joined(batches: Sequence[Nest]) -> Nest:
    """Joins a feature's batches, as a ragged tensor if they were padded to different lengths."""
    if len({tuple(each.shape[1:]) for each in batches}) > 1:
        batches = list(map(tf.RaggedTensor.from_tensor, batches))
    return tf.concat(batches, 0)
