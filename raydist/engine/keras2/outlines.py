"""Describes a Keras 2 model's inputs, outputs and losses, to which an `Input`'s columns are matched."""

from typing import Any

import keras
import tensorflow as tf

from raydist.engine.compat import keras2_compat, keras_compat
from raydist.engine.compat.keras2_compat import Keras2Object
from raydist.engine.types import KerasModel, Nest, Tensor


def of(model: Keras2Object) -> KerasModel:
    """Returns a Keras 3 model with no weights that declares what this one does."""
    with keras_compat.fresh_globals():
        if keras2_compat.is_functional(model):
            outline = _functional(model)
        elif isinstance(model, keras2_compat.library().Sequential):
            outline = keras.Sequential()
        else:
            outline = _Subclassed(model)
    losses = _plain(getattr(model, "loss", None) or None)
    keras_compat.set_untracked(outline, "loss", tf.nest.map_structure(_loss, losses))
    if keras2_compat.overrides(model, "compute_loss"):
        keras_compat.set_untracked(outline, "compute_loss", model.compute_loss)
    return outline


def _functional(model: Keras2Object) -> KerasModel:
    given, returned = map(_plain, keras2_compat.inputs_and_outputs(model))
    inputs = list(map(_input, tf.nest.flatten(given), model.input_names))
    pairs = zip(tf.nest.flatten(returned), model.output_names, strict=True)
    outputs = [_Output(tensor, name)(inputs) for tensor, name in pairs]
    return keras.Model(
        tf.nest.pack_sequence_as(given, inputs), tf.nest.pack_sequence_as(returned, outputs)
    )


def _plain(nest: Nest) -> Nest:
    """Returns a nest with plain lists and dicts, in place of those that TensorFlow tracks."""
    if isinstance(nest, dict):
        return {key: _plain(each) for key, each in nest.items()}
    if isinstance(nest, list | tuple):
        return (list if isinstance(nest, list) else tuple)(map(_plain, nest))
    return nest


def _input(tensor: Keras2Object, name: str) -> keras.KerasTensor:
    return keras.Input(
        batch_shape=tuple(tensor.shape),
        dtype=tensor.dtype.name,
        sparse=isinstance(tensor.type_spec, tf.SparseTensorSpec),
        ragged=isinstance(tensor.type_spec, tf.RaggedTensorSpec),
        name=name.replace("/", "_"),
    )


def _loss(loss: object) -> object:
    """Returns Keras 3's loss of class indices for Keras 2's, since labels are checked against it."""
    if isinstance(loss, keras2_compat.library().losses.SparseCategoricalCrossentropy):
        ignored = loss.get_config().get("ignore_class")
        return keras.losses.SparseCategoricalCrossentropy(ignore_class=ignored)
    return loss


class _Output(keras.Layer):  # type: ignore[misc]
    """Declares one output, with its name, shape and type."""

    def __init__(self, like: Keras2Object, name: str) -> None:
        super().__init__(name=name.replace("/", "_"))
        self._declared = tuple(like.shape), like.dtype.name

    def compute_output_spec(self, inputs: Nest) -> keras.KerasTensor:
        return keras.KerasTensor(*self._declared)

    def call(self, inputs: Nest) -> Tensor:
        raise AssertionError("An outline computes nothing.")


class _Subclassed(keras.Model):  # type: ignore[misc]
    """Declares nothing, as a subclassed model doesn't, but can be called to find the outputs."""

    def __init__(self, model: Keras2Object) -> None:
        super().__init__()
        keras_compat.set_untracked(self, "_original", model)

    def call(self, inputs: Nest) -> Any:
        return self._original(inputs, training=False)
