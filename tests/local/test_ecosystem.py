"""`raydist status`, MLflow and Tune."""

import json
import subprocess
import sys
import time
from unittest.mock import Mock

import models
import pytest

import raydist
from raydist import cli, hooks
from raydist.checkpoint.store import Store
from raydist.driver import health

CASE = models.Case(models.regressor)


def test_status_needs_neither_ray_nor_tensorflow(make_trainer, tmp_path, capsys):
    trainer = make_trainer(models.regressor)
    trainer.train(CASE.input(), epochs=2)
    result = trainer.train(CASE.input(), epochs=20)
    assert min(result.times["compute"], result.times["checkpoints"], result.times["start"]) > 0
    code = "import sys; sys.modules.update(ray=None, tensorflow=None); from raydist import cli; cli.main()"
    shown = subprocess.check_output(
        [sys.executable, "-c", code, "status", tmp_path / "job"], text=True
    )
    for text in (
        "finished",
        "100 of 100",
        "rows/s",
        *(f"{kind} " for kind in ("input", "compute", "communication", "hooks", "checkpoints")),
        f"loss {result.metrics['loss']:.4g}",
        "10, 100",
        "*",
    ):
        assert text in shown
    assert cli.main(["status", str(tmp_path / "job"), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["metrics"], status["curve"][0][0], status["failures"]) == (result.metrics, 1, [])
    assert status["times"]["compute"] == pytest.approx(result.times["compute"])

    (tmp_path / "job" / hooks.status.FILE).write_text("{")
    assert cli.main(["status", str(tmp_path / "job")]) == 0
    assert "100, epochs done: 20" in capsys.readouterr().out
    assert cli.main(["status", str(tmp_path / "other")]) == 1
    assert "holds no raydist job" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.timed
def test_slow_hooks_are_named_once_in_the_log_and_by_status(
    make_trainer, tmp_path, monkeypatch, caplog, capsys
):
    monkeypatch.setattr(health, "_ADVICE_SECS", 3)
    caplog.set_level("INFO", "raydist")
    wait = hooks.Every(lambda _: time.sleep(1), every_steps=1)
    make_trainer(models.regressor).train(CASE.input(), steps=5, hooks=[wait])
    advice = "of the time goes into hooks: call them less often"
    assert caplog.text.count(advice) == 1
    capsys.readouterr()
    assert cli.main(["status", str(tmp_path / "job")]) == 0
    assert advice in capsys.readouterr().out


@pytest.mark.slow
def test_a_resumed_job_is_one_mlflow_run(make_trainer, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)
    import mlflow

    uri, losses = f"sqlite:///{tmp_path}/mlflow.db", []
    for max_steps in (2, 4):
        hook = hooks.MLflow(uri, experiment="mine", every_steps=1)
        result = make_trainer(models.regressor).train(
            CASE.input(), max_steps=max_steps, hooks=[hook]
        )
        losses += result.history["loss"].to_pylist()
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    logged = sorted(
        (each.step, each.value) for each in client.get_metric_history(run.info.run_id, "loss")
    )
    assert (run.info.status, logged) == (
        "FINISHED",
        [pytest.approx(each) for each in enumerate(losses, 1)],
    )


def test_the_tune_hook_needs_a_trial(make_trainer):
    with pytest.raises(raydist.ConfigError, match="only inside a Ray Tune trial"):
        make_trainer(models.regressor).train(CASE.input(), steps=1, hooks=[hooks.Tune()])


def enter_trial(monkeypatch, report):
    monkeypatch.setattr("ray.tune.get_context", lambda: Mock(get_trial_id=lambda: "one"))
    monkeypatch.setattr("ray.tune.report", report)


@pytest.mark.parametrize("validates", [False, True])
def test_tune_hears_only_of_steps_that_are_saved(make_trainer, monkeypatch, tmp_path, validates):
    heard = []

    def report(metrics):
        saved = Store(str(tmp_path / "job"), raydist.Checkpoints()).newest().record
        heard.append((metrics["step"], saved.step, saved.finished, "val_loss" in metrics))

    enter_trial(monkeypatch, report)
    trainer, limits = make_trainer(models.regressor), {"max_steps": 12, "hooks": [hooks.Tune()]}
    if validates:
        trainer.train_and_evaluate(CASE.input(), CASE.input(), **limits)
    else:
        trainer.train(CASE.input(), **limits)
    assert heard == [(step, step, step == 12, validates) for step in (5, 10, 12)]


def test_tune_does_not_hear_of_an_evaluation_that_was_rolled_back(monkeypatch):
    heard, hook = [], hooks.Tune()
    enter_trial(monkeypatch, lambda metrics: heard.append(metrics["step"]))

    def at(step, evaluated):
        return Mock(step=step, has_validation=True, scores={} if evaluated else None, logs={})

    hook.begin(at(0, False))
    hook.after_run(at(3, True))
    # A worker dies before the save. An evaluation by time then falls on another step.
    for context in (at(3, False), at(4, True)):
        hook.after_run(context)
        hook.before_run(context)
    assert heard == [4]
