"""Prediction, export, and following a job."""

import json
import subprocess
import sys
import threading

import keras
import models
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from keras import layers
from reading import saved

import raydist
from raydist import hooks

CASE = models.Case(models.regressor)
TOWNS = {
    "town": ["a", "b", "?", "a"] * 40,
    "age in years": np.arange(160) / 160,
    "y": np.arange(160) % 2,
}


def with_lookup():
    town, age = (
        keras.Input((1,), dtype="string", name="town"),
        keras.Input((1,), name="age_in_years"),
    )
    hot = layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")(town)
    model = keras.Model([town, age], layers.Dense(1)(layers.Concatenate()([hot, age])))
    model.compile("sgd", "mse")
    return model


def keras_predicts(trainer, count=160):
    inputs = [tf.constant(TOWNS[name][:count])[:, None] for name in ("town", "age in years")]
    return trainer.load_model()(inputs).numpy()


@pytest.mark.parametrize(
    ("kind", "workers"),
    [("parquet", 2), ("dataset", 0), ("csv", 0)],
)
def test_predict_is_lazy_in_order_and_outlives_the_trainer(make_trainer, tmp_path, kind, workers):
    import ray.data

    with make_trainer(with_lookup, workers) as trainer:
        trainer.train(raydist.Input(TOWNS, label="y", batch_size=8), steps=3)
        table = (
            pa.table(TOWNS)
            .drop_columns("y")
            .append_column("day", pa.array(np.arange(160, dtype="int32"), pa.date32()))
        )
        source = {
            "parquet": lambda: saved(
                tmp_path / "data",
                {f"{at:03d}.parquet": table[at : at + 50] for at in range(0, 160, 50)},
            ),
            "dataset": lambda: ray.data.from_arrow(
                [table[at : at + 50] for at in range(0, 160, 50)]
            ),
            "csv": lambda: saved(
                tmp_path / "data", {"a.csv": table.to_pandas().to_csv(index=False)}
            ),
        }[kind]()
        dataset = trainer.predict(raydist.Input(source, batch_size=1), keep=["day"])
        expected = keras_predicts(trainer)
        trainer.train(raydist.Input(TOWNS, label="y", batch_size=8), steps=3)
    assert type(dataset) is ray.data.Dataset
    found = dataset.take_all()
    np.testing.assert_allclose([row["prediction"] for row in found], expected, atol=1e-6)
    assert [str(row["day"])[:10] for row in found] == [
        str(each) for each in table["day"].to_pylist()
    ]


def test_predict_gives_a_column_for_each_output_of_a_pipeline(make_trainer):
    case = models.CASES["heads_listed_clipvalue"]
    trainer = make_trainer(case.model_fn)
    trainer.train(case.input(), steps=2)
    features = {name: case.columns()[name] for name in case.features}
    found = trainer.predict(
        raydist.Input(lambda: tf.data.Dataset.from_tensor_slices(features).batch(7)), keep="x"
    ).take_batch(99)
    for name, expected in zip(
        ("value", "kind"), trainer.load_model()(list(features.values())), strict=True
    ):
        np.testing.assert_allclose(found[name], expected, atol=1e-6)
    np.testing.assert_array_equal(found["x"], features["x"])


FRESH = """
import json, sys
sys.modules.update(ray=None, raydist=None)
import keras, tensorflow as tf
town, age = tf.constant(["a", "b", "?"]), tf.constant([0, 1 / 160, 2 / 160])
loaded = tf.saved_model.load(sys.argv[1] + "/saved")
print(json.dumps([
    loaded.signatures["score"](town=town, age_in_years=age)["prediction"].numpy().tolist(),
    loaded.signatures["serving_default"](town=town, age_in_years=age)["prediction"].numpy().tolist(),
    loaded.serve([town[:, None], age[:, None]]).numpy().tolist(),
    keras.saving.load_model(sys.argv[1] + "/model.keras")([town[:, None], age[:, None]]).numpy().tolist(),
]))
"""


def test_exports_load_without_ray_or_raydist(make_trainer, tmp_path):
    trainer = make_trainer(with_lookup, 2)
    trainer.train(raydist.Input(TOWNS, label="y", batch_size=8), steps=3)
    trainer.export(tmp_path / "saved", signatures="score")
    trainer.export(tmp_path / "model.keras")
    done = subprocess.run([sys.executable, "-c", FRESH, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout), [keras_predicts(trainer, 3)] * 4, atol=1e-6)


@pytest.mark.group(2, 2)
def test_an_export_may_keep_one_workers_replicas(make_trainer, tmp_path):
    from tensorflow.core.protobuf import saved_model_pb2

    def devices(folder):
        graph = saved_model_pb2.SavedModel.FromString(
            (folder / "saved_model.pb").read_bytes()
        ).meta_graphs[0]
        return {node.device[-5:] for node in graph.graph_def.node if node.op == "VarHandleOp"}

    trainer = make_trainer(models.regressor, 2, devices=2)
    trainer.train(CASE.input(), steps=1)
    trainer.export(tmp_path / "plain")
    trainer.export(tmp_path / "expanded", per_replica=True)
    assert devices(tmp_path / "plain") == {""}
    assert devices(tmp_path / "expanded") == {"CPU:1", "CPU:2"}


def test_an_evaluator_follows_another_job(make_trainer):
    trainer = make_trainer(models.regressor, 2, checkpoints=raydist.Checkpoints(every_steps=2))
    evaluator, seen = make_trainer(models.regressor), threading.Event()
    assert list(evaluator.follow(CASE.input(), timeout_secs=0.1)) == []
    hold = hooks.Every(lambda _: seen.wait(60), every_steps=3)
    job = threading.Thread(target=lambda: trainer.train(CASE.input(), max_steps=7, hooks=[hold]))
    job.start()
    followed = [seen.set() or scores for scores in evaluator.follow(CASE.input())]
    job.join()
    assert followed == [evaluator.evaluate(CASE.input(), checkpoint=step) for step in (2, 4, 6, 7)]
