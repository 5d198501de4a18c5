"""Notices that a callback has told Keras to trace a step anew, and does what Keras then would."""

import weakref
from collections.abc import Collection
from typing import Any

import keras
import numpy as np

from raydist.engine.types import Array, KerasModel

STEPS = {True: "train", False: "test"}
"""The steps' names, by whether they train."""

_FUNCTIONS = weakref.WeakKeyDictionary[keras.Model, dict[str, weakref.ref[Any]]]()


def take_remade_steps(model: KerasModel) -> list[str]:
    """Returns the steps for which Keras has made another function since the last call."""
    before = _FUNCTIONS.get(model, {})
    model.make_train_function()
    model.make_test_function()
    now = {"train": model.train_function, "test": model.test_function}
    _FUNCTIONS[model] = {step: weakref.ref(function) for step, function in now.items()}
    return [step for step in before if before[step]() is not now[step]]


def restarted_draws(counters: Array, steps: Collection[str]) -> Array:
    """Returns the counters of `tf.random`'s ops, with those of `steps` set to 0.

    In a step that is traced anew, these ops start from their seeds again.
    """
    # Each op has two counters for training, and then two for evaluation.
    is_kept = [[step not in steps] for step in STEPS.values()]
    return np.ravel(counters.reshape(-1, 2, 2) * is_kept)
