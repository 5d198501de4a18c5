"""A PyDataset that deals its rows afresh in on_epoch_end, for a model that makes layers in build."""

import math

import keras
import numpy as np

keras.utils.set_random_seed(18)
rng = np.random.default_rng(18)
x = rng.normal(size=(38, 5)).astype("float32")
y = np.tanh(x[:, :1] * x[:, 1:2])


class Deck(keras.utils.PyDataset):
    def __init__(self, x, y, batch_size, **kwargs):
        super().__init__(**kwargs)
        self.x, self.y, self.batch_size = x, y, batch_size
        self.order = np.arange(len(x))
        self.deals = 0

    def __len__(self):
        return math.ceil(len(self.x) / self.batch_size)

    def __getitem__(self, index):
        rows = self.order[index * self.batch_size :][: self.batch_size]
        return self.x[rows], self.y[rows]

    def on_epoch_end(self):
        self.deals += 1
        self.order = np.random.default_rng(self.deals).permutation(len(self.x))


class Residual(keras.Model):
    def build(self, shape):
        self.mix = keras.layers.Dense(shape[-1], activation="gelu")
        self.head = keras.layers.Dense(1)
        self.gate = self.add_weight(shape=(), initializer="ones", name="gate")

    def call(self, x):
        return self.head(x + self.gate * self.mix(x))


train, held_out = Deck(x[:26], y[:26], 7), Deck(x[26:], y[26:], 7)
model = Residual()
model.compile(optimizer=keras.optimizers.Adam(0.01), loss="mse")
history = model.fit(train, validation_data=held_out, epochs=3, verbose=0)

observed = {"deals": [train.deals, held_out.deals], "order": train.order}
