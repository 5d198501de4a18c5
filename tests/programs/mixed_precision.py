"""A mixed_float16 classifier with automatic loss scaling, guarded by TerminateOnNaN."""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(8)
rng = np.random.default_rng(8)
x = rng.normal(size=(33, 4)).astype("float32")
y = keras.utils.to_categorical(x[:, :3].argmax(axis=1), 3)

policy = keras.mixed_precision.global_policy()
keras.mixed_precision.set_global_policy("mixed_float16")
try:
    inputs = keras.Input((4,))
    hidden = layers.Dense(5, activation="relu")(inputs)
    model = keras.Model(inputs, layers.Dense(3, activation="softmax", dtype="float32")(hidden))
    # Gradients are rounded to float16, so a low rate keeps that rounding out of the weights.
    model.compile(keras.optimizers.SGD(0.002), "categorical_crossentropy", metrics=["accuracy"])
    guard = keras.callbacks.TerminateOnNaN()
    history = model.fit(x, y, batch_size=13, epochs=2, callbacks=[guard], verbose=0)
finally:
    keras.mixed_precision.set_global_policy(policy)

observed = {
    "optimizer": type(model.optimizer).__name__,
    "compute_dtypes": [layer.compute_dtype for layer in model.layers[1:]],
}
