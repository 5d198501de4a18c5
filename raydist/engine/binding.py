"""Turns columns into a model's inputs, labels and sample weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from raydist import checks
from raydist.data.layout import STRING, Column, Layout, Target
from raydist.errors import InputError

Tensors = Mapping[str, Any]


class Binding:
    """How one layout's columns reach one model. A mismatch is an `InputError`."""

    def __init__(self, model: Any, layout: Layout) -> None:
        self._layout = layout
        self._floatx = keras.config.floatx()
        self._declared = _declared_inputs(model)
        # A Sequential model has one input, even before it knows the shape.
        self._takes_one = isinstance(model, keras.Sequential)
        self._outputs = _output_names(model)
        self._sources = self._match_inputs()
        self._check_targets()

    def __call__(self, columns: Tensors) -> tuple[Any, Any, Any]:
        return (
            self.inputs(columns),
            self._by_output(lambda target: self._label(target, columns)),
            self._by_output(lambda target: self._weight(target, columns)),
        )

    def inputs(self, columns: Tensors) -> Any:
        features = self._layout.features
        if self._declared is None:
            if self._takes_one or len(features) == 1:
                return self._side_by_side(features, columns)
            return {name: self._side_by_side([name], columns) for name in features}
        tensors = [
            tf.reshape(
                self._side_by_side(names, columns, spec.dtype),
                (-1, *_fitted_shape(self._joined(names), spec)),
            )
            for names, spec in zip(self._sources, keras.tree.flatten(self._declared), strict=True)
        ]
        return keras.tree.pack_sequence_as(self._declared, tensors)

    def _match_inputs(self) -> list[tuple[str, ...]]:
        """The columns for each declared input."""
        if self._declared is None:
            return []
        features = self._layout.features
        wanted = [
            path[-1] if path and isinstance(path[-1], str) else spec.name
            for path, spec in keras.tree.flatten_with_path(self._declared)
        ]
        if len(wanted) == 1 and (self._layout.features_given or wanted[0] not in features):
            return [features]
        for name in wanted:
            if name not in features:
                raise InputError(
                    f"The model's input {name!r} has no column. The features are "
                    f"{checks.listed(features)}.{checks.suggest(name, features)} Name each input "
                    "after its column: keras.Input(..., name=...)."
                )
        unused = [name for name in features if name not in wanted]
        if unused and self._layout.features_given:
            raise InputError(
                f"features lists {checks.listed(unused)}, but the model's inputs are "
                f"{checks.listed(wanted)}. Add an input of that name, or remove the feature."
            )
        return [(name,) for name in wanted]

    def _joined(self, names: Sequence[str]) -> Column:
        """What `names` make when they are put side by side."""
        columns = [self._layout.column(name) for name in names]
        if len(columns) == 1:
            return columns[0]
        text = columns[0].dtype == STRING
        for column in columns:
            if math.prod(column.shape) != 1 or (column.dtype == STRING) != text:
                raise InputError(
                    f"Columns {checks.listed(names)} go side by side, so they must be all single "
                    f"numbers or all single strings, but {column.name!r} is {column.dtype} of shape "
                    f"{column.shape}. Choose columns with features=[...], or give the model one "
                    "named input for each column."
                )
        return Column(", ".join(names), columns[0].dtype, (len(columns),))

    def _side_by_side(self, names: Sequence[str], columns: Tensors, dtype: Any = None) -> Any:
        self._joined(names)
        tensors = [columns[name] for name in names]
        if dtype is None:
            kinds = {tensor.dtype for tensor in tensors}
            if any(kind.is_floating for kind in kinds):
                dtype = self._floatx
            else:
                dtype = kinds.pop() if len(kinds) == 1 else tf.int64
        # Text that meets a numeric input is refused by `_fitted_shape`.
        if tensors[0].dtype != tf.string and tf.as_dtype(dtype) != tf.string:
            tensors = [tf.cast(tensor, dtype) for tensor in tensors]
        if len(tensors) == 1:
            return tensors[0]
        return tf.stack([tf.reshape(tensor, [-1]) for tensor in tensors], axis=1)

    def _check_targets(self) -> None:
        if self._outputs is None:
            return
        known = keras.tree.flatten(self._outputs)
        for target in self._layout.targets:
            if target.output is not None and target.output not in known:
                raise InputError(
                    f"label names the output {target.output!r}, but the model's outputs are "
                    f"{checks.listed(known)}.{checks.suggest(target.output, known)}"
                )

    def _by_output(self, make: Callable[[Target], Any]) -> Any:
        """One value for each output, in the structure of the model's outputs."""
        values = {target.output: make(target) for target in self._layout.targets}
        if all(value is None for value in values.values()):
            return None
        if None in values:
            return values[None]
        if self._outputs is None:
            return values
        return keras.tree.map_structure(values.get, self._outputs)

    def _label(self, target: Target, columns: Tensors) -> Any:
        return self._side_by_side(target.label, columns) if target.label else None

    def _weight(self, target: Target, columns: Tensors) -> Any:
        weight = None if target.weight is None else tf.cast(columns[target.weight], self._floatx)
        if target.class_weight is None:
            return weight
        by_class = _class_weights(self._label(target, columns), target.class_weight, self._floatx)
        if weight is None:
            return by_class
        return weight * tf.reshape(by_class, [-1] + [1] * (weight.shape.rank - 1))


def _declared_inputs(model: Any) -> Any:
    """The model's `keras.Input`s in their structure, or `None` if it has none."""
    if isinstance(model, keras.Sequential):
        inputs = getattr(model, "inputs", None)
        return inputs[0] if inputs and len(inputs) == 1 else inputs
    return model.input if isinstance(model, keras.Function) else None


def _output_names(model: Any) -> Any:
    """The names of the model's outputs in their structure, or `None` if only a call can tell."""
    if not isinstance(model, keras.Function):
        return None
    names = [
        path[-1] if path and isinstance(path[-1], str) else name
        for (path, _), name in zip(
            keras.tree.flatten_with_path(model.output), model.output_names, strict=True
        )
    ]
    return keras.tree.pack_sequence_as(model.output, names)


def _fitted_shape(column: Column, spec: Any) -> tuple[int, ...]:
    """The shape in which a row of `column` fits the input `spec`."""
    have, want = column.shape, tuple(spec.shape[1:])
    if (column.dtype == STRING) != (spec.dtype == "string"):
        raise InputError(
            f"Column {column.name!r} is {column.dtype}, but the model's input {spec.name!r} takes "
            f"{spec.dtype}. Set the dtype of its keras.Input, or choose columns with features=[...]."
        )
    for shape in (have, (*have, 1)):
        if len(shape) == len(want) and all(
            w in (None, s) for s, w in zip(shape, want, strict=True)
        ):
            return shape
    # Files often hold an image or a matrix as one flat list. Other reshapes would scramble it.
    if None not in want and math.prod(have) == math.prod(want) and min(len(have), len(want)) <= 1:
        return want
    raise InputError(
        f"Rows of {column.name!r} have shape {have}, but the model's input {spec.name!r} takes "
        f"{want}. Change the shape of its keras.Input, or choose columns with features=[...]."
    )


def _class_weights(label: Any, weights: Sequence[tuple[int, float]], dtype: str) -> Any:
    """Keras's rule: a label with several values is one-hot, and an unlisted class weighs 1."""
    if label.shape.rank == 2 and label.shape[1] > 1:
        classes = tf.argmax(label, axis=1)
    else:
        classes = tf.cast(tf.round(tf.cast(tf.reshape(label, [-1]), tf.float64)), tf.int64)
    keys = tf.constant([key for key, _ in weights], tf.int64)
    values = tf.constant([value for _, value in weights], dtype)
    at = tf.minimum(tf.searchsorted(keys, classes), len(weights) - 1)
    return tf.where(tf.gather(keys, at) == classes, tf.gather(values, at), tf.ones((), dtype))
