"""Handles the preprocessing layers that were adapted outside `model_fn`, and that it uses.

No step writes to their state, so each worker can keep a plain copy of it.
"""

import zlib
from collections.abc import Callable, Iterable, Sequence

import keras
import numpy as np

from raydist.engine.compat import keras_compat, preprocessing_compat
from raydist.engine.model import reachable
from raydist.engine.types import Layer
from raydist.recipe import code
from raydist.recipe.phases import Settings


def given_to(model_fn: Callable[[], object]) -> list[Layer]:
    """Returns such layers in the function's params, closure and globals, with the layers in them."""
    # The driver wraps the function in a `PinnedFunction`, which the search doesn't look into.
    function = getattr(model_fn, "fn", model_fn)
    owners = reachable.find({"model_fn": function}).owners.values()
    found = [each for each in owners if isinstance(each, preprocessing_compat.ADAPTABLE)]
    return [layer for each in found for layer in keras_compat.all_layers(each)]


def among(layers: Iterable[Layer], given: Sequence[Layer]) -> list[Layer]:
    """Returns those of a model's layers that were given to its `model_fn`, in the model's order."""
    ids = set(map(id, given))
    return [layer for layer in layers if id(layer) in ids]


def constant_weights(layers: Iterable[Layer]) -> set[int]:
    """Returns the ids of the variables in which these layers hold what they were adapted to."""
    norms = (layer for layer in layers if isinstance(layer, keras.layers.Normalization))
    return {id(each) for layer in norms for each in layer.non_trainable_weights}


def checksums(layers: Iterable[Layer]) -> dict[str, int]:
    """Returns a checksum of each layer's bins or tf-idf weights, which a model's weights rely on."""
    found = {}
    for layer in layers:
        if isinstance(layer, keras.layers.Discretization) and layer.bin_boundaries is not None:
            found[f"{layer.name}'s bins"] = layer.bin_boundaries
        elif isinstance(layer, preprocessing_compat.LOOKUPS) and hasattr(layer, "idf_weights"):
            # The unknown token's weight is a mean, whose last digit depends on the processor.
            found[f"{layer.name}'s tf-idf"] = layer.idf_weights_const[layer.num_oov_indices :]
    return {name: zlib.crc32(np.asarray(each, "<f4").tobytes()) for name, each in found.items()}


def settings(layers: Iterable[Layer]) -> Settings:
    """Describes what these layers were adapted to, except vocabularies, which any layer's has."""
    layers = list(layers)
    found = {
        f"the state of adapted layer {at + 1}": code.digest(checksum)
        for at, checksum in enumerate(checksums(layers).values())
    }
    norms = [
        each for each in layers if isinstance(each, keras.layers.Normalization) and each.weights
    ]
    for at, layer in enumerate(norms):
        found[f"the mean and variance of adapted Normalization {at + 1}"] = _rounded_digest(layer)
    return found


def _rounded_digest(layer: Layer) -> str:
    """Leaves out the last digits, which in Keras's own `adapt` depend on the order of the rows."""
    deviation = np.sqrt(np.ravel(layer.adapt_variance.numpy()).astype(float))
    scaled_mean = np.ravel(layer.adapt_mean.numpy()) / np.maximum(deviation, keras.config.epsilon())
    return code.digest([f"{each:.4g}" for each in (*deviation, *(scaled_mean.round(3) + 0.0))])
