"""Batches of any shapes, stored end to end so that one loop steps through many."""

import tensorflow as tf

from raydist.engine.inputs.batches import BatchReader, Span, rows_of, unpacked
from raydist.engine.types import KerasBatch, Nest, Tensor


class Elements(BatchReader):
    """The reader of a dataset's elements. Stored batch 0 is the stand-in for a replica with none.

    For each of `leaves` it holds all batches' values, flat, their offsets, and their shapes.
    """

    def __init__(self, spec: Nest) -> None:
        self.spec, self.leaves = spec, leaves_of(spec)
        offsets = tf.TensorSpec((None,), tf.int64)
        self.signature = [
            (
                tf.TensorSpec((None,), x.dtype),
                offsets,
                tf.TensorSpec((None, x.shape.rank), tf.int64),
            )
            for x in self.leaves
        ]

    def element(self, packed: Nest, span: Span) -> Nest:
        at, leaves = span.element, []
        for leaf, (values, offsets, shapes) in zip(self.leaves, packed, strict=True):
            stored = tf.reshape(values[offsets[at] : offsets[at + 1]], shapes[at])
            leaves.append(tf.ensure_shape(stored, leaf.shape))
        return rows_of(self.assembled(leaves), span.start, span.stop)

    def batch(self, packed: Nest, span: Span) -> KerasBatch:
        return unpacked(self.element(packed, span))

    def assembled(self, leaves: list[Tensor]) -> Nest:
        given = iter(leaves)
        flat = tf.nest.flatten(self.spec, expand_composites=True)
        filled = [None if leaf is None else next(given) for leaf in flat]
        return tf.nest.pack_sequence_as(self.spec, filled, expand_composites=True)


def leaves_of(element: Nest) -> list[Tensor]:
    """Dense tensors, or their specs, of which a ragged or sparse one has several."""
    return [leaf for leaf in tf.nest.flatten(element, expand_composites=True) if leaf is not None]
