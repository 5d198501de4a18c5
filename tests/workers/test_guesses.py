"""Which columns are read, with which types, and what a job is told and remembers of them."""

import json
import logging
import os

import keras
import numpy as np
import oracle
import pyarrow as pa
import pytest
import tensorflow as tf
from reading import read, records, saved

import raydist
from raydist import Csv, Input, InputError
from raydist.data.sources import json_lines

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


def csv_of(**columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def rows_of(source, **options):
    return Input(source, label="y", batch_size=6, **options)


@pytest.mark.parametrize(("workers", "kind"), [(0, "csv"), (2, "csv"), (0, "partitions")])
def test_codes_reach_a_string_input_as_typed(
    make_trainer, tmp_path, warnings_logged, workers, kind
):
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


def test_predictions_keep_codes_as_typed(make_trainer, tmp_path):
    saved(tmp_path, {"a.csv": csv_of(id=["007", "8", "9"], zip=CODES, x=[1, 2, 3], y=[1, 2, 3])})
    rows = rows_of(tmp_path / "a.csv", features=["zip", "x"])
    trainer = make_trainer(by_code)
    trainer.train(rows, steps=1)
    found = trainer.predict(rows, keep=["id", "zip"]).take_all()
    assert [(row["id"], row["zip"]) for row in found] == list(
        zip(["007", "8", "9"], CODES, strict=True)
    )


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


@pytest.mark.parametrize(("has", "lacks"), [("x1_1", "x11"), ("t-1", "t1"), ("x_1_2", "x_12")])
def test_a_like_name_is_not_a_missing_column(tmp_path, has, lacks):
    with pytest.raises(InputError, match=f"names the column '{lacks}'"):
        read(saved(tmp_path, {"a.csv": f"{has},y\n1,2\n"}), features=[lacks])


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl"])
def test_a_column_does_not_stand_in_for_its_twin(tmp_path, kind):
    def file(**row):
        table = pa.table({name: [each] for name, each in row.items()})
        return {"csv": csv_of(**table.to_pydict()), "parquet": table, "jsonl": json.dumps(row)}[
            kind
        ]

    saved(tmp_path, {f"a.{kind}": file(t=1, T=300), f"b.{kind}": file(T=400)})
    for features in (None, ["t"], ["t", "T"]):
        with pytest.raises(InputError, match=rf"b.{kind}.*'t'"):
            read(tmp_path, features=features)
    assert read(tmp_path, features=["t", "T"], defaults={"t": -1}) == {
        "t": [1, -1],
        "T": [300, 400],
    }


def late_rows(tmp_path, monkeypatch, kind, apart):
    monkeypatch.setattr(json_lines, "_BLOCK_CHARS", 500)
    rows = [{"x": at, **({"late": 7} if at >= 400 else {})} for at in range(402)]
    parts = [rows[:400], rows[400:]] if apart else [rows]
    files = {
        f"{at}.{kind}": "\n".join(map(json.dumps, part))
        if kind == "jsonl"
        else records(tmp_path, part)
        for at, part in enumerate(parts)
    }
    return saved(tmp_path, files)


@pytest.mark.parametrize("apart", [False, True], ids=["one_file", "two_files"])
@pytest.mark.parametrize("kind", ["jsonl", "tfrecord"])
def test_a_late_column_is_read_if_named_and_else_reported(
    tmp_path, monkeypatch, warnings_logged, kind, apart
):
    folder = late_rows(tmp_path, monkeypatch, kind, apart)
    wanted = {"x": list(range(402)), "late": [0] * 400 + [7, 7]}
    assert read(folder, defaults={"late": 0}) == wanted
    assert read(folder, features=["x", "late"], defaults={"late": 0}) == wanted
    assert list(read(folder, features=["x"])) == ["x"]
    assert not warnings_logged()
    assert list(read(folder)) == ["x"]
    assert "left out: 'late'. To read one" in warnings_logged()[0]
    with pytest.raises(InputError, match=r"column 'late', row 0 .*null"):
        read(folder, features=["late"])
    with pytest.raises(InputError, match=r"names the column 'never'.*'late'"):
        read(folder, features=["never"])


def test_a_sequence_examples_lists_are_read(tmp_path):
    rows = {
        "id": [1, 2, 3],
        "tokens": [[4, 5], [], [6, 7]],
        "frames": [[[0.5, 1.0], [1.5, 2.0]], [[2.5, 3.0], [0, 0]], [[1.0, 1.0], [2.0, 2.0]]],
        "id[]": [["a"], ["b"], ["c"]],
    }
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        for number, tokens, frames, words in zip(*rows.values(), strict=True):
            record = tf.train.SequenceExample()
            record.context.feature["id"].int64_list.value.append(number)
            lists = record.feature_lists.feature_list
            for each in tokens:
                lists["tokens"].feature.add().int64_list.value.append(each)
            for each in frames:
                lists["frames"].feature.add().float_list.value.extend(each)
            lists["id"].feature.add().bytes_list.value.append(words[0].encode())
            writer.write(record.SerializeToString())
    assert read(tmp_path, pad={"tokens": 0}) == {**rows, "id[]": [[b"a"], [b"b"], [b"c"]]}


@pytest.mark.parametrize("kind", ["csv", "parquet", "arrays"])
def test_rows_that_were_replaced_are_read_anew(make_trainer, tmp_path, kind):
    x, y = np.arange(6.0), np.ones(6)

    def write():
        content = csv_of(x=x, y=y) if kind == "csv" else pa.table({"x": x, "y": y})
        return saved(tmp_path, {f"a.{kind}": content}) / f"a.{kind}"

    path = write()
    rows = rows_of({"x": x, "y": y} if kind == "arrays" else path)
    trainer = make_trainer(linear)
    trainer.train_and_evaluate(rows, rows, steps=1)
    model = trainer.load_model()
    for _ in range(2):
        # The file keeps its size.
        x[:], y[:] = x[::-1].copy(), y + 1
        then = path.stat().st_mtime
        os.utime(write(), (then + 1, then + 1))
        loss = model.evaluate(x, y, verbose=0)
        assert trainer.evaluate(rows)["loss"] == pytest.approx(loss, rel=1e-5)
    predicted = [row["prediction"] for row in trainer.predict(rows).take_all()]
    np.testing.assert_allclose(np.ravel(predicted), model.predict(x, verbose=0)[:, 0], atol=1e-5)


def test_a_transform_is_told_how_to_get_text(make_trainer, tmp_path):
    saved(tmp_path, {"a.csv": csv_of(zip=CODES, x=[1, 2, 3], y=[1, 2, 3])})
    trainer = make_trainer(by_code)
    with pytest.raises(raydist.InputError, match=r"Csv\(path, types=\{'zip': 'string'\}\)"):
        trainer.train(rows_of(tmp_path / "a.csv", transform=lambda rows, rng: rows), steps=1)
    typed = Csv(tmp_path / "a.csv", types={"zip": "string"})
    assert trainer.train(rows_of(typed, transform=lambda rows, rng: rows), steps=1).step == 1
