"""What a `model_dir` tells of its job: its state, history, params and variables."""

import argparse
import dataclasses
import json
import signal
import subprocess
import sys
from pathlib import Path

import models
import numpy as np
import pyarrow as pa
import pytest
from processes import command

import raydist
from raydist import cli, hooks
from raydist.checkpoint import history

CASE = models.Case(models.regressor)


def status_of(model_dir, capsys):
    capsys.readouterr()
    assert cli.main(["status", str(model_dir), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert raydist.Job(model_dir).status == found["state"]
    return found


def raising(error, at):
    def fn(context):
        if context.step == at:
            raise error

    return hooks.Every(fn, every_steps=1)


def test_a_job_is_read_with_neither_ray_nor_tensorflow(make_trainer, tmp_path):
    trainer = make_trainer(lambda params: models.regressor(), params={"rate": 0.5})
    trainer.train(CASE.input(), max_steps=3)
    trainer.train(CASE.input(), max_steps=7)
    code = """
import json, sys
sys.modules.update(ray=None, tensorflow=None, keras=None)
import raydist
job = raydist.Job(sys.argv[1])
sums = [sum(float(each.sum()) for each in job.variables(step).values()) for step in (3, None)]
print(json.dumps([job.status, job.params, job.checkpoints, job.history["step"].to_pylist(), sums]))
"""
    found = json.loads(subprocess.check_output([sys.executable, "-c", code, tmp_path / "job"]))
    sums = [
        sum(float(each.sum()) for each in trainer.variables(checkpoint=step).values())
        for step in (3, 7)
    ]
    assert found == ["finished", {"rate": 0.5}, [3, 7], list(range(1, 8)), sums]
    with pytest.raises(raydist.CheckpointError, match="holds no raydist job"):
        raydist.Job(tmp_path / "other")
    assert not (tmp_path / "other").exists()
    with pytest.raises(raydist.CheckpointError, match="It is one checkpoint"):
        raydist.Job(next(tmp_path.glob("job/checkpoints/step-*")))


def test_running_failed_stopped_and_finished_are_told_apart(make_trainer, tmp_path, capsys):
    trainer, folder, seen = make_trainer(models.regressor), tmp_path / "job", []
    look = hooks.Every(lambda _: seen.append(raydist.Job(folder).status), every_steps=2)
    with pytest.raises(KeyError):
        trainer.train(CASE.input(), epochs=2, hooks=[look, raising(KeyError("no such town"), 3)])
    found = status_of(folder, capsys)
    assert (seen, found["state"]) == (["running"], "failed")
    assert found["error"] == "KeyError: 'no such town'"
    cli.main(["status", str(folder)])
    assert "KeyError: 'no such town'" in capsys.readouterr().out

    with pytest.raises(KeyboardInterrupt):
        trainer.train(CASE.input(), epochs=2, hooks=[raising(KeyboardInterrupt(), 6)])
    assert [status_of(folder, capsys)[key] for key in ("state", "error")] == ["stopped", None]
    trainer.train(CASE.input(), epochs=2)
    assert status_of(folder, capsys)["state"] == "finished"

    with pytest.raises(raydist.InputError):
        trainer.train(raydist.Input(tmp_path / "mistyped.csv", label="y", batch_size=1), epochs=3)
    trainer.train(CASE.input(), epochs=2)
    assert [status_of(folder, capsys)[key] for key in ("state", "error")] == ["finished", None]


def test_a_job_that_fails_before_its_first_step_says_why(make_trainer, tmp_path, capsys):
    def model_fn(params):
        raise ValueError("no layers today")

    with pytest.raises(ValueError, match="no layers"):
        make_trainer(model_fn, params=[1]).train(CASE.input(), steps=1)
    found, job = status_of(tmp_path / "job", capsys), raydist.Job(tmp_path / "job")
    assert (found["state"], "no layers today" in found["error"]) == ("failed", True)
    assert (job.params, job.checkpoints, len(job.history)) == ([1], [], 0)


@pytest.mark.slow
def test_a_killed_job_is_dead_and_its_history_ends_at_its_checkpoint(tmp_path, capsys):
    body = """
    def wait(context):
        if context.step == 7:
            while raydist.Job("job").checkpoints[-1:] != [4]:
                time.sleep(0.05)
            print("waiting", flush=True)
            time.sleep(100)

    trainer = raydist.Trainer(model_fn, "job", checkpoints=raydist.Checkpoints(every_steps=4))
    trainer.train(data, epochs=9, hooks=[raydist.hooks.Every(wait, every_steps=1)])
    """
    with subprocess.Popen(command(tmp_path, body), cwd=tmp_path, stdout=subprocess.PIPE) as driver:
        try:
            assert any(b"waiting" in line for line in driver.stdout)
            assert status_of(tmp_path / "job", capsys)["state"] == "running"
        finally:
            driver.send_signal(signal.SIGKILL)
    assert status_of(tmp_path / "job", capsys)["state"] == "dead"
    assert raydist.Job(tmp_path / "job").history["step"].to_pylist() == [1, 2, 3, 4]


@pytest.mark.parametrize("shared_rows", [4, 4096])
@pytest.mark.slow
def test_the_history_of_several_calls_is_that_of_one(
    make_trainer, tmp_path, monkeypatch, shared_rows
):
    monkeypatch.setattr(history, "SHARED_ROWS", shared_rows)
    policy, data = raydist.Checkpoints(every_steps=3, keep=2), CASE.input()
    whole = make_trainer(models.regressor, name="whole").train_and_evaluate(data, data, epochs=4)
    for epochs in (1, 3, 4):
        trainer = make_trainer(models.regressor, checkpoints=policy)
        trainer.train_and_evaluate(data, data, epochs=epochs)
    for name in ("whole", "job"):
        assert raydist.Job(tmp_path / name).history.to_pylist() == whole.history.to_pylist()
    assert bool(list(tmp_path.glob("job/history/*"))) == (shared_rows == 4)


def test_the_history_goes_back_with_the_checkpoint(make_trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "SHARED_ROWS", 2)
    policy = raydist.Checkpoints(every_steps=4)
    make_trainer(models.regressor, checkpoints=policy).train(CASE.input(), max_steps=8)
    (arrays,) = tmp_path.glob("job/checkpoints/step-*8-*/*.bin")
    arrays.write_bytes(bytes(arrays.stat().st_size))
    other = dataclasses.replace(CASE, label="flag").input()
    again = make_trainer(models.regressor, checkpoints=policy).train(other, max_steps=9).history
    stored = raydist.Job(tmp_path / "job").history
    assert stored["step"].to_pylist() == list(range(1, 10))
    assert stored["loss"][4:].to_pylist() == again["loss"].to_pylist()


def test_a_damaged_history_costs_a_warning(make_trainer, tmp_path, warnings_logged):
    make_trainer(models.regressor).train(CASE.input(), max_steps=2)
    (file,) = tmp_path.glob(f"job/checkpoints/*/{history.FILE}")
    file.write_bytes(file.read_bytes()[:-20])
    make_trainer(models.regressor).train(CASE.input(), max_steps=4)
    assert ["history lacks its rows" in each for each in warnings_logged()] == [True]
    assert raydist.Job(tmp_path / "job").history["step"].to_pylist() == [3, 4]


def test_params_of_any_kind_are_stored(make_trainer, tmp_path):
    @dataclasses.dataclass
    class Sizes:
        widths: tuple = (8, 4)

    params = {
        "sizes": Sizes(),
        "flags": argparse.Namespace(rate=np.float32(0.5), data=Path("a/b")),
        "mean": np.arange(2),
        "activation": np.tanh,
        "table": pa.table({"a": [1]}),
        3: None,
    }
    make_trainer(lambda params: models.regressor(), params=params).train(CASE.input(), steps=1)
    assert raydist.Job(tmp_path / "job").params == {
        "sizes": {"widths": [8, 4]},
        "flags": {"rate": 0.5, "data": "a/b"},
        "mean": [0, 1],
        "activation": "<tanh>",
        "table": "<Table>",
        "3": None,
    }
