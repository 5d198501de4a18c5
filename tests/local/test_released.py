"""What a release wrote still opens, and what it offered is still there."""

import json
from pathlib import Path

import keras
import numpy as np
import oracle
import pytest
import released
import tensorflow as tf

import raydist
from raydist import cli

RELEASE = Path(__file__).parents[1] / "fixtures" / "97eee84"


def stored(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


@pytest.mark.parametrize("name", released.PROGRAMS)
def test_a_released_job_has_a_status(name, capsys):
    assert cli.main(["status", str(RELEASE / "jobs" / name), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["step"]) == ("finished", released.PROGRAMS[name].stop)
    job = raydist.Job(RELEASE / "jobs" / name)
    assert (job.status, job.checkpoints[-1]) == ("finished", status["step"])
    assert (job.params, len(job.history)) == (None, 0)
    assert len(job.variables()) == len(stored("ends")[name]["weights"])


def test_released_exports_serve_and_warm_start(make_trainer):
    weights = [np.array(each, "float32") for each in stored("ends")["finished"]["weights"]]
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


def test_every_released_name_and_argument_is_still_there():
    now = released.public_names()
    for name, then in stored("names").items():
        assert name in now
        assert set(then.get("bases", ())) <= set(now[name].get("bases", ())), name
        old, new = then["arguments"], now[name]["arguments"]
        by_position = [each for each in old if each[1].startswith("POSITIONAL")]
        assert [each[:2] for each in new[: len(by_position)]] == [e[:2] for e in by_position], name
        defaults = {argument: default for argument, _, default in new}
        for argument, _, default in old:
            assert argument in defaults, f"{name} has lost {argument}"
            # A default that is an object of options may have gained fields.
            assert (defaults.pop(argument) or "").startswith((default or "").rstrip(")")), name
        assert None not in defaults.values(), f"{name} has a new argument with no default"


def test_every_released_command_and_flag_is_still_there():
    now = released.commands()
    for command, flags in stored("commands").items():
        for flag, then in flags.items():
            assert set(then["choices"]) <= set(now[command][flag]["choices"])
        required = [flag for flag, each in now[command].items() if each["required"]]
        assert required == [flag for flag, each in flags.items() if each["required"]]
