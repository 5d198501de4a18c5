"""A causal transformer on padded batches, with a warm-up schedule and a loss that skips padding."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

keras.utils.set_random_seed(10)
rng = np.random.default_rng(10)
tunes = tf.ragged.constant([rng.integers(1, 10, rng.integers(3, 9)).tolist() for _ in range(19)])
dataset = tf.data.Dataset.from_tensor_slices(tunes).map(lambda tune: (tune[:-1], tune[1:]))
dataset = dataset.padded_batch(7)


class WarmThenFade(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, peak, warm_steps):
        self.peak = peak
        self.warm_steps = warm_steps

    def __call__(self, step):
        progress = (ops.cast(step, "float32") + 1) / self.warm_steps
        return self.peak * ops.minimum(progress, 1 / progress)


class NextNote(keras.Model):
    def __init__(self, notes, width):
        super().__init__()
        self.notes = layers.Embedding(notes, width, embeddings_initializer="glorot_uniform")
        self.places = layers.Embedding(8, width)
        self.attention = layers.MultiHeadAttention(num_heads=2, key_dim=3)
        self.norm = layers.LayerNormalization()
        self.head = layers.Dense(notes)

    def call(self, tokens):
        x = self.notes(tokens) + self.places(ops.arange(ops.shape(tokens)[1]))
        return self.head(self.norm(x + self.attention(x, x, use_causal_mask=True)))


def loss_per_real_note(targets, logits):
    losses = keras.losses.sparse_categorical_crossentropy(targets, logits, from_logits=True)
    real = ops.cast(ops.not_equal(targets, 0), losses.dtype)
    return ops.sum(losses * real, axis=-1) / ops.sum(real, axis=-1)


model = NextNote(notes=10, width=6)
model.compile(keras.optimizers.SGD(WarmThenFade(0.1, 3), momentum=0.5), loss_per_real_note)
history = model.fit(dataset, epochs=3, verbose=0)

observed = {"learning_rate": float(model.optimizer.learning_rate)}
