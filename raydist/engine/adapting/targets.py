"""Finds the layers that a call of `adapt` gives a state to, and refuses those that it can't."""

import keras

from raydist.engine.compat import preprocessing_compat
from raydist.engine.compat.preprocessing_compat import ADAPTABLE
from raydist.engine.types import Layer
from raydist.errors import ModelError
from raydist.util import checks

_OWN_WAY = "Adapt it in this process: layer.adapt(input.to_tf())."


def check(layer: Layer) -> None:
    """Raises unless raydist can give the layer the state that its own `adapt` would."""
    _check_class(layer, "layer")
    if given := _given_state(layer):
        raise ModelError(
            f"{layer.name!r} was made with its {given}, so it can't be adapted. Leave that out."
        )


def by_feature(layer: Layer) -> dict[str, Layer] | None:
    """Returns a `FeatureSpace`'s preprocessors that have something to learn, or else `None`."""
    if not isinstance(layer, keras.utils.FeatureSpace):
        return None
    found = {name: each for name, each in layer.preprocessors.items() if hasattr(each, "adapt")}
    found = {name: each for name, each in found.items() if not _given_state(each)}
    for name, preprocessor in found.items():
        _check_class(preprocessor, f"The preprocessor of {name!r}")
    return found


def takes_text(layer: Layer) -> bool:
    return isinstance(layer, keras.layers.StringLookup | keras.layers.TextVectorization)


def _check_class(layer: Layer, what: str) -> None:
    kind = type(layer)
    base = next((each for each in ADAPTABLE if isinstance(layer, each)), None)
    if base is None:
        raise ModelError(
            f"{what} must be one of Keras 3's {checks.listed(each.__name__ for each in ADAPTABLE)}; "
            f"got a {kind.__module__}.{kind.__name__}. "
            f"{_OWN_WAY if hasattr(layer, 'adapt') else 'The layer comes first, then the Input.'}"
        )
    for method in ("adapt", "update_state"):
        if getattr(kind, method, None) is not getattr(base, method, None):
            raise ModelError(
                f"{kind.__name__} has its own {method}, which raydist can't divide. {_OWN_WAY}"
            )


def _given_state(layer: Layer) -> str | None:
    """Returns the name of the argument that has fixed the layer's state, if one has."""
    if isinstance(layer, keras.layers.Normalization):
        return None if layer.input_mean is None else "mean and variance"
    if isinstance(layer, keras.layers.Discretization):
        return "bin_boundaries" if layer.num_bins is None else None
    if isinstance(layer, (*preprocessing_compat.LOOKUPS, keras.layers.TextVectorization)):
        return "vocabulary" if preprocessing_compat.has_given_vocabulary(layer) else None
    return None
