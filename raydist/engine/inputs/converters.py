"""Converts columns to the tensors that a model declares as its inputs and outputs.

A converter checks and packs columns on the host, and cuts batches out of them in the graph.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from raydist.data import columns as cols
from raydist.data.schema import STRING, Column, SchemaError, Shard
from raydist.engine.comm.communicator import on_host
from raydist.engine.inputs.batches import BatchLocation, cutting_scope, suits_device
from raydist.engine.types import Array, KerasModel, Nest, Tensor
from raydist.errors import InputError
from raydist.util import checks

DENSE = "dense"
PADDED = "padded"
RAGGED = "ragged"
PartialShape = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class FeatureConverter:
    """Makes one input, label or weight tensor out of one or more columns.

    Attributes:
        form: `DENSE`, or for lists of any length `PADDED` or `RAGGED`.
        shape: The shape of one row, as the model gets it. For padded lists it starts with the fixed
            width, or with `None` for the longest list of the global batch.
        length: The length that each list of a dense converter must have.
        required_by: The words by which an error says what requires that length or width.
    """

    columns: tuple[Column, ...]
    dtype: str
    form: str
    shape: PartialShape
    length: int | None = None
    required_by: str = ""

    @property
    def stored_dtype(self) -> str:
        """Returns the packed values' type. A lone column keeps its own, so images stay small."""
        return self.columns[0].dtype if len(self.columns) == 1 else self.dtype

    @property
    def suits_device(self) -> bool:
        """Returns whether batches can be cut on a GPU, which has no kernel that pads lists."""
        return self.form == DENSE and suits_device(self.stored_dtype) and suits_device(self.dtype)

    def signature(self) -> Nest:
        """Returns the specs of the arrays that `pack` returns."""
        if self.form == DENSE:
            return tf.TensorSpec((None, *self.shape), self.stored_dtype)
        indices = tf.TensorSpec((None,), tf.int64)
        return tf.TensorSpec((None, *self.shape[1:]), self.stored_dtype), indices, indices

    def pack(self, shard: Shard, notes: set[str]) -> Nest:
        """Checks a shard's columns, and returns an array, or lists' values, offsets and widths."""
        for column in self.columns:
            self._check_values(column, shard, notes)
        first = self.columns[0]
        if self.form != DENSE:
            lists = cols.as_ragged(shard.columns[first.name])
            widths = np.maximum(shard.shapes[first.name], 1)
            if self.shape[0] is not None:
                too_long = lists.lengths > self.shape[0]
                self._refuse_lengths(first, shard, too_long, f"at most {self.shape[0]}")
            values = lists.values.reshape(-1, *map(int, filter(None, self.shape[1:])))
            return values, lists.offsets, widths
        arrays = [self._dense(column, shard) for column in self.columns]
        if len(arrays) > 1:
            kind = (
                object
                if self.stored_dtype == STRING
                else tf.as_dtype(self.stored_dtype).as_numpy_dtype
            )
            flat = [array.reshape(-1) for array in arrays]
            arrays = [np.stack(flat, 1, dtype=kind, casting="unsafe")]
        return arrays[0].reshape(len(shard.ids), *map(int, filter(None, self.shape)))

    def cut(self, packed: Nest, span: BatchLocation) -> Tensor:
        """Returns one batch of the packed rows, in the model's type and shape."""
        with cutting_scope(on_device=self.suits_device):
            return self._cut(packed, span)

    def _cut(self, packed: Nest, span: BatchLocation) -> Tensor:
        if self.form == DENSE:
            return tf.cast(packed[span.start : span.stop], self.dtype)
        values, offsets, widths = packed
        splits = offsets[span.start : span.stop + 1]
        values = tf.cast(values[splits[0] : splits[-1]], self.dtype)
        lists = tf.RaggedTensor.from_row_splits(values, splits - splits[0], validate=False)
        if self.form == RAGGED:
            return lists
        shape = tf.stack([-1, self.shape[0] or widths[span.element], *self.shape[1:]])
        return tf.ensure_shape(lists.to_tensor(self.padding(), shape=shape), (None, *self.shape))

    def padding(self) -> Tensor:
        """Returns the scalar that lists are padded with."""
        pad = self.columns[0].pad
        if pad is None:
            return tf.zeros((), self.dtype)
        return tf.cast(tf.constant(pad, self.stored_dtype), self.dtype)

    def from_columns(self, features: Mapping[str, Tensor]) -> Tensor:
        """Builds this converter's tensor from a tensor for each column, as a request has them."""
        values = [tf.cast(features[column.name], self.dtype) for column in self.columns]
        if self.form != DENSE:
            return values[0]
        if len(values) > 1:
            values = [tf.stack([tf.reshape(value, [-1]) for value in values], 1)]
        return tf.reshape(values[0], [-1, *self.shape])

    def mask(self, packed: Nest, span: BatchLocation) -> Tensor:
        """Returns a mask for a batch of padded lists: 1 at each value and 0 at the padding."""
        _, offsets, widths = packed
        with on_host():
            lengths = offsets[span.start + 1 : span.stop + 1] - offsets[span.start : span.stop]
            width = self.shape[0] or widths[span.element]
            return tf.sequence_mask(lengths, width, keras.config.floatx())

    def _dense(self, column: Column, shard: Shard) -> Array:
        values = shard.columns[column.name]
        if column.is_list:
            lengths = cols.as_ragged(values).lengths
            self._refuse_lengths(column, shard, lengths != self.length, str(self.length))
        return cols.flat(values)

    def _refuse_lengths(self, column: Column, shard: Shard, bad: Array, wanted: str) -> None:
        if bad.any():
            row = int(np.argmax(bad))
            length = cols.as_ragged(shard.columns[column.name]).lengths[row]
            raise SchemaError(
                f"the list has {length} values, but {self.required_by} {wanted}. To pad lists, give "
                f"pad={{{column.name!r}: 0}}; to take any length, also give the input the length None.",
                column.name,
                int(shard.ids[row]),
            )

    def _check_values(self, column: Column, shard: Shard, notes: set[str]) -> None:
        """Raises if a cast to an integer type changes a value, and warns if float32 rounds ids."""
        values = cols.flat(shard.columns[column.name])
        kind = values.dtype
        to = tf.as_dtype(self.dtype)
        if kind.kind not in "iuf" or not values.size or kind.name == self.dtype:
            return
        if to.is_integer and not np.can_cast(kind, to.as_numpy_dtype):
            bad = (values < to.min) | (values > to.max) | (values != np.trunc(values))
            if bad.any():
                raise SchemaError(
                    f"{values[bad][0]} doesn't fit the model's {self.dtype}. Give its keras.Input a "
                    f"wider dtype, such as {kind.name}.",
                    column.name,
                    int(shard.ids[cols.row_of(shard.columns[column.name], bad)]),
                )
        is_rounded = kind.kind != "f" and kind.itemsize >= 4 and to == tf.float32
        if is_rounded and max(int(values.max()), -int(values.min())) > 2**24:
            notes.add(
                f"column {column.name!r} has integers that float32 rounds. If they are ids, give "
                "the model's keras.Input dtype='int64'"
            )


def for_input(columns: Sequence[Column], spec: keras.KerasTensor) -> FeatureConverter:
    """Returns the converter that gives these columns to a `keras.Input`."""
    first = columns[0]
    want = tuple(spec.shape[1:])
    name = ", ".join(col.name for col in columns)
    takes = f"the model's input {spec.name!r} takes"
    converter = for_columns(columns, spec.dtype)
    options = [(converter.form, converter.shape, converter.length)]
    if len(columns) == 1 and first.is_list:
        inner = first.shape[1:]
        size = _size(first.shape[1:])
        if want[:1] == (None,):
            options = [(RAGGED if getattr(spec, "ragged", False) else PADDED, first.shape, None)]
        elif first.pad is not None:
            options = [(PADDED, (*want[:1], *inner), None)]
        else:
            lengths = list(want[:1])
            if None not in want:
                lengths.append(_size(want) // size)
            options = [(DENSE, (length, *inner), length) for length in lengths]
    for form, have, length in options:
        if (shape := _fitted(have, want, may_reshape=form == DENSE)) is not None:
            return dataclasses.replace(
                converter, form=form, shape=shape, length=length, required_by=takes
            )
    raise SchemaError(
        f"its rows have shape {converter.shape}, but {takes} {want}. Change the shape of its keras.Input, "
        "or choose columns with features=[...].",
        name,
    )


def for_target(
    columns: Sequence[Column], output: PartialShape | None, dtype: str | None = None
) -> FeatureConverter:
    """Returns the converter for a label or weight of an output whose rows have this shape.

    A list is padded along the first axis of that shape, if the axis or the lists' lengths may vary.
    """
    converter = for_columns(columns, dtype)
    first = columns[0]
    if len(columns) == 1 and first.is_list and output:
        if output[0] is None:
            return dataclasses.replace(converter, form=PADDED, shape=first.shape, length=None)
        if converter.form == PADDED or first.pad is not None:
            shape = (output[0], *first.shape[1:])
            required_by = "the model's output takes"
            return dataclasses.replace(
                converter, form=PADDED, shape=shape, length=None, required_by=required_by
            )
    return converter


def for_columns(columns: Sequence[Column], dtype: str | None = None) -> FeatureConverter:
    """Returns the converter that follows from the columns alone, without regard to a model."""
    first = columns[0]
    kinds = {column.dtype for column in columns}
    if dtype is None and any(kind.startswith("float") for kind in kinds):
        dtype = keras.config.floatx()
    dtype = dtype or (first.dtype if len(kinds) == 1 else "int64")
    required_by = "the first rows have"
    if len(columns) > 1:
        if (odd := find_unstackable(columns)) is not None:
            raise InputError(
                f"Columns {checks.listed(col.name for col in columns)} go side by side, so they must "
                f"be all single numbers or all single strings, but {odd.name!r} is {odd.dtype} of shape "
                f"{odd.shape}. Choose columns with features=[...], or give the model one named input "
                "for each column."
            )
        return FeatureConverter(tuple(columns), dtype, DENSE, (len(columns),), 1, required_by)
    if first.is_list and first.length is None:
        return FeatureConverter((first,), dtype, PADDED, first.shape)
    return FeatureConverter((first,), dtype, DENSE, _usual_shape(first), first.length, required_by)


def find_unstackable(columns: Sequence[Column]) -> Column | None:
    """Returns a column that can't be stacked side by side with the others, if there is one."""
    is_text = sum(column.dtype == STRING for column in columns) > len(columns) / 2
    for column in columns:
        if _size(_usual_shape(column)) != 1 or (column.dtype == STRING) != is_text:
            return column
    return None


def _usual_shape(column: Column) -> PartialShape:
    return (column.length, *column.shape[1:]) if column.is_list else column.shape


def _size(shape: PartialShape) -> int:
    return math.prod(size or 0 for size in shape)


def _fitted(have: PartialShape, want: PartialShape, *, may_reshape: bool) -> PartialShape | None:
    """Returns the shape in which a row of shape `have` fits `want`, or `None` if it can't."""
    for shape in (have, (*have, 1)):
        pairs = zip(shape, want, strict=False)
        if len(shape) == len(want) and all(wanted in (None, size) for size, wanted in pairs):
            return shape
    # Files often hold an image or a matrix as one flat list. Other reshapes would scramble it.
    is_flat = min(len(have), len(want)) <= 1
    return want if may_reshape and is_flat and _size(have) == _size(want) > 0 else None


def declared_inputs(model: KerasModel) -> Nest:
    """Returns the model's `keras.Input`s in their structure, or `None` if it has none."""
    if isinstance(model, keras.Sequential):
        inputs = getattr(model, "inputs", None)
        return inputs[0] if inputs and len(inputs) == 1 else inputs
    return model.input if isinstance(model, keras.Function) else None


def name_at(path: Sequence[str | int], otherwise: str) -> str:
    """Returns the dict key that a path into a nested structure ends in, or else `otherwise`."""
    return path[-1] if path and isinstance(path[-1], str) else otherwise


def output_names(model: KerasModel) -> Nest:
    """Returns the names of the outputs in their structure, or `None` if only a call can tell."""
    if not isinstance(model, keras.Function):
        return None
    paths = [path for path, _ in keras.tree.flatten_with_path(model.output)]
    return keras.tree.pack_sequence_as(model.output, list(map(name_at, paths, model.output_names)))
