"""A forecaster on endless Python generators, validated every other epoch, with BackupAndRestore."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(19)
rng = np.random.default_rng(19)
tide = (np.sin(np.arange(60) / 2) + rng.normal(0, 0.1, 60)).astype("float32")


def windows(series, batch_size):
    spans = np.lib.stride_tricks.sliding_window_view(series, 7)
    while True:
        for start in range(0, len(spans), batch_size):
            batch = spans[start : start + batch_size]
            yield batch[:, :-1, None], batch[:, -1:]


model = keras.Sequential(
    [keras.Input((6, 1)), layers.Conv1D(3, 3, activation="tanh"), layers.Flatten(), layers.Dense(1)]
)
model.compile(optimizer="rmsprop", loss="mse", metrics=["mae"])

backed_up = []
peek = keras.callbacks.LambdaCallback(
    on_epoch_begin=lambda epoch, logs: backed_up.append(len(list(Path().glob("backup/*.h5"))))
)
history = model.fit(
    windows(tide[:35], 11),
    steps_per_epoch=2,
    epochs=4,
    validation_data=windows(tide[35:], 7),
    validation_steps=2,
    validation_freq=2,
    callbacks=[keras.callbacks.BackupAndRestore("backup"), peek],
)

observed = {"backed_up": backed_up, "backup_left": int(Path("backup").exists())}
