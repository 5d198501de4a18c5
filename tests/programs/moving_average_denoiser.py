"""A denoiser whose train_step keeps a moving-average copy of it, which is what validation scores."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

keras.utils.set_random_seed(17)
rng = np.random.default_rng(17)
waves = np.sin(rng.uniform(0, 6, (45, 1)) + np.arange(6)).astype("float32")


class Denoiser(keras.Model):
    def __init__(self, network, memory):
        super().__init__()
        self.network = network
        self.average = keras.models.clone_model(network)
        self.average.set_weights(network.get_weights())
        self.average.trainable = False
        self.memory = memory
        self.seeds = keras.random.SeedGenerator(17)
        self.error = keras.metrics.Mean(name="error")

    @property
    def metrics(self):
        return [self.error]

    def errors(self, network, clean):
        level = keras.random.uniform((ops.shape(clean)[0], 1), 0.1, 0.9, seed=self.seeds)
        noise = keras.random.normal(ops.shape(clean), seed=self.seeds)
        guess = network(ops.concatenate([clean + level * noise, level], axis=1))
        return ops.mean((guess - noise) ** 2, axis=1)

    def train_step(self, clean):
        with tf.GradientTape() as tape:
            errors = self.errors(self.network, clean)
            loss = ops.mean(errors)
        weights = self.network.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        for slow, fast in zip(self.average.weights, self.network.weights, strict=True):
            slow.assign_add((1 - self.memory) * (fast - slow))
        self.error.update_state(errors)
        return {"error": self.error.result()}

    def test_step(self, clean):
        self.error.update_state(self.errors(self.average, clean))
        return {"error": self.error.result()}


network = keras.Sequential([keras.Input((7,)), layers.Dense(8, "swish"), layers.Dense(6)])
model = Denoiser(network, memory=0.8)
model.compile(optimizer=keras.optimizers.AdamW(0.01))
train = tf.data.Dataset.from_tensor_slices(waves[:33]).batch(13)
held_out = tf.data.Dataset.from_tensor_slices(waves[33:]).batch(7)
history = model.fit(train, validation_data=held_out, epochs=3, verbose=0)

observed = {"network": network.get_weights(), "average": model.average.get_weights()}
