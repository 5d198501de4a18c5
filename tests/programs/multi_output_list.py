"""Lists of inputs and labels through a shared layer, with an epoch schedule and TensorBoard."""

import importlib.util
from pathlib import Path

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(5)
rng = np.random.default_rng(5)
home, away = rng.normal(size=(2, 33, 4)).astype("float32")
margin = (home - away).sum(axis=1, keepdims=True) / 3
won = (margin > 0).astype("float32")

team = layers.Dense(4, activation="tanh")
inputs = [keras.Input((4,)), keras.Input((4,))]
both = layers.concatenate([team(side) for side in inputs])
outputs = [layers.Dense(1, "sigmoid", name="won")(both), layers.Dense(1, name="margin")(both)]
model = keras.Model(inputs, outputs)
model.compile(
    optimizer=keras.optimizers.AdamW(0.02, weight_decay=0.05, global_clipnorm=0.5),
    loss=["binary_crossentropy", "mse"],
    loss_weights=[1.0, 0.25],
    metrics=[["accuracy"], ["mae"]],
)


def cool_down(epoch, rate):
    return rate * 0.6 if epoch else rate


callbacks = [keras.callbacks.LearningRateScheduler(cool_down)]
if importlib.util.find_spec("tensorboard"):  # TensorFlow doesn't install it.
    callbacks.append(keras.callbacks.TensorBoard("board", histogram_freq=1, write_graph=False))
history = model.fit(
    [home, away], [won, margin], batch_size=13, epochs=3, callbacks=callbacks, verbose=0
)

observed = {"boards": sorted(path.parent.name for path in Path().glob("board/*/events.*"))}
