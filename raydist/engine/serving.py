"""Predictions from a checkpoint, with no strategy: for `predict`, and as a signature to export."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from raydist.data.schema import Column, Schema, Shard
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat
from raydist.engine.inputs import converters, pipeline
from raydist.engine.inputs.binding import Binding, output_names
from raydist.engine.inputs.epochs import Epochs
from raydist.engine.model.resolved import ResolvedSpec, as_python, overrides
from raydist.engine.step.batch import Batch
from raydist.engine.step.microbatches import Reader
from raydist.errors import ModelError
from raydist.messages import InputFn

Predictions = dict[str, NDArray[Any]]


class Predictor:
    def __init__(self, program: ResolvedSpec, step: int, *, eager: bool) -> None:
        model, own = program.model, program.spec.predict_step
        if own is None and (model is None or overrides(model, "predict_step")):
            lack = (
                "There is no model"
                if model is None
                else f"{type(model).__name__} overrides predict_step"
            )
            raise ModelError(
                f"{lack}. Say what to predict with raydist.ModelSpec(predict_step=...)."
            )
        self._program, self._step, self._eager = program, step, eager
        self._functions: dict[Schema, tuple[Binding, Any]] = {}

    def predict(self, shard: Shard) -> Iterator[Predictions]:
        """For each batch of the shard."""
        if shard.layout not in self._functions:
            binding = Binding(self._program.model, shard.layout, custom=self._program.is_custom)
            binding.try_on(shard)
            scalar = tf.TensorSpec((), tf.int32)

            def compute(packed: Any, element: Any, start: Any, size: Any) -> Any:
                return self._columns(binding, (packed, element, start, start + size), size)

            compiled = tf.function(
                compute, [binding.signature, scalar, scalar, scalar], autograph=False
            )
            self._functions[shard.layout] = binding, compute if self._eager else compiled
        binding, function = self._functions[shard.layout]
        (packed,) = Replicas().place(binding.pack(shard, set()), to_device=True)
        for element, (start, size) in enumerate(
            zip(shard.slices.starts.ravel(), shard.slices.totals, strict=True)
        ):
            yield _as_arrays(function(packed, *map(tf.constant, (element, start, size))), size)

    def predict_pipeline(self, source: InputFn, keep: Sequence[str]) -> Iterator[Predictions]:
        def compute(features: Any) -> Any:
            size = tf.cast(pipeline.rows_in(features), tf.int32)
            return self._columns(_Given(features, features), (None, 0, 0, size), size)

        function = (
            compute if self._eager else tf.function(compute, autograph=False, reduce_retracing=True)
        )
        for element in Epochs(source).dataset(0, tf.distribute.InputContext()):
            features = element[0] if isinstance(element, tuple) else element
            if keep and not (isinstance(features, Mapping) and set(keep) <= set(features)):
                raise ModelError(
                    "To keep columns, the input_fn must yield a dict of features that has them."
                )
            rows = int(pipeline.rows_in(features))
            yield _as_arrays(
                {**function(features), **{name: features[name] for name in keep}}, rows
            )

    def on_columns(self, columns: Sequence[Column]) -> Any:
        """A `tf.function` that takes a tensor for each column, as the rows of the input had them."""
        layout = Schema(tuple(columns), tuple(each.name for each in columns), True, ())
        binding = Binding(self._program.model, layout, custom=self._program.is_custom)
        own = binding.feature_slots
        signature = [
            tf.TensorSpec((None, *slot.shape), slot.dtype, re.sub(r"\W", "_", name, flags=re.A))
            for name, slot in own.items()
        ]

        def serve(*tensors: Any) -> Any:
            features = {
                name: tf.RaggedTensor.from_tensor(each, padding=slot.padding())
                if slot.form == converters.RAGGED
                else each
                for (name, slot), each in zip(own.items(), tensors, strict=True)
            }
            size = tf.shape(tensors[0])[0]
            return self._columns(
                _Given(binding.inputs_from(features), features, binding), (None, 0, 0, size), size
            )

        return tf.function(serve, signature, autograph=False)

    def on_inputs(self, inputs: Any) -> Any:
        """A `tf.function` that takes what an `input_fn` gave as features. `inputs` are their specs."""
        paths = keras.tree.flatten_with_path(inputs)
        signature = [
            tf.TensorSpec(
                each.shape, each.dtype, re.sub(r"\W", "_", "_".join(map(str, path))) or "inputs"
            )
            for path, each in paths
        ]

        def serve(*tensors: Any) -> Any:
            features, size = keras.tree.pack_sequence_as(inputs, tensors), tf.shape(tensors[0])[0]
            return self._columns(_Given(features, features), (None, 0, 0, size), size)

        return tf.function(serve, signature, autograph=False)

    def _columns(self, reader: Reader, where: tuple[Any, ...], size: Any) -> dict[str, Any]:
        model, own = self._program.model, self._program.spec.predict_step
        batch = Batch(reader, where, size, size, tf.constant(self._step, tf.int64), training=False)
        if own:
            result = as_python(own, eager=tf.executing_eagerly())(batch)
            if not isinstance(result, Mapping):
                raise ModelError(f"predict_step must return a dict of columns; got {result!r:.80}.")
            return dict(result)
        outputs = keras_compat.call(model, batch.inputs, training=False)
        if not keras.tree.is_nested(outputs):
            return {"prediction": outputs}
        paths = keras.tree.flatten_with_path(outputs)
        fallback = [
            "_".join(map(str, path if isinstance(path[0], str) else ("prediction", *path)))
            for path, _ in paths
        ]
        names = output_names(model)
        return dict(
            zip(
                fallback if names is None else keras.tree.flatten(names),
                (each for _, each in paths),
                strict=True,
            )
        )


class _Given:
    """A `Reader` of one batch that is at hand."""

    signature = None

    def __init__(self, inputs: Any, features: Any, binding: Binding | None = None) -> None:
        self._inputs, self._features, self._binding = inputs, features, binding

    def batch(self, packed: Any, element: Any, start: Any, stop: Any) -> tuple[Any, Any, Any]:
        return self._inputs, None, None

    def features(self, packed: Any, element: Any, start: Any, stop: Any) -> Any:
        return self._features

    def require_inputs(self) -> None:
        if self._binding:
            self._binding.require_inputs()


def _as_arrays(columns: Mapping[str, Any], rows: int) -> Predictions:
    result = {}
    for name, value in columns.items():
        value = tf.cast(value, tf.float32) if value.dtype == tf.bfloat16 else value
        result[name] = array = np.asarray(value.numpy())
        if array.shape[:1] != (rows,):
            raise ModelError(
                f"The prediction {name!r} has shape {array.shape}, but its batch has {rows} rows."
            )
    return result
