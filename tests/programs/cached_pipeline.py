"""A shuffled, cached and repeated tf.data pipeline, with a cyclic rate and a stop in mid-epoch."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(20)
rng = np.random.default_rng(20)
counts = rng.poisson(4, (29, 5)).astype("float32")
busiest = counts[:, :3].argmax(axis=1)
dataset = (
    tf.data.Dataset.from_tensor_slices((counts, busiest))
    .map(lambda row, label: (tf.math.log1p(row) - 1.5, tf.one_hot(label, 3)))
    .shuffle(29)
    .cache()
    .batch(11)
    .repeat()
    .prefetch(tf.data.AUTOTUNE)
)


class Seesaw(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.rates = []

    def on_train_batch_begin(self, batch, logs=None):
        rate = 0.2 - 0.08 * abs(len(self.rates) % 4 - 2)
        self.model.optimizer.learning_rate = rate
        self.rates.append(rate)


class StepBudget(keras.callbacks.Callback):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations.numpy()) >= self.steps:
            self.model.stop_training = True


model = keras.Sequential([keras.layers.Dense(6, "relu"), keras.layers.Dense(3, "softmax")])
model.compile(
    optimizer=keras.optimizers.SGD(momentum=0.6),
    loss=keras.losses.CategoricalCrossentropy(label_smoothing=0.1),
    metrics=["accuracy"],
)
seesaw = Seesaw()
history = model.fit(
    dataset, steps_per_epoch=4, epochs=5, callbacks=[seesaw, StepBudget(10)], verbose=0
)

observed = {"rates": seesaw.rates, "epochs": history.epoch}
