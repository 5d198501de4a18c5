"""Makes the default signature of an export.

A signature prepares a request's tensors as training prepared its rows. A tensor can't hold a null,
so a request marks a missing value (a gap) with NaN, with "", or with one of the words that meant a
missing value in the CSV files of training.
"""

import collections
import contextlib
import functools
import keyword
import math
import re
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from raydist.checkpoint.record import Preparation
from raydist.data.schema import Column, Schema
from raydist.engine.comm.replicas import Replicas
from raydist.engine.inputs.batches import (
    BatchLocation,
    BatchReader,
    ReadyBatch,
    rows_in,
)
from raydist.engine.inputs.binding import Binding
from raydist.engine.inputs.converters import DENSE, RAGGED, FeatureConverter
from raydist.engine.inputs.staging import Stager
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.step import predictions
from raydist.engine.step.batch import Batch
from raydist.engine.types import Nest, Tensor, TfFunction
from raydist.util.log import logger

TensorColumns = dict[str, Tensor]


class Predictor:
    """Computes a model's predictions from a request's tensors, as named columns."""

    def __init__(self, resolved: ResolvedSpec, step: int) -> None:
        predictions.check_predicts(resolved)
        self._resolved = resolved
        self._stager = Stager(resolved.model, Replicas(), resolved.is_custom)
        self._step = step

    def bind(self, columns: Sequence[Column]) -> Binding:
        """Matches the columns that the job was trained on to the model."""
        names = tuple(column.name for column in columns)
        schema = Schema(tuple(columns), names, features_given=True)
        return Binding(self._stager.model, schema, custom=self._stager.custom)

    def on_columns(self, columns: Sequence[Column], preparation: Preparation) -> TfFunction:
        """Returns a `tf.function` that takes a tensor per column, and prepares it as in training."""
        binding = self.bind(columns)
        by_name = binding.feature_converters
        names = input_names(list(by_name))
        signature = list(map(column_spec, by_name.values(), names))

        def serve(*tensors: Tensor) -> TensorColumns:
            features = {
                name: prepare_column(converter, values, preparation)
                for (name, converter), values in zip(by_name.items(), tensors, strict=True)
            }
            if not self._stager.custom:
                check_casts(binding.input_converters, features)
            return self._of_batch(binding.inputs_from(features), features, binding)

        return tf.function(serve, signature, autograph=False)

    def on_inputs(self, inputs: Nest) -> TfFunction:
        """Returns a `tf.function` that takes an `input_fn`'s features, whose specs are `inputs`."""
        paths, specs = zip(*keras.tree.flatten_with_path(inputs), strict=True)
        names = input_names(["_".join(map(str, path)) or "inputs" for path in paths])
        signature = [
            tf.TensorSpec(spec.shape, spec.dtype, name)
            for spec, name in zip(specs, names, strict=True)
        ]

        def serve(*tensors: Tensor) -> TensorColumns:
            features = keras.tree.pack_sequence_as(inputs, tensors)
            return self._of_batch(features, features)

        return tf.function(serve, signature, autograph=False)

    def _of_batch(
        self, inputs: Nest, features: Nest, source: BatchReader | None = None
    ) -> TensorColumns:
        size = tf.cast(rows_in(features), tf.int32)
        packed = (inputs, None, None), features
        span = BatchLocation(0, 0, size)
        step = tf.constant(self._step, tf.int64)
        batch = Batch(ReadyBatch(source), packed, span, size, size, tf.constant(0), step, False)
        return predictions.columns_of(self._resolved, batch)


def input_names(columns: Sequence[str]) -> list[str]:
    """Returns the columns' names in a signature, with only ASCII letters, digits and underscores.

    A column whose name TensorFlow would refuse even so is named after its position.
    """
    names = [re.sub(r"\W", "_", column, flags=re.A) for column in columns]
    counts = collections.Counter(map(str.lower, names))
    for at, name in enumerate(map(str.lower, names)):
        if counts[name] > 1 or name.startswith("_") or keyword.iskeyword(name):
            names[at] = f"column_{at + 1}"
            logger.info("the export takes the column %r as %s", columns[at], names[at])
    return names


def column_spec(converter: FeatureConverter, name: str) -> tf.TensorSpec:
    """Returns the spec of one column in a request. Lists that training padded may have any length."""
    shape = converter.shape if converter.form == DENSE else (None, *converter.shape[1:])
    return tf.TensorSpec((None, *shape), converter.dtype, name)


def prepare_column(converter: FeatureConverter, values: Tensor, preparation: Preparation) -> Tensor:
    """Fills a column's gaps and pads its lists. A value that training would refuse is an error."""
    name = converter.columns[0].name
    values = _fill(converter, values, preparation)
    if values.dtype.is_floating and not _pads_with_gaps(converter):
        values = tf.debugging.check_numerics(
            values, f"Column {name!r} must be finite, or NaN where training had a default for it"
        )
    if converter.form == RAGGED:
        return tf.RaggedTensor.from_tensor(values, padding=converter.padding())
    if converter.form == DENSE:
        return values
    length = tf.shape(values)[1]
    if (width := converter.shape[0]) is None:
        return _widen(converter, values, tf.maximum(length, 1))
    problem = f"Column {name} takes lists of at most {width}"
    # The padding would fail too, and might do so first.
    with tf.control_dependencies([tf.debugging.assert_less_equal(length, width, problem)]):
        return _shaped(_widen(converter, values, width), (None, *converter.shape))


def check_casts(converters: Nest, columns: Mapping[str, Tensor]) -> None:
    """Makes the request fail if the cast to an integer input of the model would change an id."""
    for converter in filter(None, keras.tree.flatten(converters)):
        to = tf.as_dtype(converter.dtype)
        for column in converter.columns if to.is_integer else ():
            values = columns[column.name]
            if not np.can_cast(values.dtype.as_numpy_dtype, to.as_numpy_dtype):
                problem = f"Column {column.name} has a value that is no {to.name}"
                tf.debugging.assert_equal(
                    tf.cast(tf.cast(values, to), values.dtype), values, problem
                )


def fill_inputs(converters: Nest, inputs: Nest, preparation: Preparation) -> Nest | None:
    """Fills the gaps in a model's inputs. Returns `None` if they aren't what `converters` give."""
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs  # So its keys are sorted.
    ordered = keras.tree.flatten(converters)
    tensors = keras.tree.flatten(inputs)
    if isinstance(inputs, Mapping) and len(ordered) > 1:
        # Keras lets a model with a list of inputs be called with a dict of them by name.
        by_name = converters
        if not isinstance(converters, Mapping):
            by_name = {each.columns[0].name: each for each in ordered}
        ordered = keras.tree.flatten({name: by_name.get(name) for name in inputs})
    if len(ordered) != len(tensors) or None in ordered:
        return None
    if not all(isinstance(each, tf.Tensor) for each in tensors):
        return None
    filled = [_fill(*pair, preparation) for pair in zip(ordered, tensors, strict=True)]
    return keras.tree.pack_sequence_as(inputs, filled)


def _fill(converter: FeatureConverter, values: Tensor, preparation: Preparation) -> Tensor:
    """Puts each column's default in its gaps, in a tensor of one column or several side by side."""
    defaults = preparation.get("defaults", {})
    words = preparation.get("missing", [])
    given = [defaults.get(column.name) for column in converter.columns]
    has_default = [default is not None for default in given]
    if not any(has_default) or (are_gaps := _find_gaps(values, words)) is None:
        return values
    if len(given) > 1:
        unused = "" if values.dtype == tf.string else 0
        row = [unused if default is None else np.ravel(default).item() for default in given]
        to_fill = tf.reshape(are_gaps, [-1, len(row)]) & has_default
        filled = tf.where(to_fill, _constant(row, values.dtype), tf.reshape(values, [-1, len(row)]))
        return _shaped(tf.reshape(filled, tf.shape(values)), values.shape)
    default = _constant(given[0], values.dtype)
    if default.shape.rank:
        return _shaped(_fill_lists(converter, values, are_gaps, default), values.shape)
    return values if _pads_with_gaps(converter) else tf.where(are_gaps, default, values)


def _find_gaps(values: Tensor, words: Sequence[str]) -> Tensor | None:
    """Returns a mask of the values that mean "missing", or `None` if their type has no such value."""
    if values.dtype == tf.string:
        found = [tf.equal(values, word) for word in ("", *words)]
    else:
        found = [tf.math.is_nan(values)] if values.dtype.is_floating else []
        # In 16 bits, numbers that are merely near such a word would be equal to it.
        for word in words if values.dtype.size >= 4 else ():
            with contextlib.suppress(ValueError):
                number = float(word)
                if values.dtype.is_floating or number.is_integer():
                    found.append(tf.equal(values, _constant(number, values.dtype)))
    return functools.reduce(tf.logical_or, found) if found else None


def _fill_lists(
    converter: FeatureConverter, values: Tensor, are_gaps: Tensor, default: Tensor
) -> Tensor:
    """Replaces each row that has nothing but gaps with a default that is a list."""
    row_axes = list(range(1, values.shape.rank))
    is_missing = tf.reduce_all(are_gaps, row_axes, keepdims=True) & (tf.size(values) > 0)
    if converter.form == DENSE:
        if default.shape.num_elements() != math.prod(filter(None, converter.shape)):
            return values  # Training would have refused such a row too.
        row = tf.reshape(default, tf.shape(values)[1:])
        return tf.where(is_missing, row, values)
    row = tf.reshape(default, [1, -1, *tf.unstack(tf.shape(values)[2:])])
    needed = tf.where(tf.reduce_any(is_missing), tf.shape(row)[1], 0)
    width = tf.maximum(tf.shape(values)[1], needed)
    row = _widen(converter, row[:, :width], width)
    return tf.where(is_missing, row, _widen(converter, values, width))


def _widen(converter: FeatureConverter, lists: Tensor, width: Tensor | int) -> Tensor:
    """Pads all lists at their end, to `width` items."""
    paddings = [[0, 0] for _ in range(lists.shape.rank)]
    paddings[1] = [0, width - tf.shape(lists)[1]]
    return tf.pad(lists, paddings, constant_values=tf.cast(converter.padding(), lists.dtype))


def _pads_with_gaps(converter: FeatureConverter) -> bool:
    """Returns whether "" or NaN in this column's lists is padding, and so must stay as it is."""
    pad = converter.columns[0].pad
    if converter.form == DENSE:
        return False
    return not pad if converter.dtype == "string" else isinstance(pad, float) and math.isnan(pad)


def _shaped(values: Tensor, shape: Nest) -> Tensor:
    """Sets the static shape. It adds no `ensure_shape` op, which TensorFlow Lite can't convert."""
    values.set_shape(shape)
    return values


def _constant(value: object, dtype: tf.DType) -> Tensor:
    if dtype != tf.string:
        return tf.cast(np.asarray(value), dtype)
    return tf.constant(
        keras.tree.map_structure(lambda text: text.encode(errors="surrogateescape"), value), dtype
    )
