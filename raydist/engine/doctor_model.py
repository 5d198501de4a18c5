"""Defines the model that `raydist doctor` trains."""

import keras
from keras import layers

from raydist.engine.types import KerasModel


def model(*, has_noise: bool) -> KerasModel:
    """Returns a small model that needs an all-reduce, a gather, and on a GPU cuDNN and cuBLAS."""
    built = keras.Sequential(
        [
            keras.Input((6,), dtype="int64"),
            layers.Embedding(16, 4, keras.initializers.RandomUniform(-1, 1)),
            layers.Conv1D(4, 3, use_bias=False),
            layers.BatchNormalization(),
            layers.Dropout(0.25 if has_noise else 0),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )
    built.compile(keras.optimizers.SGD(0.01), "mse", metrics=["mae"])
    return built
