"""A training step of Keras's layers gives one process's results, however it is divided."""

import functools
import itertools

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
def step_of(name, is_open, *, is_compiled=False):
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

    summed = [each.value for each in mean.variables]
    return simulated.Step(step, x, ids(), is_open=is_open, summed=summed, is_compiled=is_compiled)


# Each model meets two of the ways, and each way several models.
WAYS = list(itertools.product([True, False], SHARES))
PAIRS = [
    (name, *WAYS[(3 * at + more) % len(WAYS)]) for more in (0, 5) for at, name in enumerate(MODELS)
]


@pytest.mark.parametrize(
    ("name", "is_open", "shares"),
    [
        x if at < len(MODELS) else pytest.param(*x, marks=pytest.mark.slow)
        for at, x in enumerate(PAIRS)
    ],
)
def test_a_step_is_that_of_one_process(name, is_open, shares):
    counts, options = SHARES[shares]
    outcome = step_of(name, is_open).check(counts, **options)
    assert outcome.partition.divided({"rows": 256}) > 0.9
    if shares != "turns":
        # The gradients take one. A batch norm adds two, and a condition on all rows one.
        assert outcome.collectives == {"batch norm": 3, "branch": 2}.get(name, 1)


def test_xla_compiles_what_lies_between_the_collectives():
    assert step_of("batch norm", True, is_compiled=True).check((4, 3)).collectives == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "lstm", "branch"])
def test_a_compiled_step_may_have_noise_loops_and_branches(name):
    step_of(name, True, is_compiled=True).check((4, 0, 3), microbatches=2)
