"""A linear model, and 32 rows for it."""

import keras
import numpy as np
import tensorflow as tf

import raydist

X = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
Y = X[:, :1] * X[:, 1:2]


def rows():
    return raydist.Input({"x": X, "y": Y}, label="y", batch_size=8)


def linear(optimizer):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


def with_step(model, **options):
    def train_step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(batch.inputs) - batch.labels) ** 2) / batch.global_size
        weights = model.trainable_weights
        raydist.apply_gradients(model.optimizer, tape.gradient(loss, weights), weights)
        return loss

    return raydist.ModelSpec(model, train_step=train_step, **options)
