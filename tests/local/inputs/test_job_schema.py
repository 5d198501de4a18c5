"""What a job is told and remembers of its columns and their types."""

import logging

import keras
import numpy as np
import oracle
import pyarrow as pa
import pytest
import tensorflow as tf
from reading import csv_of, saved

import raydist
from raydist import Csv, Input, InputError

CODES = ["01234", "00501", "99501"]


def by_code():
    """An unknown code is an error, so a lost zero can't pass."""
    inputs = {
        "zip": keras.Input((1,), name="zip", dtype="string"),
        "x": keras.Input((1,), name="x"),
    }
    lookup = keras.layers.StringLookup(vocabulary=CODES, num_oov_indices=0, output_mode="one_hot")
    joined = keras.layers.Concatenate()([lookup(inputs["zip"]), inputs["x"]])
    model = keras.Model(inputs, keras.layers.Dense(1)(joined))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def linear(params=1):
    model = keras.Sequential([keras.Input((params,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model


def rows_of(source, **options):
    return Input(source, label="y", batch_size=6, **options)


@pytest.mark.parametrize("kind", ["csv", "partitions"])
def test_codes_reach_a_string_input_as_typed(make_trainer, tmp_path, warnings_logged, kind):
    assert_codes_reach_a_string_input(make_trainer, tmp_path, warnings_logged, 0, kind)


def assert_codes_reach_a_string_input(make_trainer, tmp_path, warnings_logged, workers, kind):
    columns = {"zip": np.repeat(CODES, 4), "x": np.arange(12) / 8, "y": np.arange(12.0)}
    files = {"a.csv": csv_of(**columns)}
    if kind == "partitions":
        rest = pa.table(columns).drop_columns("zip")
        files = {
            f"n={at}/zip={each}/a.parquet": rest[at * 4 :][:4] for at, each in enumerate(CODES)
        }
    rows = rows_of(saved(tmp_path / "data", files), features=["zip", "x"])
    trainer = make_trainer(by_code, workers)
    trainer.train(rows, steps=1)
    trainer = make_trainer(by_code, workers)
    trainer.train(rows, epochs=2)

    model = oracle.build(by_code)
    x = {"zip": tf.constant(columns["zip"][:, None]), "x": columns["x"]}
    model.fit(x, columns["y"], batch_size=6, epochs=2, shuffle=False, verbose=0)
    oracle.assert_weights(trainer.variables(), model.get_weights())
    loss = model.evaluate(x, columns["y"], verbose=0)
    assert trainer.evaluate(rows)["loss"] == pytest.approx(loss, rel=1e-5)
    assert not [each for each in warnings_logged() if "zeros" in each]


def test_a_number_input_names_the_cell_that_made_its_column_text(make_trainer, tmp_path):
    saved(tmp_path, {"a.csv": csv_of(x=[1, 2, "3O", 4], y=[1, 2, 3, 4])})
    with pytest.raises(InputError, match=r"row 2 \(line 4\): '3O' is not a number"):
        make_trainer(linear).train(rows_of(tmp_path / "a.csv"), steps=1)


def test_validation_rows_follow_the_jobs_types_and_classes(make_trainer, tmp_path):
    def model_fn():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3, "softmax")])
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    files = {
        "a.csv": csv_of(x=[1, 2, 3, 4], y=["2", "4", "more", "more"]),
        "b.csv": csv_of(x=[1, 2], y=["4", "2"]),
        "c.csv": csv_of(x=[1, "two"], y=["4", "2"]),
    }
    saved(tmp_path, files)
    trainer = make_trainer(model_fn)
    trainer.train(rows_of(tmp_path / "a.csv"), steps=1)
    loss = trainer.load_model().evaluate(np.array([1.0, 2.0]), np.array([1, 0]), verbose=0)
    assert trainer.evaluate(rows_of(tmp_path / "b.csv"))["loss"] == pytest.approx(loss, rel=1e-5)
    with pytest.raises(InputError, match=r"line 3\): 'two' .* this job began with numbers"):
        trainer.evaluate(rows_of(tmp_path / "c.csv"))


def test_a_stored_job_keeps_its_features(make_trainer, tmp_path):
    a, b, y = np.random.default_rng(0).normal(size=(3, 12)).round(2)
    saved(tmp_path, {"a.csv": csv_of(a=a, b=b, y=y), "b.csv": csv_of(new=y, b=b, y=y, a=a)})
    whole = make_trainer(linear, name="whole", params=2)
    whole.train(rows_of(tmp_path / "a.csv"), epochs=2)
    make_trainer(linear, params=2).train(rows_of(tmp_path / "a.csv"), epochs=1)
    resumed = make_trainer(linear, params=2)
    resumed.train(rows_of(tmp_path / "b.csv"), epochs=2)
    oracle.assert_same_bits(resumed.variables(), whole.variables())


def test_columns_are_logged_once(make_trainer, tmp_path, caplog):
    table = pa.table({"x": np.arange(12, dtype="float32"), "y": np.ones(12)})
    rows = rows_of(saved(tmp_path / "data", {"year=2024/a.parquet": table}))
    with caplog.at_level(logging.INFO, "raydist"):
        trainer = make_trainer(linear)
        trainer.train_and_evaluate(rows, rows, epochs=2)
        trainer.evaluate(rows)
    said = [each for each in caplog.messages if "features" in each]
    assert said == ["features: 'x' (float32); label: 'y'; left out: 'year'"]


def test_a_transform_is_told_how_to_get_text(make_trainer, tmp_path):
    saved(tmp_path, {"a.csv": csv_of(zip=CODES, x=[1, 2, 3], y=[1, 2, 3])})
    trainer = make_trainer(by_code)
    with pytest.raises(raydist.InputError, match=r"Csv\(path, types=\{'zip': 'string'\}\)"):
        trainer.train(rows_of(tmp_path / "a.csv", transform=lambda rows, rng: rows), steps=1)
    typed = Csv(tmp_path / "a.csv", types={"zip": "string"})
    assert trainer.train(rows_of(typed, transform=lambda rows, rng: rows), steps=1).step == 1
