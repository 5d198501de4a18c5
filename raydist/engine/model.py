"""Calls a user's `model_fn`, and refuses a model that raydist would not train as Keras does."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.checkpoint.state import State
from raydist.engine import keras_private, variables
from raydist.errors import ModelError
from raydist.messages import Recipe

_STEP_ADVICE = (
    "raydist runs its own step, which keeps the result the same on any number of workers. Put a "
    "custom loss in compute_loss(self, x, y, y_pred, sample_weight, training) or in add_loss, "
    "custom metrics in compute_metrics and custom updates in an Optimizer, then remove the override."
)


@contextlib.contextmanager
def building(recipe: Recipe) -> Iterator[None]:
    """The same seeds, names and settings in every process, leaving the caller's as they were."""
    if keras.backend.backend() != "tensorflow":
        raise ModelError(
            f"Keras was loaded with the {keras.backend.backend()!r} backend. "
            "Set KERAS_BACKEND=tensorflow before importing it."
        )
    floatx = keras.config.floatx()
    try:
        with keras_private.fresh_globals(), python_seeded(recipe.config.seed):
            if recipe.floatx:
                keras.config.set_floatx(recipe.floatx)
            if recipe.dtype_policy:
                keras.config.set_dtype_policy(recipe.dtype_policy)
            keras.utils.set_random_seed(recipe.config.seed)
            yield
    finally:
        keras.config.set_floatx(floatx)


@contextlib.contextmanager
def python_seeded(seed: int) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def call_model_fn(recipe: Recipe) -> Any:
    model = recipe.model_fn()
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        got = "None; is a `return` missing?" if model is None else f"a {kind}."
        raise ModelError(f"model_fn must return a compiled Keras 3 model, but it returned {got}")
    return model


def overrides(model: Any, method: str) -> bool:
    return method in vars(model) or getattr(type(model), method) is not getattr(keras.Model, method)


def check_step(model: Any, *, training: bool) -> None:
    """Refuses a model whose own way to train, or to evaluate, would be passed over."""
    kind = "train" if training else "test"
    for method in (f"{kind}_step", f"make_{kind}_function"):
        if overrides(model, method):
            raise ModelError(f"{type(model).__name__} overrides {method}. {_STEP_ADVICE}")
    if training and model.optimizer is None:
        raise ModelError("The model has no optimizer. Pass one to model.compile in model_fn.")


def check_compiled(model: Any) -> None:
    if not model.compiled:
        raise ModelError("The model is not compiled. Call model.compile(...) in model_fn.")
    # With a GPU and no strategy Keras turns jit_compile on by itself, so it tells nothing there.
    could_be_auto = not tf.distribute.has_strategy() and tf.config.list_physical_devices("GPU")
    if model.jit_compile and not could_be_auto:
        raise ModelError(
            "raydist can't honour jit_compile=True: it decides what XLA compiles. "
            "Remove that argument from model.compile."
        )


def check_layers(model: Any) -> None:
    for layer in keras_private.all_layers(model):
        if getattr(layer, "stateful", False):
            raise ModelError(
                f"Layer {layer.name!r} is stateful, which ties each row to the row in its place in "
                "the batch before. Use stateful=False, and pass any initial state as an input."
            )


def check_built(model: Any, *, distributed: bool) -> None:
    check_layers(model)
    for variable in model.trainable_weights:
        if variable.overwrite_with_gradient:
            raise ModelError(
                f"Variable {variable.path!r} is overwritten by its gradient, as in float8 training, "
                "and such gradients can't be summed over replicas. Use mixed_bfloat16 instead."
            )
    for variable in variables.Variables(model).all if distributed else ():
        if not isinstance(variable.value, tf.distribute.DistributedValues):
            raise ModelError(
                f"Variable {variable.path!r} was made outside model_fn, so replicas can't share "
                "it. Create the model, its layers, its metrics and its optimizer inside model_fn."
            )


def refresh_constants(model: Any) -> bool:
    """`Normalization` computes from copies of its weights. Returns whether any was out of date."""
    changed = False
    for layer in keras_private.all_layers(model):
        if isinstance(layer, keras.layers.Normalization) and layer.weights:
            before = np.array([layer.mean, layer.variance])
            layer.finalize_state()
            changed |= not np.array_equal(before, np.array([layer.mean, layer.variance]))
    return changed


def rebuild(recipe: Recipe, inputs: Any, state: State) -> Any:
    """The model in this process, with no strategy, holding the weights of `state`."""
    with building(recipe):
        model = call_model_fn(recipe)
        if not all(layer.built for layer in keras_private.all_layers(model)):
            model(_symbolic(inputs))
    for variable, value in variables.matched("model", model.weights, state.final_weights()):
        variable.assign(value)
    variables.check_same_vocabularies(variables.vocabularies(model), state.about)
    refresh_constants(model)
    return model


def describe_inputs(inputs: Any) -> Any:
    """As JSON, so that the model can be built again without data."""
    if isinstance(inputs, Mapping):
        return {"dict": {name: describe_inputs(each) for name, each in inputs.items()}}
    if isinstance(inputs, list | tuple):
        return {"list" if isinstance(inputs, list) else "tuple": list(map(describe_inputs, inputs))}
    return {
        "shape": [None, *inputs.shape[1:]],
        "dtype": inputs.dtype.name,
        "ragged": isinstance(inputs, tf.RaggedTensor),
        "sparse": isinstance(inputs, tf.SparseTensor),
    }


def _symbolic(described: Any) -> Any:
    match described:
        case {"dict": members}:
            return {name: _symbolic(each) for name, each in members.items()}
        case {"list": members}:
            return list(map(_symbolic, members))
        case {"tuple": members}:
            return tuple(map(_symbolic, members))
    return keras.KerasTensor(**described)
