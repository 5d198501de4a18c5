"""Predictions from a checkpoint, with no strategy: for `predict`, and as a signature to export."""

from collections.abc import Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from raydist.checkpoint.preparation import Preparation
from raydist.data.schema import Column, Schema, Shard
from raydist.engine import serving_inputs
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat
from raydist.engine.compat.keras_compat import overrides
from raydist.engine.inputs.batches import (
    BatchLocation,
    BatchReader,
    ReadyBatch,
    rows_in,
    whole_batches,
)
from raydist.engine.inputs.binding import Binding
from raydist.engine.inputs.declared import output_names
from raydist.engine.inputs.epochs import first_epoch
from raydist.engine.inputs.staging import Stager
from raydist.engine.model.resolved import ResolvedSpec, as_python
from raydist.engine.step.batch import Batch
from raydist.engine.types import Array, Function, Nest, Tensor, TfFunction
from raydist.errors import ModelError
from raydist.messages import InputFn

Predictions = dict[str, Array]
TensorColumns = dict[str, Tensor]


class Predictor:
    """A model's predictions, or those of its `predict_step`, as named columns."""

    def __init__(self, resolved: ResolvedSpec, step: int, *, eager: bool) -> None:
        self._model, self._step_fn = model, step_fn = resolved.model, resolved.spec.predict_step
        if step_fn is None and model is None:
            raise ModelError(
                "There is no model. Say what to predict with raydist.ModelSpec(predict_step=...)."
            )
        self._stager = Stager(model, Replicas(), resolved.is_custom)
        self._step = step
        self._eager = eager
        self._functions: dict[Schema, Function] = {}

    def predict(self, shard: Shard) -> Iterator[Predictions]:
        """For each batch of the shard."""
        if shard.schema not in self._functions:
            binding = self._stager.reader(shard.schema)
            binding.check(shard)
            self._functions[shard.schema] = self._compiled(
                lambda packed, *span: self._columns(binding, packed, BatchLocation(*span)),
                input_signature=[binding.signature, *[tf.TensorSpec((), tf.int32)] * 3],
            )
        function = self._functions[shard.schema]
        (packed,) = self._stager.stage(shard).rows.packed
        for span in map(BatchLocation, *whole_batches(shard.slices)):
            yield _as_arrays(function(packed, *map(tf.constant, span)), span.stop - span.start)

    def predict_pipeline(self, source: InputFn, keep: Sequence[str]) -> Iterator[Predictions]:
        function = self._compiled(lambda x: self._of_batch(x, x), reduce_retracing=True)
        for element in first_epoch(source):
            features = element[0] if isinstance(element, tuple) else element
            if keep and not (isinstance(features, Mapping) and set(keep) <= set(features)):
                raise ModelError(
                    "To keep columns, the input_fn must yield a dict of features that has them."
                )
            kept = {name: features[name] for name in keep}
            yield _as_arrays(function(features) | kept, int(rows_in(features)))

    def bind(self, columns: Sequence[Column]) -> Binding:
        """Matches the columns that the job was trained on to the model."""
        names = tuple(column.name for column in columns)
        schema = Schema(tuple(columns), names, features_given=True)
        return Binding(self._stager.model, schema, custom=self._stager.custom)

    def on_columns(self, columns: Sequence[Column], preparation: Preparation) -> TfFunction:
        """A `tf.function` that takes a tensor for each column, and treats them as training did."""
        binding = self.bind(columns)
        by_name = binding.feature_converters
        names = serving_inputs.input_names(list(by_name))
        signature = list(map(serving_inputs.column_spec, by_name.values(), names))

        def serve(*tensors: Tensor) -> TensorColumns:
            features = {
                name: serving_inputs.prepare_column(converter, values, preparation)
                for (name, converter), values in zip(by_name.items(), tensors, strict=True)
            }
            if not self._stager.custom:
                serving_inputs.check_casts(binding.input_converters, features)
            return self._of_batch(binding.inputs_from(features), features, binding)

        return tf.function(serve, signature, autograph=False)

    def on_inputs(self, inputs: Nest) -> TfFunction:
        """A `tf.function` that takes what an `input_fn` gave as features. `inputs` are their specs."""
        paths, specs = zip(*keras.tree.flatten_with_path(inputs), strict=True)
        names = serving_inputs.input_names(["_".join(map(str, path)) or "inputs" for path in paths])
        signature = [
            tf.TensorSpec(spec.shape, spec.dtype, name)
            for spec, name in zip(specs, names, strict=True)
        ]

        def serve(*tensors: Tensor) -> TensorColumns:
            features = keras.tree.pack_sequence_as(inputs, tensors)
            return self._of_batch(features, features)

        return tf.function(serve, signature, autograph=False)

    def _compiled(self, fn: Function, **options: object) -> Function:
        return fn if self._eager else tf.function(fn, autograph=False, **options)

    def _of_batch(
        self, inputs: Nest, features: Nest, source: BatchReader | None = None
    ) -> TensorColumns:
        span = BatchLocation(0, 0, tf.cast(rows_in(features), tf.int32))
        return self._columns(ReadyBatch(source), ((inputs, None, None), features), span)

    def _columns(self, reader: BatchReader, packed: Nest, span: BatchLocation) -> TensorColumns:
        size = span.stop - span.start
        step = tf.constant(self._step, tf.int64)
        batch = Batch(reader, packed, span, size, size, tf.constant(0), step, training=False)
        if self._step_fn:
            result = as_python(self._step_fn, eager=tf.executing_eagerly())(batch)
            if not isinstance(result, Mapping):
                raise ModelError(f"predict_step must return a dict of columns; got {result!r:.80}.")
            return dict(result)
        if is_own := overrides(self._model, "predict_step"):
            predict_step = as_python(self._model.predict_step, eager=tf.executing_eagerly())
            outputs = predict_step(keras.utils.pack_x_y_sample_weight(batch.inputs))
        else:
            outputs = keras_compat.call(self._model, batch.inputs, training=False)
        if not keras.tree.is_nested(outputs):
            return {"prediction": outputs}
        names = (not is_own and output_names(self._model)) or [
            "_".join(map(str, path if isinstance(path[0], str) else ("prediction", *path)))
            for path, _ in keras.tree.flatten_with_path(outputs)
        ]
        return dict(zip(keras.tree.flatten(names), keras.tree.flatten(outputs), strict=True))


def _as_arrays(columns: TensorColumns, rows: int) -> Predictions:
    result = {}
    for name, value in columns.items():
        value = tf.cast(value, tf.float32) if value.dtype == tf.bfloat16 else value
        result[name] = array = np.asarray(value.numpy())
        if array.shape[:1] != (rows,):
            raise ModelError(
                f"The prediction {name!r} has shape {array.shape}, but its batch has {rows} rows."
            )
    return result
