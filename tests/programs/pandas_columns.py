"""A classifier fed a dict of pandas columns, with its adapted preprocessing inside the model."""

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)
words = ["quiet", "Bright", "small", "garden", "noisy", "view!", "damp"]
flats = pd.DataFrame(
    {
        "area": rng.normal(70, 20, 40).astype("float32"),
        "town": rng.choice(["Leeds", "Malmö", "Porto"], 40),
        "floor": rng.choice([0, 2, 5, 11], 40),
        "advert": [" ".join(rng.choice(words, rng.integers(1, 5))) for _ in range(40)],
    }
)
sold = ((flats["area"] > 70) | (flats["town"] == "Porto")).astype("float32")

encoders = {
    "area": layers.Normalization(axis=None),
    "town": layers.StringLookup(output_mode="one_hot"),
    "floor": layers.IntegerLookup(output_mode="one_hot"),
    "advert": layers.TextVectorization(output_mode="multi_hot"),
}
dtypes = {"area": "float32", "town": "string", "floor": "int64", "advert": "string"}
inputs, features = {}, []
for name, encoder in encoders.items():
    encoder.adapt(flats[name].to_numpy())
    inputs[name] = keras.Input(() if name == "advert" else (1,), dtype=dtypes[name], name=name)
    features.append(keras.ops.cast(encoder(inputs[name]), "float32"))
hidden = layers.Dense(6, activation="tanh")(layers.Concatenate()(features))
model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(hidden))
model.compile(optimizer="adam", loss="binary_crossentropy", metrics=["accuracy"])

columns = dict(flats.items())
for name in ("town", "advert"):  # Keras rejects a Series of strings, so these go in as tensors.
    columns[name] = tf.constant(flats[name].tolist())
history = model.fit(columns, sold, batch_size=11, epochs=2, verbose=0)

observed = {
    "towns": [str(town) for town in encoders["town"].get_vocabulary()],
    "chances": model.predict(columns, batch_size=40, verbose=0),
}
