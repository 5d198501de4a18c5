"""Reaches the private parts of Keras's preprocessing layers, to adapt them and to pickle them."""

from typing import Any

import keras
import tensorflow as tf
from keras.src.utils import naming

from raydist.engine.compat import keras_compat, pickling
from raydist.engine.types import Layer, Tensor

LOOKUPS = keras.layers.StringLookup, keras.layers.IntegerLookup
ADAPTABLE = (
    keras.layers.Normalization,
    *LOOKUPS,
    keras.layers.TextVectorization,
    keras.layers.Discretization,
    keras.utils.FeatureSpace,
)
"""The classes of Keras that have an `adapt`."""


def lookup_of(layer: Layer) -> Layer:
    """Returns the layer that holds the vocabulary, which a `TextVectorization` has within it."""
    return layer._lookup_layer if isinstance(layer, keras.layers.TextVectorization) else layer


def vocabulary(layer: Layer) -> list[str]:
    """Describes each of a layer's tokens in order, even if they are bytes that it can't decode."""
    try:
        return list(map(str, layer.get_vocabulary()))
    except UnicodeDecodeError:
        keys, values = (each.numpy().tolist() for each in lookup_of(layer).lookup_table.export())
        return list(map(str, sorted(zip(values, keys, strict=True))))


def has_given_vocabulary(layer: Layer) -> bool:
    return bool(layer._has_input_vocabulary)


def splits(layer: Layer) -> bool:
    """Returns whether a `TextVectorization` splits each string into tokens."""
    return layer._split is not None


def tokens(layer: Layer, texts: Tensor) -> Tensor:
    """Standardizes and splits texts, and makes n-grams, as a `TextVectorization` does."""
    return layer._preprocess(texts)


def finish_adapting(space: Layer) -> None:
    """Does what a `FeatureSpace`'s `adapt` does once its preprocessors have their state."""
    space._is_adapted = True
    space.get_encoded_features()
    space.built = True
    space._sublayers_built = True


def reserve_name(layer: Layer) -> None:
    """Keeps Keras from giving a later layer the same name, if this one's is from its counter."""
    if keras_compat.has_default_name(layer):
        prefix = keras_compat.default_name(layer)
        number = int(layer.name.removeprefix(prefix).lstrip("_") or 0)
        for _ in range(number + 1):
            if naming.uniquify(prefix) == layer.name:
                break


class AdaptedLayerReducer:
    """Pickles adaptable layers with all that is in them by their attributes, for one pickle.

    Keras's own pickling writes a vocabulary as lines of text, which loses or refuses some tokens,
    and it loses the functions of a `TextVectorization`.
    """

    def __init__(self) -> None:
        # This keeps each object alive, so that no id is reused.
        self._inside: dict[int, object] = {}

    def __call__(self, obj: object) -> Any:
        """Returns how to pickle an object, or `NotImplemented` if it is no part of such a layer."""
        if not (issubclass(type(obj), ADAPTABLE) or id(obj) in self._inside):
            return NotImplemented
        reduced = pickling.reduce(obj)
        if reduced is None or len(reduced) == 2:
            return reduced or NotImplemented
        make, arguments, state, *_, fill = reduced
        if isinstance(obj, keras.utils.FeatureSpace):
            # Symbolic tensors lead to the graph of every model that has used them.
            state[0].update(inputs=None, encoded_features=None)
        if isinstance(obj, keras.Layer):
            # An export sets these, which must not look like a change of the layer.
            for name in ("train_function", "test_function", "predict_function"):
                state[0].pop(name, None)
        self._note(state)
        return make, arguments, (fill, state), None, None, _fill

    def _note(self, value: object) -> None:
        """Notes the objects in an object's state, so that they are pickled in the same way."""
        if type(value) in (dict, list, tuple):
            members: Any = value
            for member in members.values() if isinstance(value, dict) else members:
                self._note(member)
        elif hasattr(value, "__dict__"):
            self._inside[id(value)] = value


def _fill(obj: Any, how: tuple[Any, Any]) -> None:
    """Sets an unpickled object's state, and makes anew what was left out of it."""
    fill, state = how
    fill(obj, state)
    if isinstance(obj, keras.utils.FeatureSpace):
        features = obj.features.items()
        obj.inputs = {name: obj._feature_to_input(name, feature) for name, feature in features}
    if isinstance(obj, keras.Layer):
        # A SavedModel holds only the tables and variables that TensorFlow saw being assigned.
        for name, value in list(vars(obj).items()):
            if isinstance(
                value, keras.Layer | tf.Variable | tf.saved_model.experimental.TrackableResource
            ):
                obj._track_trackable(value, name, overwrite=True)
