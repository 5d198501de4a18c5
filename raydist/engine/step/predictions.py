"""Defines the steps that return tensors, and among them the two forms of a prediction."""

import abc
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.compat import keras2_compat, keras_compat, tf_compat
from raydist.engine.inputs.converters import output_names
from raydist.engine.inputs.features import flat_columns
from raydist.engine.model.resolved import ResolvedSpec, as_python
from raydist.engine.step.batch import Batch
from raydist.engine.step.program import BatchForm
from raydist.engine.step.seams import SeamMarker
from raydist.engine.types import Array, Nest, Tensor
from raydist.errors import ModelError

NamedTensors = dict[Hashable, Tensor]
"""Dense tensors by name. Each has at least one axis."""


class ReturningStep(abc.ABC):
    """Computes tensors from a global batch, as one process would. It is called while tracing.

    The defaults are those of Keras's `predict`.
    """

    @abc.abstractmethod
    def __call__(self, batch: Batch) -> NamedTensors: ...

    def check(self, form: BatchForm) -> None:  # noqa: B027
        """Raises if the step needs sizes that the form leaves open."""

    def marker(self, resolved: ResolvedSpec) -> SeamMarker:
        """Returns what records the seams of a trace."""
        return SeamMarker(resolved)

    def stream(self, rows: Tensor, first_rows: Tensor) -> Tensor:
        """Returns which of its counters a random op uses. Keras traces again for a second size."""
        return tf.cast(tf.not_equal(rows, first_rows), tf.int32)

    def first_site(self, random_ops: int) -> int:
        """Returns where the counters of the step's random ops begin, given how many those are."""
        return 0


class NestedResult:
    """Flattens what a step returns to dense tensors, and rebuilds it from their values.

    Attributes:
        structure: What the step returned, with a spec that fits all traces for each tensor.
    """

    structure: Nest = None

    def flatten(self, returned: Nest) -> NamedTensors:
        """Returns the tensors by their positions. One with no known axis is given one."""
        tensors = tf.nest.map_structure(_as_tensor, returned)
        specs = tf.nest.map_structure(_spec_of, tensors)
        earlier = specs if self.structure is None else self.structure
        self.structure = tf.nest.map_structure(_fitting_both, specs, earlier)
        leaves = tf.nest.flatten(tensors, expand_composites=True)
        self._dtypes = [leaf.dtype if leaf is not None else None for leaf in leaves]
        return {
            (at, bool(leaf.shape.rank)): leaf if leaf.shape.rank else tf.expand_dims(leaf, 0)
            for at, leaf in enumerate(leaves)
            if leaf is not None
        }

    def rebuild(self, values: Mapping[Any, Array], *, as_tensors: bool = False) -> Nest:
        """Returns the step's result, given an array for each name from `flatten`."""
        leaves: list[Any] = [None] * len(self._dtypes)
        for (at, has_axis), value in values.items():
            array = value if has_axis else value[0]
            leaves[at] = tf.constant(array, self._dtypes[at]) if as_tensors else array
        return tf.nest.pack_sequence_as(self.structure, leaves, expand_composites=True)

    @property
    def is_dense(self) -> bool:
        specs = tf.nest.flatten(self.structure)
        return all(isinstance(each, tf.TensorSpec) and each.shape.rank for each in specs)


def _as_tensor(leaf: object) -> Tensor:
    if leaf is None or isinstance(leaf, tf.Operation):
        return None
    is_variable = isinstance(leaf, tf.Variable | keras.Variable)
    is_composite = isinstance(leaf, tf_compat.CompositeTensor) and not is_variable
    return leaf if is_composite else tf.convert_to_tensor(leaf)


def _spec_of(leaf: Tensor) -> tf.TypeSpec | None:
    return None if leaf is None else tf.type_spec_from_value(leaf)


def _fitting_both(new: tf.TypeSpec | None, old: tf.TypeSpec | None) -> tf.TypeSpec | None:
    return (new and old and new.most_specific_common_supertype([old])) or new


class KerasPredictStep(ReturningStep):
    """Calls a model's `predict_step` as Keras's `predict` does, and keeps its result's structure."""

    def __init__(self, resolved: ResolvedSpec) -> None:
        self._model = resolved.model
        self.result = NestedResult()

    def __call__(self, batch: Batch) -> NamedTensors:
        return self.result.flatten(as_python(self._model.predict_step, eager=False)(batch.element))

    def stream(self, rows: Tensor, first_rows: Tensor) -> Tensor:
        is_keras2 = isinstance(self._model, keras2_compat.StandIn)
        # Keras 2 takes all batches with one trace.
        return tf.constant(0) if is_keras2 else super().stream(rows, first_rows)

    def joined(
        self, stretches: Sequence[Mapping[Hashable, Array]], *, as_tensors: bool = False
    ) -> Nest:
        """Returns what Keras's `predict` would, given the values of consecutive steps."""

        def join(*parts: Any) -> Any:
            if parts[0] is None:
                return None
            is_alike = all(isinstance(x, np.ndarray) and x.ndim for x in parts)
            if is_alike and len({x.shape[1:] for x in parts}) == 1:
                whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
                return tf.constant(whole) if as_tensors else whole
            whole = keras_compat.concat_batches(list(map(_as_tensor, parts)))
            return whole.numpy() if isinstance(whole, tf.Tensor) and not as_tensors else whole

        with tf.device("CPU:0"):
            return tf.nest.map_structure(join, *map(self.result.rebuild, stretches))


class ColumnsStep(ReturningStep):
    """Predicts named columns, in the form of `flat_columns`."""

    def __init__(self, resolved: ResolvedSpec) -> None:
        self._resolved = resolved

    def __call__(self, batch: Batch) -> NamedTensors:
        check_predicts(self._resolved)
        return flat_columns(columns_of(self._resolved, batch))


def check_predicts(resolved: ResolvedSpec) -> None:
    if resolved.spec.predict_step is None and resolved.model is None:
        raise ModelError(
            "There is no model. Say what to predict with raydist.ModelSpec(predict_step=...)."
        )


def columns_of(resolved: ResolvedSpec, batch: Batch) -> dict[str, Tensor]:
    """Predicts one batch, with the model or a `predict_step`, and names each of the outputs."""
    model = resolved.model
    if step := resolved.spec.predict_step:
        result = as_python(step, eager=tf.executing_eagerly())(batch)
        if not isinstance(result, Mapping):
            raise ModelError(f"predict_step must return a dict of columns; got {result!r:.80}.")
        return dict(result)
    if keras_compat.overrides(model, "predict_step"):
        predict_step = as_python(model.predict_step, eager=tf.executing_eagerly())
        outputs = predict_step(keras.utils.pack_x_y_sample_weight(batch.inputs))
    else:
        outputs = keras_compat.call(model, batch.inputs, training=False)
    if not keras.tree.is_nested(outputs):
        return {"prediction": outputs}
    is_own = keras_compat.has_own_method(keras2_compat.original_of(model), "predict_step")
    declaring = model.outline() if isinstance(model, keras2_compat.StandIn) else model
    names = None if is_own else output_names(declaring)
    if not names:
        names = [
            "_".join(map(str, path if isinstance(path[0], str) else ("prediction", *path)))
            for path, _ in keras.tree.flatten_with_path(outputs)
        ]
    return dict(zip(keras.tree.flatten(names), keras.tree.flatten(outputs), strict=True))
