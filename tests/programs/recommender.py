"""A recommender of regularized embeddings, validated on its optimizer's averaged weights."""

import keras
import numpy as np
from keras import layers, ops

keras.utils.set_random_seed(21)
rng = np.random.default_rng(21)
pairs = np.stack([rng.integers(0, 9, 45), rng.integers(0, 14, 45)], axis=1)
stars = (1 + (pairs[:, :1] + pairs[:, 1:]) % 5).astype("float32")


class Taste(keras.Model):
    def __init__(self, readers, books, width):
        super().__init__()
        self.readers = layers.Embedding(readers, width, embeddings_regularizer="l2")
        self.books = layers.Embedding(books, width, embeddings_initializer="he_uniform")
        self.fame = layers.Embedding(books, 1)

    def call(self, pairs):
        reader, book = pairs[:, 0], pairs[:, 1]
        match = ops.sum(self.readers(reader) * self.books(book), axis=1, keepdims=True)
        return 1 + 4 * ops.sigmoid(match + self.fame(book))


model = Taste(readers=9, books=14, width=3)
model.compile(
    optimizer=keras.optimizers.Adagrad(0.1, use_ema=True, ema_momentum=0.7),
    loss="mse",
    metrics=[keras.metrics.RootMeanSquaredError(name="rmse")],
)
history = model.fit(
    x=pairs[:33],
    y=stars[:33],
    batch_size=13,
    epochs=3,
    validation_data=(pairs[33:], stars[33:]),
    validation_batch_size=7,
    callbacks=[keras.callbacks.SwapEMAWeights(swap_on_epoch=True)],
    verbose=0,
)

observed = {"first_reader": model.predict(np.array([[0, book] for book in range(14)]), verbose=0)}
