"""Named inputs and outputs with weighted losses, logged to a CSV file and checkpointed."""

import csv
from pathlib import Path

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(4)
rng = np.random.default_rng(4)
x = {
    "parcel": rng.normal(size=(40, 4)).astype("float32"),
    "route": rng.normal(size=(40, 2)).astype("float32"),
}
y = {"days": x["parcel"][:, :1] + x["route"][:, 1:], "carrier": x["parcel"][:, 1:].argmax(axis=1)}

inputs = {name: keras.Input(rows.shape[1:], name=name) for name, rows in x.items()}
shared = layers.Dense(6, activation="tanh")(layers.concatenate(list(inputs.values())))
outputs = {
    "days": layers.Dense(1, name="days")(shared),
    "carrier": layers.Dense(3, name="carrier")(shared),
}
model = keras.Model(inputs, outputs)
model.compile(
    optimizer=keras.optimizers.RMSprop(0.01),
    loss={"days": "huber", "carrier": keras.losses.SparseCategoricalCrossentropy(from_logits=True)},
    loss_weights={"days": 0.3, "carrier": 1.5},
    metrics={"days": ["mae"], "carrier": ["accuracy"]},
)
callbacks = [
    keras.callbacks.CSVLogger("log.csv"),
    keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True),
    keras.callbacks.ModelCheckpoint("saved/epoch{epoch}.weights.h5", save_weights_only=True),
]
history = model.fit(x, y, batch_size=11, epochs=3, validation_split=0.25, callbacks=callbacks)

header, *rows = csv.reader(Path("log.csv").read_text().splitlines())
best = keras.models.load_model("best.keras")
observed = {
    "header": header,
    "rows": [[float(cell) for cell in row] for row in rows],
    "files": sorted(path.name for path in Path("saved").iterdir()),
    "best_weights": best.get_weights(),
    "best_iterations": int(best.optimizer.iterations.numpy()),
}
best.load_weights("saved/epoch1.weights.h5")
observed["first_weights"] = best.get_weights()
