"""A Sequential CNN with dropout, shuffled by default and validated on a split of its arrays."""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)
digits = rng.integers(0, 3, 50)
images = rng.integers(0, 150, (50, 8, 8, 1)).astype("uint8")
images[np.arange(50), 2 * digits + 1] += 100

model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        layers.Rescaling(1 / 255),
        layers.Conv2D(4, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dropout(0.3),
        layers.Dense(3, activation="softmax"),
    ]
)
model.compile(optimizer="adam", loss="sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(images, digits, batch_size=11, epochs=2, validation_split=0.2)

observed = {
    "scores": model.evaluate(images[40:], digits[40:], batch_size=11, verbose=0),
    "epochs": history.epoch,
    "steps": history.params["steps"],
}
