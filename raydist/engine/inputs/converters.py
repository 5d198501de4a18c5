"""How columns become one tensor for a model: checked and packed on the host, cut in the graph."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from raydist.data import columns as cols
from raydist.data.schema import STRING, Column, SchemaError, Shard
from raydist.engine.comm.communicator import on_host
from raydist.engine.inputs.batches import BatchLocation, cutting, suits_device
from raydist.engine.types import Array, Nest, Tensor
from raydist.errors import InputError
from raydist.util import checks

DENSE = "dense"
PADDED = "padded"
RAGGED = "ragged"
PartialShape = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class FeatureConverter:
    """What makes one input, label or weight out of columns.

    Attributes:
        shape: Of one row, as the model gets it. If it is padded, it starts with the fixed width, or
            with `None` for the longest list of the global batch.
        length: The length that each list of a dense converter must have.
        why: What asks for that length or width.
    """

    columns: tuple[Column, ...]
    dtype: str
    form: str
    shape: PartialShape
    length: int | None = None
    why: str = ""

    @property
    def stored(self) -> str:
        """A lone column keeps its own type until it is in the graph, which keeps images small."""
        return self.columns[0].dtype if len(self.columns) == 1 else self.dtype

    @property
    def suits_device(self) -> bool:
        """GPUs have no kernel that pads lists."""
        return self.form == DENSE and suits_device(self.stored) and suits_device(self.dtype)

    def signature(self) -> Nest:
        if self.form == DENSE:
            return tf.TensorSpec((None, *self.shape), self.stored)
        indices = tf.TensorSpec((None,), tf.int64)
        return tf.TensorSpec((None, *self.shape[1:]), self.stored), indices, indices

    def pack(self, shard: Shard, notes: set[str]) -> Nest:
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
            kind = object if self.stored == STRING else tf.as_dtype(self.stored).as_numpy_dtype
            flat = [array.reshape(-1) for array in arrays]
            arrays = [np.stack(flat, 1, dtype=kind, casting="unsafe")]
        return arrays[0].reshape(len(shard.ids), *map(int, filter(None, self.shape)))

    def cut(self, packed: Nest, span: BatchLocation) -> Tensor:
        with cutting(on_device=self.suits_device):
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
        pad = self.columns[0].pad
        if pad is None:
            return tf.zeros((), self.dtype)
        return tf.cast(tf.constant(pad, self.stored), self.dtype)

    def join(self, features: Mapping[str, Tensor]) -> Tensor:
        """From the tensors that `plain` converters give for its columns, or for a list its own."""
        values = [tf.cast(features[column.name], self.dtype) for column in self.columns]
        if self.form != DENSE:
            return values[0]
        if len(values) > 1:
            values = [tf.stack([tf.reshape(value, [-1]) for value in values], 1)]
        return tf.reshape(values[0], [-1, *self.shape])

    def real(self, packed: Nest, span: BatchLocation) -> Tensor:
        """Which positions of a padded converter are not padding."""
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
                f"the list has {length} values, but {self.why} {wanted}. To pad lists, give "
                f"pad={{{column.name!r}: 0}}; to take any length, also give the input the length None.",
                column.name,
                int(shard.ids[row]),
            )

    def _check_values(self, column: Column, shard: Shard, notes: set[str]) -> None:
        """A cast must not quietly change an id."""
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
    """The converter for a `keras.Input`."""
    first = columns[0]
    want = tuple(spec.shape[1:])
    name = ", ".join(col.name for col in columns)
    takes = f"the model's input {spec.name!r} takes"
    converter = plain(columns, spec.dtype)
    options = [(converter.form, converter.shape, converter.length)]
    if len(columns) == 1 and first.is_list:
        inner = first.shape[1:]
        size = _size(first.shape[1:])
        if want[:1] == (None,):
            options = [(RAGGED if getattr(spec, "ragged", False) else PADDED, first.shape, None)]
        elif first.pad is not None:
            options = [(PADDED, (*want[:1], *inner), None)]
        else:
            lengths = [*want[:1], *([] if None in want else [_size(want) // size])]
            options = [(DENSE, (length, *inner), length) for length in lengths]
    for form, have, length in options:
        if (shape := _fitted(have, want, may_reshape=form == DENSE)) is not None:
            return dataclasses.replace(converter, form=form, shape=shape, length=length, why=takes)
    raise SchemaError(
        f"its rows have shape {converter.shape}, but {takes} {want}. Change the shape of its keras.Input, "
        "or choose columns with features=[...].",
        name,
    )


def for_target(
    columns: Sequence[Column], output: PartialShape | None, dtype: str | None = None
) -> FeatureConverter:
    """The converter for a label or weight. A list runs along the output's first axis, if that may vary."""
    converter = plain(columns, dtype)
    first = columns[0]
    if len(columns) == 1 and first.is_list and output:
        if output[0] is None:
            return dataclasses.replace(converter, form=PADDED, shape=first.shape, length=None)
        if converter.form == PADDED or first.pad is not None:
            shape, why = (output[0], *first.shape[1:]), "the model's output takes"
            return dataclasses.replace(converter, form=PADDED, shape=shape, length=None, why=why)
    return converter


def plain(columns: Sequence[Column], dtype: str | None = None) -> FeatureConverter:
    """The converter that the columns suggest by themselves."""
    first, kinds = columns[0], {column.dtype for column in columns}
    if dtype is None and any(kind.startswith("float") for kind in kinds):
        dtype = keras.config.floatx()
    dtype = dtype or (first.dtype if len(kinds) == 1 else "int64")
    why = "the first rows have"
    if len(columns) > 1:
        if (odd := find_unstackable(columns)) is not None:
            raise InputError(
                f"Columns {checks.listed(col.name for col in columns)} go side by side, so they must "
                f"be all single numbers or all single strings, but {odd.name!r} is {odd.dtype} of shape "
                f"{odd.shape}. Choose columns with features=[...], or give the model one named input "
                "for each column."
            )
        return FeatureConverter(tuple(columns), dtype, DENSE, (len(columns),), 1, why)
    if first.is_list and first.length is None:
        return FeatureConverter((first,), dtype, PADDED, first.shape)
    return FeatureConverter((first,), dtype, DENSE, _usual_shape(first), first.length, why)


def find_unstackable(columns: Sequence[Column]) -> Column | None:
    """A column that keeps these from going side by side."""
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
    """The shape in which a row of shape `have` fits `want`."""
    for shape in (have, (*have, 1)):
        pairs = zip(shape, want, strict=False)
        if len(shape) == len(want) and all(wanted in (None, size) for size, wanted in pairs):
            return shape
    # Files often hold an image or a matrix as one flat list. Other reshapes would scramble it.
    is_flat = min(len(have), len(want)) <= 1
    return want if may_reshape and is_flat and _size(have) == _size(want) > 0 else None
