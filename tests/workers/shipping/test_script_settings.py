"""What a script sets reaches warm workers and Ray Data's processes, also between two calls."""

import os
import threading

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.data
import tensorflow as tf

import raydist
from raydist.runtime import connection

X = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
Y = X[:, :1] * X[:, 1:2]
SETTINGS = {"penalty": 0.0, "scale": 1.0}
# So large that it goes by way of the object store.
SHIFTS = np.zeros(1 << 19, "float32")


def penalized(true, predicted):
    weight = SETTINGS["penalty"] + keras.config.epsilon()
    return (true - predicted) ** 2 + weight * predicted**2


def model_fn():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", penalized)
    return model


def moved(x):
    return x * SETTINGS["scale"] + SHIFTS[0] + np.float32(os.environ["SHIFT_OF_ROWS"])


def transform(batch, rng):
    return {"x": moved(np.stack(batch["x"])), "y": batch["y"]}


class Transform:
    def __init__(self):
        self.scale, self.shift = moved(1) - moved(0), moved(0)

    def __call__(self, batch, rng):
        return {"x": np.stack(batch["x"]) * self.scale + self.shift, "y": batch["y"]}


def input_fn():
    return tf.data.Dataset.from_tensor_slices((moved(X), Y)).batch(8)


@pytest.mark.parametrize(
    ("workers", "code"),
    [
        pytest.param(0, Transform, marks=pytest.mark.local),
        pytest.param(2, transform, marks=pytest.mark.core),
        (2, input_fn),
    ],
)
def test_each_call_has_the_settings_of_its_time(make_trainer, monkeypatch, tmp_path, workers, code):
    # A file stays open from one call to the next.
    pq.write_table(pa.table({"x": list(X), "y": Y[:, 0]}), file := str(tmp_path / "rows.parquet"))
    rows = {"label": "y", "batch_size": 8, "shuffle": False, "transform": code}
    input = raydist.Input(code) if code is input_fn else raydist.Input(file, **rows)
    expected = model_fn()
    with make_trainer(model_fn, workers) as trainer:
        for epochs, value in enumerate((0.5, 0.25), 1):
            monkeypatch.setitem(SETTINGS, "penalty", 4 * value)
            monkeypatch.setitem(SETTINGS, "scale", value)
            monkeypatch.setitem(globals(), "SHIFTS", np.full_like(SHIFTS, value))
            monkeypatch.setenv("SHIFT_OF_ROWS", str(value))
            monkeypatch.setattr(keras.src.backend.config, "_EPSILON", value)
            trainer.train(input, epochs=epochs)
            expected.compile("sgd", penalized)
            expected.fit(moved(X), Y, batch_size=8, shuffle=False, verbose=0)
        for ours, theirs in zip(trainer.variables().values(), expected.get_weights(), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


def scaled(batch):
    x = np.float32(batch["id"][:, None] * np.ones(3) * SETTINGS["scale"])
    return {"x": x, "y": x[:, :1]}


def test_the_functions_of_a_dataset_get_the_settings_or_refuse(make_trainer, monkeypatch):
    def stream():
        rows = ray.data.range(4, override_num_blocks=1).map_batches(scaled)
        return raydist.Input(rows, label="y", batch_size=4, stream=True, shuffle=False)

    connection.connect()
    monkeypatch.setitem(SETTINGS, "scale", 2.0)
    with make_trainer(model_fn) as trainer:
        trainer.train(stream(), epochs=1)
        assert next(iter(stream().to_tf()))[:, 0].numpy().tolist() == [0, 2, 4, 6]
        monkeypatch.setitem(SETTINGS, "scale", 3.0)
        predicted = [row["prediction"] for row in trainer.predict(stream()).take_all()]
        expected = trainer.load_model()(scaled({"id": np.arange(4)})["x"])
        np.testing.assert_allclose(np.ravel(predicted), np.ravel(expected), rtol=1e-5)
        monkeypatch.setitem(SETTINGS, "scale", threading.Lock())
        with pytest.raises(raydist.ConfigError, match=r"SETTINGS\['scale'\] holds a lock"):
            trainer.train(stream(), epochs=2)
