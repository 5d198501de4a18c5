"""A variational autoencoder with its own train_step and test_step, sampling and metric trackers."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

keras.utils.set_random_seed(12)
rng = np.random.default_rng(12)
patterns = (rng.uniform(size=(45, 8)) < np.linspace(0.1, 0.9, 8)).astype("float32")


class Draw(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(12)

    def call(self, centre, log_spread):
        return centre + ops.exp(log_spread) * keras.random.normal(
            ops.shape(centre), seed=self.seeds
        )


class Variational(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input((8,)), layers.Dense(4)])
        self.draw = Draw()
        self.decoder = keras.Sequential([keras.Input((2,)), layers.Dense(8, "sigmoid")])
        self.trackers = [keras.metrics.Mean(name=name) for name in ("loss", "error", "divergence")]

    @property
    def metrics(self):
        return self.trackers

    def terms(self, rows):
        centre, log_spread = ops.split(self.encoder(rows), 2, axis=1)
        rebuilt = self.decoder(self.draw(centre, log_spread))
        error = 8 * ops.mean(keras.losses.binary_crossentropy(rows, rebuilt))
        per_unit = (centre**2 + ops.exp(2 * log_spread) - 1) / 2 - log_spread
        divergence = ops.mean(ops.sum(per_unit, axis=1))
        return error + divergence, error, divergence

    def report(self, terms):
        for tracker, term in zip(self.trackers, terms, strict=True):
            tracker.update_state(term)
        return {tracker.name: tracker.result() for tracker in self.trackers}

    def train_step(self, rows):
        with tf.GradientTape() as tape:
            terms = self.terms(rows)
        self.optimizer.apply(
            tape.gradient(terms[0], self.trainable_weights), self.trainable_weights
        )
        return self.report(terms)

    def test_step(self, rows):
        return self.report(self.terms(rows))


model = Variational()
model.compile(optimizer=keras.optimizers.Adam(0.01))
history = model.fit(patterns, batch_size=13, epochs=3, validation_split=0.25, verbose=0)

observed = {"seed_state": model.draw.seeds.state.numpy()}
