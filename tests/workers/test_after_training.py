"""Prediction, export, following a job, and warm starts."""

import json
import subprocess
import sys
import threading

import keras
import models
import numpy as np
import oracle
import pyarrow as pa
import pytest
import tensorflow as tf
from keras import layers
from test_files import saved
from test_variables import HOW, counting, mirrored, rows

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
    "kind",
    [
        "parquet",
        pytest.param("dataset", marks=pytest.mark.slow),
        pytest.param("csv", marks=pytest.mark.slow),
    ],
)
def test_predict_is_lazy_in_order_and_outlives_the_trainer(make_trainer, tmp_path, kind):
    import ray.data

    with make_trainer(with_lookup, 2) as trainer:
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


@pytest.mark.slow
def test_predict_gives_a_column_for_each_output_of_a_pipeline(make_trainer):
    case = models.CASES["two_heads_listed"]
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


@pytest.mark.slow
def test_exports_load_without_ray_or_raydist(make_trainer, tmp_path):
    trainer = make_trainer(with_lookup, 2)
    trainer.train(raydist.Input(TOWNS, label="y", batch_size=8), steps=3)
    trainer.export(tmp_path / "saved", signatures="score")
    trainer.export(tmp_path / "model.keras")
    done = subprocess.run([sys.executable, "-c", FRESH, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout), [keras_predicts(trainer, 3)] * 4, atol=1e-6)


def test_signatures_of_ones_own_and_one_that_updates_distributed_variables(make_trainer, tmp_path):
    def model_fn():
        total = mirrored(0.0, HOW.SUM)

        def step(batch):
            return {"loss": total.assign_add(tf.reduce_sum(batch.features["x"]))}

        return raydist.ModelSpec(train_step=step, predict_step=step, state={"total": total})

    def plus(spec):
        return tf.function(
            lambda x: {"sum": x + spec.state["total"]}, [tf.TensorSpec((), name="x")]
        )

    trainer = make_trainer(model_fn)
    trainer.train(rows(), epochs=1)
    with pytest.raises(
        raydist.ModelError,
        match="'serving_default' can't be saved: it updates the distributed variables 'total'",
    ):
        trainer.export(tmp_path / "saved")
    trainer.export(tmp_path / "saved", signatures={"plus": plus})
    assert (
        tf.saved_model.load(tmp_path / "saved").signatures["plus"](x=tf.constant(1.0))["sum"] == 67
    )


@pytest.mark.slow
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
    assert devices(tmp_path / "expanded") == {"CPU:0", "CPU:1"}


def test_exporters(make_trainer, tmp_path):
    x = CASE.columns()["x"]
    valid = raydist.Input({"x": x, "value": -CASE.columns()["value"]}, label="value", batch_size=30)
    for max_steps in (4, 7):
        exporters = [
            hooks.ExportLatest(tmp_path / "latest", keep=2),
            hooks.ExportBest(tmp_path / "best"),
            hooks.ExportFinal(tmp_path / "final.keras"),
        ]
        trainer = make_trainer(models.regressor)
        trainer.train_and_evaluate(
            CASE.input(),
            valid,
            every_steps=4,
            eval_steps=1,
            max_steps=max_steps + 2,
            exporters=exporters,
        )
    assert sorted(each.name for each in (tmp_path / "latest").iterdir()) == ["8", "9"]
    assert [each.name for each in (tmp_path / "best").iterdir()] == ["4"]
    expected = trainer.load_model()(x)
    loaded = tf.saved_model.load(tmp_path / "latest/9")
    np.testing.assert_allclose(loaded.serve(x), expected, atol=1e-6)
    np.testing.assert_allclose(
        keras.saving.load_model(tmp_path / "final.keras")(x), expected, atol=1e-6
    )


def test_an_evaluator_follows_another_job(make_trainer):
    trainer = make_trainer(models.regressor, 1, checkpoints=raydist.Checkpoints(every_steps=2))
    evaluator, seen = make_trainer(models.regressor), threading.Event()
    assert list(evaluator.follow(CASE.input(), timeout_secs=0.1)) == []
    hold = hooks.Every(lambda _: seen.wait(60), every_steps=3)
    job = threading.Thread(target=lambda: trainer.train(CASE.input(), max_steps=7, hooks=[hold]))
    job.start()
    followed = [seen.set() or scores for scores in evaluator.follow(CASE.input())]
    job.join()
    assert followed == [evaluator.evaluate(CASE.input(), checkpoint=step) for step in (2, 4, 6, 7)]


def still(head=1, hidden="dense"):
    model = keras.Sequential(
        [keras.Input((6,)), layers.Dense(8, name=hidden), layers.Dense(head, name="head")]
    )
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


def write_source(kind, make_trainer, folder):
    """Returns the source, and the weights in it."""
    folder.mkdir()
    if kind in ("model_dir", "checkpoint"):
        trainer = make_trainer(still, name="source/job", config=raydist.Config(seed=9))
        checkpoint = trainer.train(CASE.input(), steps=1).checkpoint
        return checkpoint if kind == "checkpoint" else folder / "job", list(
            trainer.variables().values()
        )
    model = oracle.build(
        lambda: still(hidden="dense_7" if kind.startswith("a.") else "dense"), seed=9
    )
    if kind == "tensorflow":
        return tf.train.Checkpoint(all=[each.value for each in model.weights]).save(
            folder / "ckpt"
        ), model.get_weights()
    (model.save if kind == "a.keras" else model.save_weights)(folder / kind)
    return folder / kind, model.get_weights()


@pytest.mark.parametrize(
    "kind", ["model_dir", "checkpoint", "a.keras", "a.weights.h5", "tensorflow"]
)
def test_warm_start_loads_what_fits_and_says_what_did_not(
    make_trainer, tmp_path, warnings_logged, kind
):
    source, weights = write_source(kind, make_trainer, tmp_path / "source")
    trainer = make_trainer(lambda: still(head=2), 2 if kind == "a.keras" else 0, warm_start=source)
    assert trainer.train(CASE.input(), steps=1).step == 1
    assert not np.array_equal(weights[0], oracle.build(still).get_weights()[0])
    oracle.assert_weights(list(trainer.variables().values())[:2], weights[:2], atol=0)
    assert "sequential/head/kernel ((8, 1) there, (8, 2) here)" in warnings_logged()[0]


def test_an_estimators_folder_is_no_model_dir_but_a_warm_start(make_trainer, tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.get_variable(
            "dnn/hiddenlayer_0/kernel", initializer=np.full((6, 8), 3, "float32")
        )
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.train.Saver().save(session, str(tmp_path / "before/model.ckpt"), 100)
    folder = (tmp_path / "before").rename(tmp_path / "estimator")
    with pytest.raises(raydist.CheckpointError, match=r"Estimator.*warm_start"):
        make_trainer(still, name="estimator").train(CASE.input(), steps=1)
    with pytest.raises(raydist.CheckpointError, match=r"matches nothing.*dnn/hiddenlayer_0/kernel"):
        make_trainer(still, warm_start=folder).train(CASE.input(), steps=1)
    start = raydist.WarmStart(
        folder,
        include="dense/kernel",
        rename={"sequential/dense/kernel": "dnn/hiddenlayer_0/kernel"},
    )
    trainer = make_trainer(still, warm_start=start)
    trainer.train(CASE.input(), steps=1)
    assert (trainer.variables()["sequential/dense/kernel"] == 3).all()


def test_a_warm_start_loads_state_and_only_into_a_fresh_job(make_trainer, tmp_path):
    make_trainer(counting, name="first").train(rows(7), epochs=1)
    for epochs in (1, 2):
        trainer = make_trainer(counting, 2, warm_start=tmp_path / "first")
        assert trainer.train(rows(7), epochs=epochs).step == 2 * epochs
        assert trainer.variables()["rows"] == 2**60 + 7 + 7 * epochs
