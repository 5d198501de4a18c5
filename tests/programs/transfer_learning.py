"""A new head on a frozen base, then fine-tuning with batch norm still frozen, saving and loading."""

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(11)
rng = np.random.default_rng(11)
photos = rng.normal(size=(19, 6, 6, 2)).astype("float32")
ripe = (photos[..., 0].mean(axis=(1, 2)) > 0).astype("float32")

norm = layers.BatchNormalization()
base = keras.Sequential(
    [keras.Input((6, 6, 2)), layers.Conv2D(3, 3), norm, layers.Activation("tanh")], name="base"
)
norm.set_weights(list(rng.uniform(0.5, 1.5, (4, 3))))  # As if it had been trained before.
base.trainable = False

inputs = keras.Input((6, 6, 2))
pooled = layers.GlobalAveragePooling2D()(base(inputs, training=False))
model = keras.Model(inputs, layers.Dense(1)(pooled))
model.compile(keras.optimizers.Adam(0.02), keras.losses.BinaryCrossentropy(from_logits=True))
head_history = model.fit(photos, ripe, batch_size=7, epochs=2, verbose=0)
head_weights = model.get_weights()

base.trainable = True
norm.trainable = False
model.compile(keras.optimizers.SGD(0.02, 0.9), keras.losses.BinaryCrossentropy(from_logits=True))
history = model.fit(photos, ripe, batch_size=7, initial_epoch=2, epochs=4, verbose=0)

model.save("tuned.keras")
loaded = keras.models.load_model("tuned.keras")
observed = {
    "head_losses": head_history.history["loss"],
    "head_weights": head_weights,
    "epochs": history.epoch,
    "loaded_optimizer": [variable.numpy() for variable in loaded.optimizer.variables],
    "logits": loaded.predict(photos, verbose=0),
}
