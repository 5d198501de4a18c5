"""A training step of Keras's layers gives one process's results, however it is divided."""

import functools

import keras
import numpy as np
import pytest
import simulated
import tensorflow as tf
from keras import layers

ROWS = 7
SHARES = {
    "uneven": ((3, 2, 2), {}),
    "empty": ((4, 0, 3), {"is_baked": True}),
    "turns": ((5, 2), {"microbatches": 3}),
    "fixed": ((4, 3), {"fixed_rows": 4}),
}


def floats(*shape):
    return np.random.default_rng(0).normal(size=(ROWS, *shape)).astype("float32")


def ids(*shape):
    return np.random.default_rng(0).integers(0, 5, (ROWS, *shape), "int32")


def attention(x):
    x = layers.Embedding(5, 4, mask_zero=True)(x)
    return layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3, dropout=0.2)(x, x))


class Branch(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], shape[-1]))

    def call(self, x):
        return tf.cond(tf.reduce_mean(x) < 9, lambda: tf.tanh(x @ self.kernel), lambda: x * 2)


def stack(*members):
    return lambda x: functools.reduce(lambda x, make: make()(x), members, x)


MODELS = {
    "dense": (floats(3), stack(lambda: layers.Dense(4, "relu"), lambda: layers.Dropout(0.3))),
    "convolution": (
        floats(6, 6, 2),
        stack(lambda: layers.Conv2D(4, 3, groups=2), layers.MaxPool2D),
    ),
    "batch norm": (floats(4, 4, 2), stack(lambda: layers.Conv2D(3, 3), layers.BatchNormalization)),
    "attention": (ids(4), attention),
    "lstm": (ids(4), stack(lambda: layers.Embedding(5, 3, mask_zero=True), lambda: layers.LSTM(3))),
    "gru": (floats(4, 2), lambda x: layers.Bidirectional(layers.GRU(3, return_sequences=True))(x)),
    "branch": (floats(3), stack(lambda: layers.Dense(3), Branch)),
}


@functools.cache
def step_of(name, is_open):
    x, body = MODELS[name]
    keras.utils.set_random_seed(0)
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Model(inputs, layers.Dense(5)(layers.Flatten()(body(inputs))))
    loss_of, mean = keras.losses.SparseCategoricalCrossentropy(True), keras.metrics.Mean()

    def step(x, y):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = loss_of(y, logits)
        simulated.descend(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        mean.update_state(logits)
        return loss

    return simulated.Step(step, x, ids(), is_open=is_open, summed=[v.value for v in mean.variables])


@pytest.mark.parametrize("shares", SHARES)
@pytest.mark.parametrize("is_open", [True, False], ids=["open", "static"])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_is_that_of_one_process(name, is_open, shares):
    counts, options = SHARES[shares]
    outcome = step_of(name, is_open).check(counts, **options)
    print("CALLS", name, is_open, shares, outcome.collectives)
