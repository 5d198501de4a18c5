"""An unbuilt Sequential on a weighted DataFrame, which slows down, stops early and rolls back."""

import keras
import numpy as np
import pandas as pd

keras.utils.set_random_seed(3)
rng = np.random.default_rng(3)
table = pd.DataFrame(rng.normal(size=(31, 3)), columns=["rain", "sun", "wind"])
table["harvest"] = table["rain"] - 0.5 * table["wind"] + rng.normal(0, 0.1, 31)
trust = rng.uniform(0.2, 2.0, 31)
features = table.drop(columns="harvest")

model = keras.Sequential([keras.layers.Dense(5, activation="tanh"), keras.layers.Dense(1)])
model.compile(
    optimizer=keras.optimizers.SGD(0.05, momentum=0.5),
    loss="mse",
    metrics=["mae"],
    weighted_metrics=[keras.metrics.RootMeanSquaredError(name="rmse")],
)
stopper = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
slower = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1)

# The held-out rows follow the opposite rule, so the validation loss soon gets worse.
history = model.fit(
    features[:18],
    table["harvest"][:18],
    sample_weight=trust[:18],
    validation_data=(features[18:], -table["harvest"][18:], trust[18:]),
    batch_size=13,
    epochs=20,
    callbacks=[slower, stopper],
    verbose=0,
)

observed = {
    "stopped_epoch": stopper.stopped_epoch,
    "best_epoch": stopper.best_epoch,
    "best": float(stopper.best),
    "learning_rate": float(model.optimizer.learning_rate),
}
