"""Chooses what to count for each kind of layer, and turns the counts into the layer's state."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from raydist.data.schema import STRING, Column, SchemaError
from raydist.data.statistics import counters
from raydist.data.statistics.summaries import MeanAndVariance, Mergeable, Quantiles, TokenCounts
from raydist.engine.adapting import targets
from raydist.engine.adapting.text import TextCounter
from raydist.engine.compat import preprocessing_compat
from raydist.engine.inputs import converters
from raydist.engine.inputs.converters import PartialShape
from raydist.engine.types import Layer
from raydist.errors import InputError, ModelError
from raydist.util import checks

# How many times finer than a `Discretization`'s epsilon the quantiles are that tasks keep.
_FINENESS = 100


@dataclasses.dataclass(frozen=True)
class Lesson:
    """A lesson is what one layer learns: `counter` summarizes the rows, and `apply` takes that."""

    layer: Layer
    counter: counters.RowCounter
    apply: Callable[[Any], None]

    @property
    def runs_layer(self) -> bool:
        """Returns whether counting needs TensorFlow, and may call the user's functions."""
        return isinstance(self.counter, TextCounter)


def plan(layer: Layer, columns: Sequence[Column], *, is_feature: bool) -> Lesson:
    """Checks that the layer can take these columns side by side, and returns its lesson.

    `is_feature` says that it is a preprocessor of a `FeatureSpace`.
    """
    _check_types(layer, columns)
    names = [column.name for column in columns]
    if isinstance(layer, keras.layers.Normalization):
        return _plan_moments(layer, columns, is_feature)
    if isinstance(layer, keras.layers.Discretization):
        counter = counters.QuantileCounter(names, math.ceil(_FINENESS / layer.epsilon))
        return Lesson(layer, counter, functools.partial(_set_boundaries, layer))
    lookup = preprocessing_compat.lookup_of(layer)
    by_row = lookup.output_mode == "tf_idf"
    apply = functools.partial(_set_vocabulary, layer)
    if lookup is layer:
        return Lesson(layer, counters.TokenCounter(names, targets.takes_text(layer), by_row), apply)
    splits = preprocessing_compat.splits(layer)
    if splits and _row_shape(columns)[-1:] not in ((), (1,)):
        raise InputError(
            f"{layer.name!r} splits one text in each row, but a row of {checks.listed(names)} has "
            "several. Choose one column with features=..., or if they are tokens already, give "
            "the layer split=None."
        )
    return Lesson(layer, TextCounter(layer, names, by_row, is_feature or not splits), apply)


def finish(layer: Layer, lessons: Sequence[Lesson], summaries: Sequence[Mergeable]) -> None:
    """Gives each lesson's layer its state, and then builds `layer` if it is a `FeatureSpace`."""
    learnt: dict[int, tuple[Lesson, Mergeable]] = {}
    for lesson, summary in zip(lessons, summaries, strict=True):
        _check_not_empty(lesson.layer, summary)
        # As in Keras, a preprocessor of several features counts them all, unless it normalizes.
        is_shared = id(lesson.layer) in learnt and not isinstance(summary, MeanAndVariance)
        total = learnt[id(lesson.layer)][1].merged(summary) if is_shared else summary
        learnt[id(lesson.layer)] = lesson, total
    for lesson, total in learnt.values():
        lesson.apply(total)
    if isinstance(layer, keras.utils.FeatureSpace):
        preprocessing_compat.finish_adapting(layer)


def _check_not_empty(layer: Layer, summary: Any) -> None:
    """Raises if the rows had no value. As in Keras, a plain vocabulary may be empty."""
    if isinstance(summary, TokenCounts):
        has_weights = preprocessing_compat.lookup_of(layer).output_mode == "tf_idf"
        is_empty = has_weights and not len(summary.tokens)
    else:
        is_empty = not summary.count
    if is_empty:
        raise InputError(f"{layer.name!r} has nothing to learn from, since every row is empty.")


def _check_types(layer: Layer, columns: Sequence[Column]) -> None:
    takes_text = targets.takes_text(layer)
    if wrong := [column for column in columns if (column.dtype == STRING) != takes_text]:
        error = SchemaError(
            f"it is {wrong[0].dtype}, but a {type(layer).__name__} takes "
            f"{'text' if takes_text else 'numbers'}. Choose its columns with features=[...].",
            wrong[0].name,
        )
        error.as_text = tuple(column.name for column in wrong if takes_text)
        raise error
    if len(columns) > 1 and (odd := converters.find_unstackable(columns)):
        raise SchemaError(
            f"its rows have shape {odd.shape}, so it can't go side by side with other columns. "
            "Choose single values or one list with features=[...].",
            odd.name,
        )


def _row_shape(columns: Sequence[Column]) -> PartialShape:
    """Returns the shape of a row. A list has the length that all the first rows have, if any."""
    first = columns[0]
    if len(columns) > 1:
        return (len(columns),)
    return (first.length, *first.shape[1:]) if first.is_list else first.shape


def _plan_moments(layer: Layer, columns: Sequence[Column], is_feature: bool) -> Lesson:
    names = [column.name for column in columns]
    stored = _row_shape(columns)
    built = (layer.get_build_config() or {}).get("input_shape")
    # A single number is a row of one, as it is for a model's input.
    shape = stored or ((1,) if layer.axis or is_feature else ())
    if built and layer.axis:
        shape = _as_built(layer, shape, tuple(built[1:]), names)
    rank = len(shape) + 1
    if not all(0 < abs(axis) < rank for axis in layer.axis):
        raise ModelError(
            f"{layer.name!r} has axis={layer.axis}, but a batch of {checks.listed(names)} has shape "
            f"{(None, *shape)}. Choose axes after the first, or axis=None."
        )
    keep = tuple(axis % rank - rank for axis in layer.axis)
    if any(shape[axis] is None for axis in keep):
        raise InputError(
            f"{layer.name!r} has a mean for each position along axis={layer.axis}, but the rows of "
            f"{checks.listed(names)} have shape {shape}, which varies there. Give it axis=None."
        )
    is_list = len(columns) == 1 and columns[0].is_list
    is_reshaped = len(shape) != len(stored)
    length = stored[0] if is_list and (is_reshaped or -len(shape) in keep) else None
    new_shape = tuple(size or 1 for size in shape) if is_reshaped else None
    counter = counters.MomentCounter(names, keep, length, new_shape)
    return Lesson(layer, counter, functools.partial(_set_moments, layer, (None, *shape)))


def _as_built(
    layer: Layer, have: PartialShape, want: PartialShape, names: Sequence[str]
) -> PartialShape:
    """Returns the shape in which rows suit a `Normalization` that is built for rows of `want`."""
    kept = [axis - (axis > 0) for axis in layer.axis if axis]
    if len(have) == len(want) and all(have[axis] == want[axis] for axis in kept):
        return have
    # Files often hold an image as one flat list, or without its axis for channels.
    is_flat = have == (math.prod(size or 0 for size in want),)
    if is_flat or (None not in have and (*have, 1) == want):
        return want
    raise InputError(
        f"{layer.name!r} is built for rows of shape {want}, but those of {checks.listed(names)} "
        f"have shape {have}. Choose its columns with features=[...], or adapt a new layer."
    )


def _set_moments(layer: Layer, shape: PartialShape, moments: MeanAndVariance) -> None:
    if not layer.built:
        layer.build(shape)
    layer.adapt_mean.assign(moments.mean)
    layer.adapt_variance.assign(moments.variance)
    layer.finalize_state()


def _set_boundaries(layer: Layer, quantiles: Quantiles) -> None:
    # They are all values if there are few, and otherwise are spread as the values are.
    layer.adapt(quantiles.values)


def _set_vocabulary(layer: Layer, counts: TokenCounts) -> None:
    """Fills Keras's own tables of counts, so that Keras breaks the ties and computes the weights."""
    lookup = preprocessing_compat.lookup_of(layer)
    if lookup.max_tokens:
        # Keras sorts slowly. It drops the mask token and the unknown token before it does.
        counts = counts.most_frequent(lookup.max_tokens + 2)
    tokens = tf.constant(counts.tokens.to_numpy(zero_copy_only=False), lookup.vocabulary_dtype)
    layer.reset_state()
    lookup.token_counts.insert(tokens, counts.counts)
    if lookup.output_mode == "tf_idf":
        lookup.token_document_counts.insert(tokens, counts.in_rows)
        lookup.num_documents.assign(counts.rows)
    layer.finalize_state()
