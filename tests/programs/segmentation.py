"""A tiny U-shaped network on a tf.data dataset of masks, with class_weight applied per pixel."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(7)
rng = np.random.default_rng(7)
tiles = rng.uniform(size=(26, 6, 6, 2)).astype("float32")
masks = np.digitize(tiles[..., :1], [0.6, 0.85]).astype("int32")
dataset = tf.data.Dataset.from_tensor_slices((tiles, masks)).batch(7).prefetch(1)

inputs = keras.Input((6, 6, 2))
down = layers.Conv2D(3, 3, strides=2, padding="same", activation="tanh")(inputs)
up = layers.UpSampling2D()(down)
outputs = layers.Conv2D(3, 1, activation="softmax")(layers.concatenate([inputs, up]))
model = keras.Model(inputs, outputs)
model.compile(
    optimizer=keras.optimizers.SGD(0.1, momentum=0.9, nesterov=True),
    loss="sparse_categorical_crossentropy",
    weighted_metrics=["accuracy"],
)
history = model.fit(dataset, class_weight={0: 0.5, 1: 1.5, 2: 3.0}, epochs=2, verbose=0)

observed = {"first_tile": model(tiles[:1]).numpy()}
