"""The reader of batches of nested tensors, which are stored end to end so that one loop takes many."""

import tensorflow as tf

from raydist.data import columns as cols
from raydist.data.schema import Cut, Nesting, Shard
from raydist.engine.comm.communicator import on_host
from raydist.engine.inputs.batches import (
    BatchLocation,
    ShardReader,
    cutting_scope,
    map_present,
    rows_of,
    suits_device,
    unpacked,
)
from raydist.engine.types import KerasBatch, Nest, Tensor

# Stored with a tensor whose length is not the batch's: the worker's first row, the batch's number
# of rows, and that length.
_SHARE_POSITION = tf.TensorSpec((3,), tf.int64)


class Elements(ShardReader):
    """Reads batches of nested tensors, which are stored end to end so that one loop takes many.

    Each dense tensor is packed as all batches' flat values, their offsets and their shapes. Stored
    batch 0 is a dummy row, for a replica that has no rows.
    """

    def __init__(self, nesting: Nesting) -> None:
        self._spec = nesting.spec
        self.cuts = nesting.cuts
        specs = [each for each in tf.nest.flatten(self._spec) if each is not None]
        stored = []
        for spec, cut in zip(specs, self.cuts, strict=True):
            stored += [(leaf, _is_cut_on_device(spec)) for leaf in leaves_of(spec)]
            if cut == "share":
                stored.append((_SHARE_POSITION, False))
        offsets = tf.TensorSpec((None,), tf.int64)
        self.signature = [
            (
                tf.TensorSpec((None,), x.dtype),
                offsets,
                tf.TensorSpec((None, x.shape.rank), tf.int64),
            )
            for x, _ in stored
        ]
        self.suits_device = [each for _, suits in stored for each in (suits, False, False)]

    def pack(self, shard: Shard, notes: set[str]) -> list[Nest]:
        columns = {name: cols.as_ragged(column) for name, column in shard.columns.items()}
        return [(each.values, each.offsets, shard.shapes[name]) for name, each in columns.items()]

    def element(self, packed: Nest, span: BatchLocation) -> Nest:
        at = span.element
        stored = iter(packed)
        cuts = iter(self.cuts)

        def whole(leaf: tf.TensorSpec) -> Tensor:
            values, offsets, shapes = next(stored)
            with on_host():
                # Indexing would make several times as many ops.
                start, stop = tf.split(tf.gather(offsets, at + tf.constant([0, 1])), 2)
                shape = tf.gather(shapes, at)
            tensor = tf.reshape(tf.strided_slice(values, start, stop), shape)
            # `ensure_shape` has no GPU kernel for some types, such as an image's.
            tensor.set_shape(leaf.shape)
            return tensor

        def bounds(cut: Cut) -> tuple[Tensor, Tensor]:
            if cut == "rows":
                return span.start, span.stop
            with on_host():
                first, total, length = tf.unstack(whole(_SHARE_POSITION))
                rows = first + tf.cast([0, span.start, span.stop], tf.int64)
                base, start, stop = tf.unstack(tf.cast(share_of(rows, total, length), tf.int32))
                return start - base, stop - base

        def part(spec: tf.TypeSpec) -> Tensor:
            with cutting_scope(on_device=_is_cut_on_device(spec)):
                leaves = list(map(whole, leaves_of(spec)))
                cut = next(cuts)
                batch = tf.nest.pack_sequence_as(spec, leaves, expand_composites=True)
                return batch if cut == "whole" else rows_of(batch, *bounds(cut))

        return map_present(part, self._spec)

    def batch(self, packed: Nest, span: BatchLocation) -> KerasBatch:
        return unpacked(self.element(packed, span))


def share_of(row: Tensor, rows: Tensor, length: Tensor) -> Tensor:
    """Scales a row's index in a batch of `rows` to a tensor of `length`, rounding up."""
    return -(-row * length // rows)


def _is_cut_on_device(spec: tf.TypeSpec) -> bool:
    """Returns whether a GPU can cut this tensor. The host must read ragged or sparse indices."""
    return isinstance(spec, tf.TensorSpec) and suits_device(spec.dtype)


def leaves_of(element: Nest) -> list[Tensor]:
    """Returns an element's dense tensors, or their specs. A ragged or sparse one has several."""
    return [leaf for leaf in tf.nest.flatten(element, expand_composites=True) if leaf is not None]
