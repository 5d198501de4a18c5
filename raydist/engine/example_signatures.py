"""Makes the signatures that take serialized `tf.train.Example`s, under Estimator's names.

TensorFlow Serving's Predict call takes any signature. Its Classify and Regress calls need an input
named `inputs`, and outputs named `classes` and `scores`, or `outputs`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.checkpoint.record import Preparation, Record
from raydist.data.schema import STRING, Column
from raydist.engine import serving
from raydist.engine.inputs import example_parsing
from raydist.engine.inputs.converters import DENSE, PADDED, RAGGED, FeatureConverter
from raydist.engine.model import build
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.serving import Predictor, TensorColumns
from raydist.engine.types import Function, Json, Tensor, TfFunction
from raydist.util.log import logger

Converters = Mapping[str, FeatureConverter]


def signatures(resolved: ResolvedSpec, record: Record) -> dict[str, TfFunction]:
    """Returns the signatures by name. There are none if an `Example` can't hold the model's rows."""
    predict = _ExamplePredictor(resolved, record.step).on_examples(record)
    if predict is None:
        return {}
    found = {"predict": predict}
    outputs = list(predict.get_concrete_function().structured_outputs.values())
    output = outputs[0]
    if len(outputs) > 1 or not output.dtype.is_floating or output.shape.rank not in (1, 2):
        return found
    width = output.shape[1] if output.shape.rank == 2 else 1

    def values(examples: Tensor) -> Tensor:
        (only,) = predict(examples).values()
        return tf.reshape(tf.cast(only, tf.float32), [-1, width])

    if width == 1:
        found["regression"] = _taking("inputs", lambda inputs: {"outputs": values(inputs)})
    loss = _cross_entropy(resolved)
    if width and loss is not None:
        classes = next(iter(record.classes.values()), ())
        found["classification"] = _taking(
            "inputs", lambda inputs: _classified(values(inputs), loss, classes)
        )
    return found


class _ExamplePredictor(Predictor):
    """Predicts from serialized `Example`s, whose features it prepares as the default signature does."""

    def on_examples(self, record: Record) -> TfFunction | None:
        """Returns a `tf.function` of a vector of `Example`s, or `None` if there can be none."""
        binding = self.bind(record.features) if record.features else None
        converters = binding.feature_converters if binding else _of_input_fn(record.inputs)
        if not converters or not all(map(example_parsing.can_hold, converters.values())):
            logger.debug("the export takes no tf.Examples, which can't hold the model's inputs")
            return None

        def serve(serialized: Tensor) -> TensorColumns:
            given = record.preparation.get("defaults", {}) if binding else {}
            defaults = {
                name: _as_tensor(given[name], converter.dtype)
                for name, converter in converters.items()
                if name in given
            }
            columns, lengths = example_parsing.parse(serialized, converters, defaults)
            features = {}
            for name, converter in converters.items():
                values = columns[name]
                if binding:
                    values = _prepared(converter, values, record.preparation)
                if converter.form == RAGGED:
                    values = tf.RaggedTensor.from_tensor(values, lengths[name])
                features[name] = values
            if binding is None:
                return self._of_batch(features, features)
            if not self._stager.custom:
                serving.check_casts(binding.input_converters, features)
            return self._of_batch(binding.inputs_from(features), features, binding)

        return _taking("examples", serve)


def _of_input_fn(inputs: Json) -> Converters | None:
    """Describes an `input_fn`'s features as columns, if they are a dict of dense or ragged ones."""
    specs = build.symbolic(inputs, is_open=True)
    if not isinstance(specs, Mapping):
        return None
    converters = {}
    for name, spec in specs.items():
        if not (isinstance(name, str) and isinstance(spec, keras.KerasTensor)) or spec.sparse:
            return None
        shape = tuple(spec.shape[1:])
        form = PADDED if shape[:1] == (None,) else DENSE
        column = Column(name, spec.dtype, shape)
        converters[name] = FeatureConverter(
            (column,), spec.dtype, RAGGED if spec.ragged else form, shape
        )
    return converters


def _as_tensor(default: Json, dtype: str) -> Tensor:
    """Converts a default that a job has stored, where bytes are held as text."""
    if dtype != STRING:
        return tf.cast(np.asarray(default), dtype)
    texts = keras.tree.map_structure(lambda text: text.encode(errors="surrogateescape"), default)
    return tf.constant(texts, tf.string)


def _prepared(converter: FeatureConverter, values: Tensor, preparation: Preparation) -> Tensor:
    """Fills and pads a column as the default signature does, but leaves ragged lists padded.

    Their lengths are known here, so such a list may end in the value that pads.
    """
    if converter.form != RAGGED:
        return serving.prepare_column(converter, values, preparation)
    # A list in the place of a row of NaN would change that row's length.
    has_list = isinstance(preparation.get("defaults", {}).get(converter.columns[0].name), list)
    padded = dataclasses.replace(converter, form=PADDED)
    return serving.prepare_column(padded, values, Preparation() if has_list else preparation)


def _cross_entropy(resolved: ResolvedSpec) -> dict[str, Any] | None:
    """Returns the settings of the model's compiled loss, if that is a cross-entropy of its output."""
    losses = keras.tree.flatten(getattr(resolved.model, "loss", None))
    if len(losses) != 1 or losses[0] is None or resolved.spec.predict_step:
        return None
    loss = keras.losses.get(losses[0])
    name = getattr(loss, "__name__", type(loss).__name__).lower()
    if "crossentropy" not in name:
        return None
    settings = loss.get_config() if isinstance(loss, keras.Loss) else {}
    return {"is_binary": "binary" in name, "from_logits": settings.get("from_logits", False)}


def _classified(values: Tensor, loss: Mapping[str, Any], classes: Sequence[Any]) -> TensorColumns:
    """Returns each class's name and probability, for each row."""
    scores = values
    if loss["from_logits"]:
        scores = tf.sigmoid(values) if loss["is_binary"] else tf.nn.softmax(values)
    if scores.shape[1] == 1:
        scores = tf.concat([1 - scores, scores], axis=1)
    count = scores.shape[1]
    names = [str(each) for each in (classes if len(classes) == count else range(count))]
    return {"classes": tf.tile([names], [tf.shape(scores)[0], 1]), "scores": scores}


def _taking(name: str, serve: Function) -> TfFunction:
    """Returns a traced `tf.function` whose one input is a vector of strings with this name."""
    function = tf.function(serve, [tf.TensorSpec((None,), tf.string, name)], autograph=False)
    function.get_concrete_function()
    return function
