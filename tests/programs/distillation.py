"""A student that learns from labels and from a frozen teacher's soft answers, by compute_loss."""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(14)
rng = np.random.default_rng(14)
x = rng.normal(size=(40, 5)).astype("float32")
teacher = keras.Sequential([keras.Input((5,)), layers.Dense(8, "tanh"), layers.Dense(3)])
teacher.trainable = False
y = (teacher(x).numpy() + rng.normal(0, 0.3, (40, 3))).argmax(axis=1)


class Apprentice(keras.Model):
    def __init__(self, teacher, softness):
        super().__init__()
        self.teacher = teacher
        self.student = layers.Dense(3)
        self.softness = softness
        self.disagreement = keras.metrics.Mean(name="disagreement")

    def call(self, x):
        return self.student(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        hard = super().compute_loss(x, y, y_pred, sample_weight, training)
        wanted = ops.softmax(self.teacher(x, training=False) / self.softness)
        soft = keras.losses.kl_divergence(wanted, ops.softmax(y_pred / self.softness))
        self.disagreement.update_state(soft)
        return 0.4 * hard + 0.6 * self.softness**2 * ops.mean(soft)


model = Apprentice(teacher, softness=2.0)
model.compile(
    optimizer=keras.optimizers.Adam(0.02),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=[keras.metrics.SparseCategoricalAccuracy(name="accuracy")],
)
history = model.fit(x, y, batch_size=11, epochs=2, verbose=2)

scores = model.evaluate(x, y, batch_size=40, return_dict=True, verbose=0)
observed = {"scores": [[name, value] for name, value in sorted(scores.items())]}
