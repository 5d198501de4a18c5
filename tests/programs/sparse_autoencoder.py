"""An autoencoder with add_loss, a loss term ramped up by epoch, and predictions after each epoch."""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(22)
rng = np.random.default_rng(22)
spectra = (rng.uniform(size=(33, 2)) @ rng.uniform(size=(2, 6))).astype("float32")
slope_weight = keras.Variable(0.0, trainable=False, name="slope_weight")


class Thrifty(layers.Layer):
    def call(self, codes):
        self.add_loss(0.05 * ops.mean(ops.sum(codes, axis=1)))
        return codes


def levels_and_slopes(wanted, rebuilt):
    error = wanted - rebuilt
    slopes = error[:, 1:] - error[:, :-1]
    return ops.mean(error**2, axis=1) + slope_weight * ops.mean(slopes**2, axis=1)


class Ramp(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        slope_weight.assign(epoch / 2)


class Preview(keras.callbacks.Callback):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows
        self.previews = []

    def on_epoch_end(self, epoch, logs=None):
        rebuilt = self.model.predict(self.rows, verbose=0)
        self.previews.append(rebuilt)
        logs["worst_preview"] = float(np.abs(rebuilt - self.rows).max())


inputs = keras.Input((6,))
codes = Thrifty()(layers.Dense(3, activation="sigmoid", activity_regularizer="l2")(inputs))
encoder = keras.Model(inputs, codes)
model = keras.Model(inputs, layers.Dense(6)(codes))
model.compile(optimizer=keras.optimizers.Adam(0.02), loss=levels_and_slopes)
preview = Preview(spectra[:4])
history = model.fit(spectra, spectra, batch_size=13, epochs=3, callbacks=[Ramp(), preview])

observed = {
    "previews": preview.previews,
    "slope_weight": slope_weight.numpy(),
    "codes": encoder(spectra[:4]).numpy(),
}
