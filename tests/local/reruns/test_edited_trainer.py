"""A `Trainer`'s script that is run again, with and without edits to its data and its model."""

import functools
import os
import shutil

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from PIL import Image

import raydist
from raydist.data import order
from raydist.data.sources import checksums

AT = np.arange(200)
TABLE = pd.DataFrame({"a": AT % 7, "b": AT % 5 / 4, "y": AT % 3})
LATE = TABLE.assign(y=np.where(AT == 190, 9, TABLE.y))


def model_fn(params):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, params.get("activation"))])
    model.compile(
        keras.optimizers.SGD(params.get("rate", 0.01)), "mse", metrics=params.get("metrics")
    )
    return model


@pytest.fixture
def trainer(tmp_path):
    return lambda fn=model_fn, **params: raydist.Trainer(fn, tmp_path / "job", params=params)


def rows(source, **options):
    return raydist.Input(source, **{"label": "y", "batch_size": 50, **options})


def noisy(batch, rng, scale=1.0):
    return {**batch, "b": batch["b"] + scale * rng.normal(size=len(batch["b"]))}


def test_a_finished_job_is_refused_with_what_has_changed(trainer, warnings_logged):
    def script(source=TABLE, valid=TABLE, params=(), **options):
        train = rows(source, **{"transform": noisy, **options})
        return trainer(**dict(params)).train_and_evaluate(train, rows(valid), epochs=1)

    metrics = script().metrics
    for message, edit in {
        "training data has other values": {"source": LATE},
        "rows in another order": {"source": TABLE[::-1]},
        "validation data has other values": {"valid": LATE},
        "batch_size was 50 and is now 20": {"batch_size": 20},
        "label was y and is now a": {"label": "a"},
        "transform": {"transform": functools.partial(noisy, scale=2.0)},
        "activation was linear and is now relu": {"params": {"activation": "relu"}},
        "learning_rate was 0.01 and is now 0.5": {"params": {"rate": 0.5}},
    }.items():
        with pytest.raises(raydist.CheckpointError, match=message):
            script(**edit)
    harmless = {"metrics": ["mae"], "epochs": 7}
    assert script(TABLE.astype({"a": "int8"}), params=harmless).metrics == metrics
    assert warnings_logged() == []


def test_a_custom_step_is_compared_by_the_values_that_it_names(trainer):
    def spec(params):
        model = model_fn(params)

        def loss_fn(batch):
            return params["weight"] * model(batch.inputs)[:, 0] ** 2

        return raydist.ModelSpec(model, loss_fn=loss_fn)

    trainer(spec, weight=1, workers=2).train(rows(TABLE), epochs=1)
    assert trainer(spec, weight=1, workers=8).train(rows(TABLE), epochs=1).step == 4
    with pytest.raises(raydist.CheckpointError, match=r"params.weight was 1 and is now 3"):
        trainer(spec, weight=3).train(rows(TABLE), epochs=1)


def test_each_call_of_a_script_is_compared_with_its_own_phase(trainer):
    def script(first=TABLE, second=LATE):
        trainer().train(rows(first), max_steps=2)
        trainer(rate=0.001).train(rows(second, batch_size=100), epochs=2)
        return trainer(rate=0.001).train(rows(second, batch_size=100), epochs=3).step

    assert script() == script() == 8
    for edit in {"first": LATE}, {"second": TABLE}:
        with pytest.raises(raydist.CheckpointError, match="other values"):
            script(**edit)
    assert [phase.step for phase in trainer()._store.newest_record().phases] == [0, 2]


def write(folder, table, kind, parts=1):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for part, ids in enumerate(np.array_split(AT, parts)):
        if kind == "parquet":
            pq.write_table(pa.table(table.iloc[ids]), folder / f"{part}.parquet", 64 // parts)
        else:
            table.iloc[ids].to_csv(folder / f"{part}.csv{'.gz' * (parts > 1)}", index=False)
        for file in folder.iterdir():
            os.utime(file, (0, 0))
    return folder


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize("is_edited", [False, True], ids=["rewritten", "edited"])
def test_an_epoch_goes_on_only_if_its_files_hold_the_same_rows(
    trainer, tmp_path, warnings_logged, kind, is_edited
):
    trainer().train(rows(write(tmp_path / "data", TABLE, kind)), max_steps=3)
    # The edit keeps the file's name and time of modification, and a CSV's size too.
    files = write(
        *((tmp_path / "data", LATE, kind) if is_edited else (tmp_path / "b", TABLE, kind, 3))
    )
    assert trainer().train(rows(files), epochs=1).step == (7 if is_edited else 4)
    assert ["starts again" in each for each in warnings_logged()] == [True] * is_edited
    assert trainer().train(rows(files), epochs=1).step == (7 if is_edited else 4)


def test_files_are_read_again_only_if_they_were_touched(trainer, tmp_path, monkeypatch):
    """They stream through a few windows, and the job stops when it has read only some."""
    monkeypatch.setattr(order, "WINDOW_ROWS", 8)
    monkeypatch.setattr("raydist.data.block_cache.KEEP_SHARE", 0)
    read_again, passes = checksums.read_again, []
    monkeypatch.setattr(checksums, "read_again", lambda *x: passes.append(1) or read_again(*x))

    def script(steps):
        input = rows(tmp_path / "data", batch_size=2, shuffle=True)
        return trainer().train(input, max_steps=steps).step

    write(tmp_path / "data", TABLE, "parquet", 4)
    assert [script(5), script(5), script(130), script(130), len(passes)] == [5, 5, 130, 130, 0]
    write(tmp_path / "data", TABLE, "parquet", 2)
    assert [script(130), len(passes)] == [130, 1]
    write(tmp_path / "data", LATE, "parquet", 2)
    with pytest.raises(raydist.CheckpointError, match="other values"):
        script(130)


def test_a_copied_folder_of_images_goes_on(trainer, tmp_path, warnings_logged):
    def sizes(batch, rng):
        size = np.array([len(image) for image in batch["image"]])
        return {"x": np.stack([size, size], 1) / 100, "y": size}

    (tmp_path / "first/cat").mkdir(parents=True)
    for at in range(4):
        Image.new("L", (2, 2), at).save(tmp_path / f"first/cat/{at}.png")
    trainer().train(rows(tmp_path / "first", transform=sizes, batch_size=1), max_steps=2)
    copy = rows(
        shutil.copytree(tmp_path / "first", tmp_path / "copy"), transform=sizes, batch_size=1
    )
    assert [trainer().train(copy, epochs=1).step for _ in range(2)] == [4, 4]
    assert warnings_logged() == []


def test_arrays_that_are_written_to_between_two_calls_are_read_anew(trainer):
    x, y = np.ones((200, 2)), np.zeros(200)
    input, same = rows({"x": x, "y": y}), trainer(rate=0.0)
    before = same.train(input, epochs=1).metrics["loss"]
    y[150:] = 100
    assert same.train(input, epochs=2).metrics["loss"] > before + 1000


def test_an_input_fn_is_compared_by_its_pipeline(trainer, warnings_logged):
    def script(table=TABLE, size=50, **limits):
        def input_fn():
            arrays = table[["a", "b"]].to_numpy("f4"), table.y.to_numpy("f4")
            return tf.data.Dataset.from_tensor_slices(arrays).shuffle(200).batch(size)

        return trainer().train(raydist.Input(input_fn), **limits).step

    assert [script(max_steps=6), script(max_steps=6), warnings_logged()] == [6, 6, []]
    for message, edit in {"other values": {"table": LATE}, "was 50": {"size": 20}}.items():
        with pytest.raises(raydist.CheckpointError, match=message):
            script(max_steps=6, **edit)
    assert script(LATE, epochs=2) == 10
