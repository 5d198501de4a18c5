"""A batch as a list of dense tensors, which is how a traced step takes it.

The first has the batch's rows and no values. A ragged tensor is its row lengths and its values. A
sparse one is an empty tensor that has its shape, its indices and its values.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from raydist.data.schema import Cut
from raydist.engine.inputs.batches import (
    BatchLocation,
    BatchReader,
    ShardReader,
    map_present,
    unpacked,
)
from raydist.engine.partition.partition import Operand
from raydist.engine.step.program import ROWS, BatchForm
from raydist.engine.types import KerasBatch, Nest, Tensor
from raydist.errors import InputError


def form_of(reader: ShardReader, *, with_features: bool) -> BatchForm:
    """Returns the form of all the reader's batches, in which the rows are left open."""
    found = []
    is_element = bool(reader.cuts)

    def trace(packed: Nest, at: Tensor, stop: Tensor) -> None:
        batch = read(reader, packed, BatchLocation(at, at, stop), with_features=with_features)
        found.append(map_present(tf.type_spec_from_value, batch))

    bound = tf.TensorSpec((), tf.int32)
    tf.function(trace, autograph=False).get_concrete_function(reader.signature, bound, bound)
    spec = found[0]
    operands = [Operand((ROWS,), "rows")]
    no_inputs = ""
    leaves = _present(spec)
    by_rows: list[Cut] = ["rows"] * len(leaves)
    for leaf, cut in zip(leaves, reader.cuts or by_rows, strict=True):
        for own, inner, _ in _dense_specs(leaf, cut):
            first = {"rows": [ROWS], "share": [f"length {len(operands)}"], "whole": []}[own]
            operands.append(Operand((*first, *inner), own))
    try:
        reader.require_inputs()
    except InputError as error:
        no_inputs = str(error)
    return BatchForm(repr(spec), spec, is_element, tuple(operands), no_inputs)


def read(reader: BatchReader, packed: Nest, span: BatchLocation, *, with_features: bool) -> Nest:
    """Returns what a form's `spec` describes."""
    if reader.cuts:
        return reader.element(packed, span), None
    return reader.batch(packed, span), reader.features(packed, span) if with_features else None


def with_rows(form: BatchForm, rows: int) -> BatchForm:
    """Returns the form of the batches that have so many rows."""
    operands = [
        Operand((rows, *each.shape[1:]), "rows") if each.cut == "rows" else each
        for each in form.operands
    ]
    return dataclasses.replace(form, operands=tuple(operands))


def with_shapes(form: BatchForm, shapes: Sequence[Sequence[int]]) -> BatchForm:
    """Returns the form of the batches whose dense tensors have these shapes.

    A part with a length of its own is given whole, since a number can't say how it is cut.
    """
    operands = list(with_rows(form, shapes[0][0]).operands)
    for leaf, at in places(form):
        if isinstance(leaf, tf.TensorSpec):
            cut = operands[at].cut
            operands[at] = Operand(tuple(shapes[at]), "whole" if cut == "share" else cut)
    return dataclasses.replace(form, operands=tuple(operands))


def signature(form: BatchForm) -> list[tf.TensorSpec]:
    dtypes = [each for leaf in _present(form.spec) for _, _, each in _dense_specs(leaf, "rows")]
    return [
        tf.TensorSpec([size if isinstance(size, int) else None for size in operand.shape], dtype)
        for operand, dtype in zip(form.operands, [tf.bool, *dtypes], strict=True)
    ]


def places(form: BatchForm) -> Iterator[tuple[tf.TypeSpec, int]]:
    """Yields the spec of each part of a batch, and the number of its first dense tensor."""
    at = 1
    for leaf in _present(form.spec):
        yield leaf, at
        at += len(_dense_specs(leaf, "rows"))


def _present(nest: Nest) -> list[Nest]:
    return [leaf for leaf in tf.nest.flatten(nest) if leaf is not None]


def _dense_specs(leaf: tf.TypeSpec, cut: Cut) -> list[tuple[Cut, list[int | None], tf.DType]]:
    """Returns each dense tensor's cut, the sizes of its other axes, and its type."""
    inner = leaf.shape.as_list()[1:]
    if isinstance(leaf, tf.RaggedTensorSpec):
        share: Cut = "share"
        cuts = [cut, *[share] * (leaf.ragged_rank - 1)]
        values = share, inner[leaf.ragged_rank :], leaf.dtype
        return [*((each, [], leaf.row_splits_dtype) for each in cuts), values]
    if isinstance(leaf, tf.SparseTensorSpec):
        shaped = cut, [0, *(size for size in inner if size is None)], tf.bool
        return [shaped, ("share", [len(inner) + 1], tf.int64), ("share", [], leaf.dtype)]
    return [(cut, inner, leaf.dtype)]


def flatten(batch: Nest, rows: Tensor) -> list[Tensor]:
    found = [tf.zeros([rows], tf.bool)]
    for leaf in _present(batch):
        if isinstance(leaf, tf.RaggedTensor):
            found += [*leaf.nested_row_lengths(), leaf.flat_values]
        elif isinstance(leaf, tf.SparseTensor):
            first, *inner = tf.unstack(leaf.dense_shape, leaf.shape.rank)
            sizes = [n for n, fixed in zip(inner, leaf.shape[1:], strict=True) if fixed is None]
            found += [tf.fill([first, 0, *sizes], False), leaf.indices, leaf.values]
        else:
            found.append(leaf)
    return found


class Given(BatchReader):
    """A reader of the one batch that these dense tensors make up."""

    def __init__(self, form: BatchForm, tensors: Sequence[Tensor]) -> None:
        self._form = form
        pending = iter(tensors[1:])
        self.rows = tensors[0].shape[0] or tf.shape(tensors[0])[0]
        self._given, self._features = map_present(lambda leaf: _joined(leaf, pending), form.spec)

    def batch(self, packed: Nest, span: BatchLocation) -> KerasBatch:
        return unpacked(self._given) if self._form.is_element else self._given

    def element(self, packed: Nest, span: BatchLocation) -> Nest:
        is_element = self._form.is_element
        return self._given if is_element else keras.utils.pack_x_y_sample_weight(*self._given)

    def features(self, packed: Nest, span: BatchLocation) -> Nest:
        return self.batch(packed, span)[0] if self._form.is_element else self._features

    def require_inputs(self) -> None:
        if self._form.no_inputs:
            raise InputError(self._form.no_inputs)


def _joined(leaf: tf.TypeSpec, tensors: Iterator[Tensor]) -> Tensor:
    inner = leaf.shape.as_list()[1:]
    if isinstance(leaf, tf.RaggedTensorSpec):
        lengths = [next(tensors) for _ in range(leaf.ragged_rank)]
        made = next(tensors)
        for each, size in reversed(list(zip(lengths, inner, strict=False))):
            if size is None:
                made = tf.RaggedTensor.from_row_lengths(made, each, validate=False)
            else:
                size = tf.constant(size, each.dtype)
                rows = tf.size(each, each.dtype)
                made = tf.RaggedTensor.from_uniform_row_length(made, size, rows, validate=False)
        return made
    if isinstance(leaf, tf.SparseTensorSpec):
        shaped = next(tensors)
        first, _, *open_sizes = tf.unstack(tf.shape(shaped, tf.int64))
        sizes = [open_sizes.pop(0) if size is None else size for size in inner]
        return tf.SparseTensor(next(tensors), next(tensors), tf.stack([first, *sizes]))
    return next(tensors)
