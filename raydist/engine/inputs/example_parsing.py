"""Reads serialized `tf.train.Example`s as columns, in a graph that an export can hold.

`tf.io.parse_example` fixes one kind of list for each feature. But a client may send a column of
whole numbers as floats, as Estimator's `numeric_column` wanted, or as integers, as a TFRecord file
has them. So the messages are decoded level by level, and a number may come as either.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import tensorflow as tf
from google.protobuf import descriptor_pb2, text_format

from raydist.engine.inputs.converters import DENSE, FeatureConverter, PartialShape
from raydist.engine.types import Tensor

# Inner messages are declared as bytes, so that only the wanted features are decoded.
_SCHEMA = """file { name: "example.proto" syntax: "proto3"
message_type {
  name: "Example"
  field { name: "features" number: 1 label: LABEL_REPEATED type: TYPE_BYTES }
  field { name: "sequences" number: 2 label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_BYTES }
  field { name: "value" number: 2 type: TYPE_BYTES }
}
message_type {
  name: "Feature"
  field { name: "strings" number: 1 type: TYPE_BYTES }
  field { name: "floats" number: 2 type: TYPE_BYTES }
  field { name: "integers" number: 3 type: TYPE_BYTES }
}
message_type { name: "Strings" field { name: "all" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "all" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "all" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
}"""
_SOURCE = b"bytes://" + (
    text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorSet()).SerializeToString()
)
_LISTS = {tf.string: "Strings", tf.float32: "Floats", tf.int64: "Integers"}


def can_hold(converter: FeatureConverter) -> bool:
    """Returns whether a feature's flat list tells the shape of this column's row."""
    return None not in converter.shape[converter.form != DENSE :]


def parse(
    serialized: Tensor, converters: Mapping[str, FeatureConverter], defaults: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Reads a vector of serialized `Example`s, and returns their columns and their lists' lengths.

    Each column has its converter's type and shape, and lists are padded to the longest.
    """
    features, is_present = _features(serialized, list(converters))
    places = {name: at for at, name in enumerate(converters)}
    # Columns of one type and shape are read together, since each op slows the export.
    alike = collections.defaultdict(list)
    for name, converter in converters.items():
        alike[(converter.dtype, converter.shape) if converter.form == DENSE else name].append(name)
    columns: dict[str, Tensor] = {}
    lengths = {}
    for names in alike.values():
        first = names[0]
        converter = converters[first]
        chosen = tf.gather(features, [places[name] for name in names])
        values, counts = _typed_values(chosen, tf.as_dtype(converter.dtype), names)
        if converter.form == DENSE:
            columns |= _as_arrays(values, counts, names, converter.shape, defaults)
            continue
        # As in training, a scalar default is one for a list's items.
        if first in defaults and defaults[first].shape.rank:
            default = tf.reshape(defaults[first], [1, -1])
            values, counts = _with_defaults(values, counts, ~is_present[places[first]], default)
        columns[first], lengths[first] = _as_lists(values, counts, first, converter)
    return columns, lengths


def _features(serialized: Tensor, names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Returns each serialized `Feature`, and whether it is there, by name and then by row."""
    # TensorFlow decodes no empty batch, so a dummy row comes first.
    serialized = tf.concat([[""], serialized], axis=0)
    counts, (parts, _) = _decode(serialized, "Example", "features", "sequences")
    with _requiring(counts[:, 1] == 0, ["The signature takes Examples, not SequenceExamples"]):
        # TensorFlow Serving puts a request's context before each example, as a second part.
        joined = tf.strings.reduce_join(parts, axis=1)
    # A `Features` message has one repeated field of bytes, as a list of strings has.
    entries, _ = _values(joined, tf.string)
    _, (keys, values) = _decode(entries, "Entry", "key", "value")
    rows = tf.size(serialized)
    # The wanted names get the first numbers.
    _, numbers = tf.unique(tf.concat([names, tf.reshape(keys, [-1])], axis=0))
    column = tf.reshape(numbers[len(names) :], [rows, -1])
    cell = tf.where(column < len(names), column * rows + tf.range(rows)[:, None], -1)
    # Of two entries with one key, the later one counts. The dummy's stands for one that is absent.
    last = tf.math.unsorted_segment_max(
        tf.range(tf.size(cell)), tf.reshape(cell, [-1]), len(names) * rows
    )
    place = tf.reshape(tf.maximum(last, 0), [len(names), rows])
    return tf.gather(tf.reshape(values, [-1]), place), place[:, 1:] > 0


def _typed_values(features: Tensor, dtype: tf.DType, names: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Returns the padded values of `Feature`s in `dtype`, and their counts, without the dummy row."""
    _, lists = _decode(features, "Feature", "strings", "floats", "integers")
    strings, floats, integers = (each[..., 0] for each in lists)
    if dtype == tf.string:
        with _requiring(floats + integers == "", _about(names, "must be a bytes_list")):
            values, counts = _values(strings, tf.string)
        return values[:, 1:], counts[:, 1:]
    with _requiring(strings == "", _about(names, "must be a float_list or an int64_list")):
        floats, float_counts = _values(floats, tf.float32)
    integers, integer_counts = _values(integers, tf.int64)
    width = tf.maximum(tf.shape(floats)[-1], tf.shape(integers)[-1])
    floats, integers = (_cast(_with_width(x, width), dtype, names) for x in (floats, integers))
    values = tf.where(float_counts[..., None] > 0, floats, integers)
    return values[:, 1:], tf.maximum(float_counts, integer_counts)[:, 1:]


def _cast(values: Tensor, dtype: tf.DType, names: Sequence[str]) -> Tensor:
    """Casts numbers. Unless they become floats, the request fails if that changes any."""
    cast = tf.cast(values, dtype)
    if dtype.is_floating or dtype == values.dtype:
        return cast
    is_same = tf.cast(cast, values.dtype) == values
    with _requiring(is_same, _about(names, f"has a value that is no {dtype.name}")):
        return tf.identity(cast)


def _as_arrays(
    values: Tensor,
    counts: Tensor,
    names: Sequence[str],
    shape: PartialShape,
    defaults: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """Returns columns whose rows all have one shape, by name."""
    size = math.prod(filter(None, shape))
    rows = {}
    for name in filter(defaults.__contains__, names):
        default = defaults[name]
        if not default.shape.rank:
            rows[name] = tf.fill([size], default)
        elif default.shape.num_elements() == size:
            rows[name] = tf.reshape(default, [size])
    if rows:
        unused = tf.zeros([size], values.dtype)
        stacked = tf.stack([rows.get(name, unused) for name in names])
        is_filled = (counts == 0) & [[name in rows] for name in names]
        values, counts = _with_defaults(values, counts, is_filled, stacked)
    wanted = f"takes {size} value{'s' * (size != 1)}, or none where training had a default for it"
    with _requiring(counts == size, _about(names, wanted)):
        arrays = tf.reshape(_with_width(values, size), [len(names), -1, *shape])
    return dict(zip(names, tf.unstack(arrays), strict=True))


def _as_lists(
    values: Tensor, counts: Tensor, name: str, converter: FeatureConverter
) -> tuple[Tensor, Tensor]:
    """Returns one column of padded lists, and their lengths."""
    item = converter.shape[1:]
    size = math.prod(filter(None, item))
    with _requiring(counts % size == 0, _about([name], f"takes a multiple of {size} values")):
        lengths = counts[0] // size
    longest = tf.maximum(tf.reduce_max(lengths), 1)
    is_value = tf.sequence_mask(counts, longest * size)
    padded = tf.where(is_value, _with_width(values, longest * size), converter.padding())
    return tf.reshape(padded, [-1, longest, *item]), lengths


def _with_defaults(
    values: Tensor, counts: Tensor, is_missing: Tensor, defaults: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the values and their counts, with its column's row of `defaults` for each missing."""
    size = defaults.shape[1]
    width = tf.maximum(tf.shape(values)[-1], size)
    rows = _with_width(defaults[:, None], width)
    filled = tf.where(is_missing[..., None], rows, _with_width(values, width))
    return filled, tf.where(is_missing, size, counts)


def _with_width(values: Tensor, width: Tensor | int) -> Tensor:
    """Pads or cuts each row of each column."""
    cut = values[:, :, :width]
    blank = tf.zeros((), values.dtype)
    return tf.pad(cut, [[0, 0], [0, 0], [0, width - tf.shape(cut)[2]]], constant_values=blank)


def _values(lists: Tensor, dtype: tf.DType) -> tuple[Tensor, Tensor]:
    """Decodes messages that have one repeated field, into padded rows and their lengths."""
    counts, (values,) = tf.io.decode_proto(lists, _LISTS[dtype], ["all"], [dtype], _SOURCE)
    return values, counts[..., 0]


def _decode(messages: Tensor, kind: str, *fields: str) -> tuple[Tensor, list[Tensor]]:
    """Returns how often each field occurs, and its bytes along a new last axis."""
    counts, values = tf.io.decode_proto(messages, kind, fields, [tf.string] * len(fields), _SOURCE)
    return counts, values


def _about(names: Sequence[str], problem: str) -> list[str]:
    return [f"The feature {name} {problem}" for name in names]


def _requiring(holds: Tensor, problems: Sequence[str]) -> AbstractContextManager[None]:
    """Returns a context whose ops run only if `holds` is true throughout.

    If not, the call fails with the problem of the first column in which it is false.
    """
    by_column = tf.reduce_all(tf.reshape(holds, [len(problems), -1]), axis=1)
    problem = tf.gather(problems, tf.argmin(tf.cast(by_column, tf.int32)))
    check = tf.raw_ops.Assert(condition=tf.reduce_all(by_column), data=[problem])
    context: AbstractContextManager[None] = tf.control_dependencies([check])
    return context
