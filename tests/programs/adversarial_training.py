"""A train_step that first takes the gradient of its inputs, and then learns from worsened rows."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(16)
rng = np.random.default_rng(16)
x = rng.normal(size=(40, 4)).astype("float32")
y = (x[:, 0] + x[:, 1] > 0).astype("int32") + (x[:, 2] > 0.5)


class Hardened(keras.Model):
    def __init__(self, reach):
        super().__init__()
        self.reach = reach
        self.hidden = keras.layers.Dense(6, activation="tanh")
        self.head = keras.layers.Dense(3, activation="softmax")
        self.clean = keras.metrics.Mean(name="clean")
        self.worsened = keras.metrics.Mean(name="worsened")

    def call(self, x):
        return self.head(self.hidden(x))

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            tape.watch(x)
            probe = self.compute_loss(x, y, self(x))
        uphill = tape.gradient(probe, x)
        harder = x + self.reach * uphill / tf.norm(uphill, axis=1, keepdims=True)

        with tf.GradientTape() as tape:
            clean = self.compute_loss(x, y, self(x, training=True))
            worsened = self.compute_loss(harder, y, self(harder, training=True))
            loss = (clean + worsened) / 2
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.clean.update_state(clean, sample_weight=tf.shape(x)[0])
        self.worsened.update_state(worsened, sample_weight=tf.shape(x)[0])
        return {"clean": self.clean.result(), "worsened": self.worsened.result()}


model = Hardened(reach=0.3)
model.compile(optimizer=keras.optimizers.Adam(0.01), loss="sparse_categorical_crossentropy")
history = model.fit(x, y, batch_size=11, epochs=2, verbose=0)

observed = {"chances": model(x[:5]).numpy()}
