"""A Wasserstein GAN with a gradient penalty, whose two networks each have their own optimizer."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

keras.utils.set_random_seed(13)
rng = np.random.default_rng(13)
angles = rng.uniform(0, 2 * np.pi, 40)
ring = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype("float32")


def network(inputs, outputs):
    return keras.Sequential(
        [keras.Input((inputs,)), layers.Dense(5, "tanh"), layers.Dense(outputs)]
    )


class Contest(keras.Model):
    def __init__(self):
        super().__init__()
        self.forger = network(3, 2)
        self.critic = network(2, 1)
        self.seeds = keras.random.SeedGenerator(13)

    def compile(self, forger_optimizer, critic_optimizer):
        super().compile()
        self.forger_optimizer = forger_optimizer
        self.critic_optimizer = critic_optimizer

    def forge(self, count):
        return self.forger(keras.random.normal((count, 3), seed=self.seeds))

    def penalty(self, real, fake):
        share = keras.random.uniform((ops.shape(real)[0], 1), seed=self.seeds)
        between = share * real + (1 - share) * fake
        with tf.GradientTape() as tape:
            tape.watch(between)
            scores = self.critic(between)
        return ops.mean((tf.norm(tape.gradient(scores, between), axis=1) - 1) ** 2)

    def train_step(self, real):
        count = ops.shape(real)[0]
        fake = self.forge(count)
        with tf.GradientTape() as tape:
            gap = ops.mean(self.critic(fake)) - ops.mean(self.critic(real))
            critic_loss = gap + 2 * self.penalty(real, fake)
        weights = self.critic.trainable_weights
        self.critic_optimizer.apply(tape.gradient(critic_loss, weights), weights)

        with tf.GradientTape() as tape:
            forger_loss = -ops.mean(self.critic(self.forge(count)))
        weights = self.forger.trainable_weights
        self.forger_optimizer.apply(tape.gradient(forger_loss, weights), weights)
        return {"critic_loss": critic_loss, "forger_loss": forger_loss}


model = Contest()
# The critic's last bias cancels out of its loss, which Adam would turn into noise.
model.compile(keras.optimizers.Adam(0.01, beta_1=0.5), keras.optimizers.SGD(0.03, momentum=0.5))
history = model.fit(tf.data.Dataset.from_tensor_slices(ring).batch(11), epochs=2, verbose=0)

observed = {
    "forger_optimizer": [variable.numpy() for variable in model.forger_optimizer.variables],
    "critic_optimizer": [variable.numpy() for variable in model.critic_optimizer.variables],
    "forgeries": model.forge(4).numpy(),
}
