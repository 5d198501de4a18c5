"""Ordinary faults destroy no finished work, end no job, and show no secret."""

import contextlib
import errno
import os
import resource
import socket
import traceback

import models
import pytest
from processes import contents

import raydist
from raydist import cli, hooks
from raydist.hooks import background
from raydist.util import outputs

CASE = models.Case(models.regressor)


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("name", ["served", "model.keras"])
def test_a_failed_export_leaves_the_old_one(make_trainer, tmp_path, monkeypatch, name):
    trainer, out = make_trainer(models.regressor), tmp_path / "out"
    trainer.train(CASE.input(), steps=1)
    trainer.export(out / name)
    (out / name).chmod(0o700)
    before, copy = contents(out), outputs._copy
    trainer.train(CASE.input(), steps=1)

    def copy_to_a_full_disk(local, *rest):
        is_last = local.endswith(("saved_model.pb", ".keras"))
        with files_limited_to(100) if is_last else contextlib.nullcontext():
            copy(local, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(outputs, "_copy", copy_to_a_full_disk)
        with pytest.raises(raydist.CheckpointError, match=r"Can't write the export.*too large"):
            trainer.export(out / name)
    assert contents(out) == before
    trainer.export(out / name)
    assert contents(out).keys() == before.keys()
    assert contents(out) != before
    assert (out / name).stat().st_mode & 0o777 == 0o700


def test_a_csv_logger_on_a_full_disk_costs_one_warning(make_trainer, warnings_logged):
    hook = hooks.KerasCallbacks([models.keras.callbacks.CSVLogger("/dev/full")])
    assert make_trainer(models.regressor).train(CASE.input(), epochs=3, hooks=[hook]).step == 15
    (warning,) = warnings_logged()
    assert warning.startswith("CSVLogger is failing")


def test_tensorboard_on_a_full_disk_costs_one_warning(
    make_trainer, tmp_path, monkeypatch, warnings_logged
):
    from tensorboardX import record_writer

    monkeypatch.setattr(record_writer, "open_file", lambda path: open("/dev/full", "wb", 0))  # noqa: SIM115
    hook = hooks.TensorBoard(every_steps=1)
    result = make_trainer(models.regressor).train_and_evaluate(
        CASE.input(), CASE.input(), epochs=3, hooks=[hook]
    )
    (warning,) = warnings_logged()
    assert (result.step, raydist.Job(tmp_path / "job").status) == (15, "finished")
    assert warning.startswith("TensorBoard is failing")
    assert os.strerror(errno.ENOSPC) in warning


@pytest.mark.slow
@pytest.mark.timed
@pytest.mark.parametrize("fault", ["down", "silent"])
def test_a_failing_mlflow_server_costs_one_warning(
    make_trainer, monkeypatch, warnings_logged, fault
):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(background, "PATIENCE_SECS", 1)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if fault == "silent":
            server.listen()
        hook = hooks.MLflow(f"http://me:hunter2@127.0.0.1:{server.getsockname()[1]}", every_steps=1)
        assert make_trainer(models.regressor).train(CASE.input(), steps=9, hooks=[hook]).step == 9
    (warning,) = warnings_logged()
    assert warning.startswith("MLflow is failing")
    assert "hunter2" not in warning


# Arrow refuses each of these as it parses them, so nothing is connected to.
BAD_URIS = [
    "s3://key:hunter2@bucket/a?region=x&no_such_option=1",
    "s3://key:hun/hunter2@bucket/a?region=x",
    "s3://key:hun hunter2@bucket/a?region=x",
    "nothing://key:hunter2@bucket/a",
]


@pytest.mark.parametrize("uri", BAD_URIS, ids=range(len(BAD_URIS)))
def test_a_secret_is_in_no_error_log_or_file(make_trainer, tmp_path, caplog, capsys, uri):
    caplog.set_level("DEBUG", "raydist")
    trainer = make_trainer(
        lambda params: models.regressor(), params={"from": uri, "api_key": "hunter2"}
    )
    trainer.train(CASE.input(), steps=1)
    uses = [
        lambda: raydist.Trainer(models.regressor, uri),
        lambda: raydist.Job(uri),
        lambda: trainer.export(uri),
        lambda: trainer.variables(checkpoint=uri),
        lambda: trainer.train(raydist.Input(uri, label="y", batch_size=1), steps=1),
        lambda: trainer.train(CASE.input(), steps=1, hooks=[hooks.TensorBoard(uri)]),
        lambda: make_trainer(models.regressor, name="warm", warm_start=uri).train(
            CASE.input(), steps=1
        ),
    ]
    said = [repr(raydist.WarmStart(uri)), repr(raydist.Input(uri))]
    for use in uses:
        with pytest.raises((ValueError, raydist.RaydistError)) as caught:
            use()
        said += traceback.format_exception(caught.value)
    assert cli.main(["status", uri]) == 1
    said += [caplog.text, *capsys.readouterr(), str(contents(tmp_path))]
    assert [each for each in said if "hunter2" in each] == []
