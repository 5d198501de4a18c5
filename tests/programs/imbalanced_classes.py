"""A rare class weighted up with class_weight, and a callback that records every event's logs."""

import keras
import numpy as np

keras.utils.set_random_seed(6)
rng = np.random.default_rng(6)
faulty = (np.arange(50) % 5 == 0).astype("int32")
readings = (rng.normal(size=(50, 5)) + faulty[:, None]).astype("float32")


class Diary(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.events = []

    def note(self, event, index, logs):
        numbers = [[name, float(value)] for name, value in sorted((logs or {}).items())]
        self.events.append([event, index, numbers])

    def on_train_begin(self, logs=None):
        self.note("train_begin", -1, logs)

    def on_train_end(self, logs=None):
        self.note("train_end", -1, logs)

    def on_epoch_begin(self, epoch, logs=None):
        self.note("epoch_begin", epoch, logs)

    def on_epoch_end(self, epoch, logs=None):
        self.note("epoch_end", epoch, logs)

    def on_train_batch_begin(self, batch, logs=None):
        self.note("train_batch_begin", batch, logs)

    def on_train_batch_end(self, batch, logs=None):
        self.note("train_batch_end", batch, logs)

    def on_test_begin(self, logs=None):
        self.note("test_begin", -1, logs)

    def on_test_end(self, logs=None):
        self.note("test_end", -1, logs)

    def on_test_batch_begin(self, batch, logs=None):
        self.note("test_batch_begin", batch, logs)

    def on_test_batch_end(self, batch, logs=None):
        self.note("test_batch_end", batch, logs)


model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(1, activation="sigmoid")])
metrics = [keras.metrics.Recall(name="recall"), keras.metrics.AUC(20, name="auc")]
model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=metrics)
diary = Diary()
history = model.fit(
    readings[:34],  # The last batch is a single row.
    faulty[:34],
    class_weight={0: 0.6, 1: 2.5},
    validation_data=(readings[34:], faulty[34:]),
    batch_size=11,
    epochs=2,
    callbacks=[diary],
    verbose=0,
)

observed = {"events": diary.events}
