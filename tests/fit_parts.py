"""Data, a model and callbacks for the tests of `fit`."""

import collections

import keras
import numpy as np
import tensorflow as tf

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(23, 3)).astype("f4"), RNG.normal(size=(23, 1)).astype("f4")
EVENTS = [
    f"on_{part}_{edge}"
    for part in ("train", "epoch", "train_batch", "test", "test_batch")
    for edge in ("begin", "end")
]


def network(optimizer="adam", loss="mse", **options):
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input((3,)), dense(4, "tanh"), dense(1)])
    model.compile(optimizer, loss, metrics=["mae"], **options)
    return model


class Recorder(keras.callbacks.Callback):
    """Notes each event with its arguments, and the step that the optimizer is at."""

    def __init__(self):
        super().__init__()
        self.events = []

    def note(self, event, *args, logs=None):
        args, logs = (args, logs) if logs is not None else (args[:-1], args[-1])
        step = int(self.model.optimizer.iterations)
        self.events.append([event, *args, step, list(logs), list(logs.values())])


for event in EVENTS:
    setattr(
        Recorder, event, lambda self, *args, _event=event, **logs: self.note(_event, *args, **logs)
    )


class Cycle(keras.callbacks.Callback):
    """Sets the rate before each batch, by a count of its own."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def on_train_batch_begin(self, batch, logs=None):
        self.calls += 1
        self.model.optimizer.learning_rate = 0.01 * (1 + self.calls % 3)


class Tally(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.batches, self.epochs, self.recent = 0, [], collections.deque()

    def on_train_batch_end(self, batch, logs=None):
        self.batches += 1
        self.recent.append(batch)
        self.is_on_way = True

    def on_epoch_end(self, epoch, logs=None):
        self.epochs.append(epoch)


class Crash(keras.callbacks.Callback):
    """Raises at one step, if it has one."""

    def __init__(self, step=None):
        super().__init__()
        self.is_due = lambda: int(self.model.optimizer.iterations) == step

    def on_train_batch_end(self, batch, logs=None):
        if self.is_due():
            raise ZeroDivisionError


def noisy():
    """Returns a model that draws from `tf.random`, with a seed of the op's and with none."""

    def jitter(x):
        return x * tf.random.uniform(tf.shape(x), seed=5) + tf.random.normal(tf.shape(x))

    dense, noise = keras.layers.Dense, keras.layers.Lambda(jitter, output_shape=(4,))
    model = keras.Sequential([keras.Input((3,)), dense(4, "tanh"), noise, dense(1)])
    model.compile("adam", "mse", metrics=["mae"])
    return model


class Freeze(keras.callbacks.Callback):
    """Its changes count from the second epoch on, but for the last, after which nothing is traced."""

    def on_train_batch_end(self, batch, logs=None):
        if batch == 0:
            self.model.reset_metrics()

    def on_epoch_end(self, epoch, logs=None):
        self.model.layers[0].trainable = epoch > 0
        self.model.optimizer.epsilon = 0.1 * (epoch + 1)
        if epoch == 0:
            self.model.make_train_function(force=True)
