"""What a release wrote still opens."""

import json
import shutil

import keras
import numpy as np
import oracle
import pytest
import released
import tensorflow as tf

import raydist
from raydist import cli

RELEASE, LAST_RELEASE = released.FIXTURES / "97eee84", released.FIXTURES / "27ad809"
STATES = ("stopped", "finished")


@pytest.mark.parametrize("name", released.PROGRAMS)
def test_a_released_job_has_a_status(name, capsys):
    assert cli.main(["status", str(RELEASE / "jobs" / name), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["step"]) == ("finished", released.PROGRAMS[name].stop)
    job = raydist.Job(RELEASE / "jobs" / name)
    assert (job.status, job.checkpoints[-1]) == ("finished", status["step"])
    assert (job.params, len(job.history)) == (None, 0)
    assert len(job.variables()) == len(released.ends("97eee84")[name]["weights"])


def test_released_exports_serve_and_warm_start(make_trainer):
    weights = [
        np.array(each, "float32") for each in released.ends("97eee84")["finished"]["weights"]
    ]
    a, b = (released.columns()[name].astype("float32") for name in "ab")
    wanted = np.tanh(np.stack([a, b], 1) @ weights[0] + weights[1]) @ weights[2] + weights[3]
    served = tf.saved_model.load(RELEASE / "exports/saved_model").signatures["serving_default"]
    np.testing.assert_allclose(served(a=a, b=b)["prediction"], wanted, atol=1e-5)
    file = RELEASE / "exports/model.keras"
    oracle.assert_weights(keras.saving.load_model(file).get_weights(), weights, atol=0)

    def frozen():
        model = released.network()
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model

    trainer = make_trainer(frozen, warm_start=file)
    trainer.train(released.rows_of(RELEASE / "data/parquet"), steps=1)
    oracle.assert_weights(trainer.variables(), weights, atol=0)


@pytest.mark.parametrize("name", released.SCRIPTS)
def test_the_last_releases_jobs_can_be_read(name):
    last_call = "fit-twice/fit-2" if name == "fit-twice" else name
    stopped, finished = (raydist.Job(LAST_RELEASE / each / last_call) for each in STATES)
    stop = released.SCRIPTS[name].stop
    assert (stopped.status, finished.status) == STATES
    assert (stopped.checkpoints[-1], len(stopped.history)) == (stop, stop)
    assert finished.history["step"].to_pylist() == list(range(1, finished.checkpoints[-1] + 1))
    assert finished.params == ({"batch_size": 8} if name == "input-fn" else None)
    oracle.assert_weights(finished.variables(), released.ends("27ad809")[name]["weights"], atol=0)


def test_the_last_releases_exports_serve_and_its_job_exports_again(make_trainer, tmp_path):
    kernel, bias = map(np.array, released.ends("27ad809")["csv"]["weights"])
    rows = {"size": tf.constant([0.5, -1.0, 2.0]), "place": tf.constant(["?", "café", "hôtel"])}
    wanted = tf.nn.softmax(np.column_stack([rows["size"], np.eye(3)]) @ kernel + bias)
    shutil.copytree(LAST_RELEASE / "finished/csv", tmp_path / "job")
    make_trainer(released.places).export(tmp_path / "again")
    for folder in (LAST_RELEASE / "exports/saved_model", tmp_path / "again"):
        saved = tf.saved_model.load(folder)
        served = saved.signatures["serving_default"](**rows)["prediction"]
        np.testing.assert_allclose(served, wanted, atol=1e-6)
    model = keras.saving.load_model(LAST_RELEASE / "exports/model.keras")
    served = model({name: column[:, None] for name, column in rows.items()})
    np.testing.assert_allclose(served, wanted, atol=1e-6)
