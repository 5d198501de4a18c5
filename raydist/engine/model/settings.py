"""Describes the settings of a model, its loss and its optimizer, as the script has made them."""

import keras
import tensorflow as tf

from raydist.config import Config
from raydist.engine.comm import copies
from raydist.engine.compat import keras2_compat, keras_compat
from raydist.engine.describer import KerasDescriber
from raydist.engine.model import adapted, variables
from raydist.engine.model.keras2_describer import Keras2Describer
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.types import Variable
from raydist.recipe import code
from raydist.recipe.phases import KERAS_VERSION, METRICS, Settings


def of_model(resolved: ResolvedSpec, config: Config) -> Settings:
    """Returns a model's settings. Call it before building and callbacks, which both change them."""
    spec = resolved.spec
    found = variables.Variables(resolved)
    model = keras2_compat.original_of(resolved.model)
    is_keras2 = model is not resolved.model
    optimizers = resolved.optimizers
    if is_keras2:
        optimizers = dict(zip(optimizers, resolved.model.original_optimizers(), strict=True))
    roots: dict[str, object] = {f"optimizer {name}".strip(): x for name, x in optimizers.items()}
    compiled_with = keras2_compat.compiled_with if is_keras2 else keras_compat.compiled_with
    compiled = compiled_with(model) if resolved.is_compiled else {}
    metrics = compiled.pop("metrics", None)
    roots |= {"model": model, **compiled}
    roots |= {"loss_fn": spec.loss_fn, "train_step": spec.train_step}
    roots |= {f"state[{name}]": member for name, member in resolved.state.items()}
    roots |= {"Config.seed": config.seed}
    describer = Keras2Describer() if is_keras2 else KerasDescriber()
    settings = describer.describe({k: x for k, x in roots.items() if x is not None})
    settings |= adapted.settings(resolved.adapted_layers)
    for name, variable in variables_behind(found).items():
        value = copies.of(variable, 0).numpy()
        # A number with many digits was not typed, and may be a random first weight.
        if name in found.rates or value == type(value)(f"{value:.4g}"):
            settings[name] = str(value)
    if resolved.is_live:
        settings[METRICS] = code.digest(list(map(_metric, keras.tree.flatten(metrics))))
    else:
        # No checkpoint is loaded into this model to be compared, as it is into a live one.
        shapes = [tuple(weight.shape) for weight in found.weights.values()]
        settings["the shape of a weight"] = code.digest(shapes)
    return settings | {KERAS_VERSION: keras.version()}


def variables_behind(found: variables.Variables) -> dict[str, Variable]:
    """Returns the settings that are variables: learning rates, and scalars such as a loss's."""
    rates = {name: variables.rate_variable(each) for name, each in found.rates.items()}
    numbers = {
        name: variable
        for name, variable in found.groups["extra"].items()
        if variable.shape == () and copies.backing(variable).dtype in (tf.float32, tf.float64)
    }
    named = {f"the variable {name}": variable for name, variable in numbers.items()}
    return {name: variable for name, variable in rates.items() if variable is not None} | named


def _metric(metric: object) -> Settings:
    describer = KerasDescriber()
    if isinstance(metric, keras.Metric) or keras2_compat.is_a(metric, "Metric"):
        return describer.describe({type(metric).__name__: keras_compat.wrapped_function(metric)})
    return describer.describe({"": metric})
