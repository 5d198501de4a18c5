"""A `model_dir` has one writer, on a disk and in a bucket, and a job can live in a bucket."""

import contextlib
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import models
import numpy as np
import oracle
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import stepped
from processes import free_ports

import raydist
from raydist import cli, hooks
from raydist.checkpoint import lease
from raydist.checkpoint import store as stores
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.checkpoint.store import Store
from raydist.util import outputs, paths


def save(store, step, size=3):
    store.save(Record(step), State({"model": {"w": np.full(size, step)}}, {}))
    store.flush()


@pytest.fixture(scope="module")
def weed(tmp_path_factory):
    """Starts a real S3 server, if there is one. It holds up writes for its first 15 seconds."""
    if not shutil.which("weed"):
        yield None
        return
    folder = tmp_path_factory.mktemp("s3")
    names = [
        f"{each}.port{kind}"
        for each in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    user = {
        "name": "test",
        "credentials": [{"accessKey": "key", "secretKey": "secret"}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    flags = {
        **ports,
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.config": folder / "users.json",
    }
    flags |= {
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 50,
    }
    command = ["weed", "server", "-s3", *(f"-{name}={each}" for name, each in flags.items())]
    endpoint = f"127.0.0.1:{ports['s3.port']}"
    options = (
        f"scheme=http&endpoint_override={endpoint}&region=us-east-1&allow_bucket_creation=true"
    )
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            yield lambda name: f"s3://key:secret@bucket/{name}?{options}"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def s3(weed):
    """Gives the URI of a name in a bucket on that server."""
    if not weed:
        pytest.skip("SeaweedFS is not installed")
    for _ in range(120):
        with contextlib.suppress(OSError):
            outputs.write(weed("ready"), b"x")
            break
        time.sleep(0.5)
    return weed


@pytest.fixture
def gcs():
    """The same, on a mock of Google Cloud Storage."""
    command = [sys.executable, Path(__file__).parents[1] / "scripts/gcs_mock.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            endpoint = f"127.0.0.1:{int(server.stdout.readline())}"
            options = f"scheme=http&endpoint_override={endpoint}&retry_limit_seconds=5"
            yield lambda name: f"gs://anonymous@bucket/{name}?{options}"
        finally:
            server.kill()


@pytest.fixture(params=[pytest.param("disk", marks=pytest.mark.core), "s3"])
def model_dir(request, tmp_path):
    return request.getfixturevalue("s3")(tmp_path.name) if request.param == "s3" else str(tmp_path)


OWNER = """
import sys
from raydist.checkpoint.store import Store
with Store(sys.argv[1]).claimed():
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.timed
def test_a_second_job_is_refused_until_the_owner_dies(model_dir):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER, model_dir], **pipes) as owner:
        owner.stdout.readline()
        with pytest.raises(raydist.CheckpointError, match=f"in use by process {owner.pid}"):
            raydist.Trainer(models.regressor, model_dir).train(models.Case(None).input(), steps=1)
        owner.kill()
    assert (
        raydist.Trainer(models.regressor, model_dir).train(models.Case(None).input(), steps=1).step
        == 1
    )


@pytest.mark.timed
def test_the_lease_of_another_host_holds_while_it_is_renewed(s3, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECS", 0.5)
    monkeypatch.setattr(lease, "_process_space", lambda: "")
    with Store(s3("lease")).claimed(), pytest.raises(raydist.CheckpointError, match="in use"):
        Store(s3("lease")).claimed().__enter__()
    outputs.write(s3(f"lease/checkpoints/{lease.NAME}"), b'{"host": "gone", "pid": 1}')
    with (store := Store(s3("lease"))).claimed():
        save(store, 1)
    assert store.steps() == [1]


@pytest.mark.timed
def test_two_writers_never_mix_their_files(model_dir):
    writers = [Store(model_dir) for _ in range(2)]
    for value, store in enumerate(writers):
        store.save(Record(1, rows=value), State({"model": {"w": np.full(1 << 18, value)}}, {}))
    for value, store in enumerate(writers):
        store.flush()
        saved = stores.load(store.filesystem, store.last_written)
        assert {saved.record.rows, *saved.state.groups["model"]["w"]} == {value}


# The S3 server warms up while the mock is in use.
@pytest.mark.usefixtures("weed")
@pytest.mark.parametrize("service", ["gcs", "s3"])
def test_a_job_reads_from_a_bucket_and_lives_there(service, request, make_trainer, capsys, caplog):
    from ray.train import ScalingConfig

    uri = request.getfixturevalue(service)
    case = models.CASES["adam"]
    filesystem, path = paths.resolve(uri("data/rows.parquet"))
    table = pa.table({name: list(case.columns()[name]) for name in ("x", "value")})
    pq.write_table(table, path, filesystem=filesystem)
    data = raydist.Input(uri("data"), label="value", batch_size=12)
    policy = raydist.Checkpoints(every_steps=3, keep=2)
    for max_steps in (7, models.STEPS):
        trainer = raydist.Trainer(
            case.model_fn, uri("job"), scaling=ScalingConfig(num_workers=2), checkpoints=policy
        )
        trainer.train(data, max_steps=max_steps, hooks=[hooks.TensorBoard()])
    oracle.assert_weights(trainer.variables(), oracle.expected("adam").weights)
    trainer.export(uri("job/export"))
    names = [
        each.base_name
        for each in filesystem.get_file_info(pyarrow.fs.FileSelector("bucket/job", recursive=True))
    ]
    assert "saved_model.pb" in names
    assert sum(name.startswith("events.out") for name in names) == 2
    capsys.readouterr()  # Ray may have printed a warning during the job.
    assert cli.main(["status", uri("job"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["checkpoints"] == [18, 20]
    assert "secret" not in caplog.text


def test_workers_write_and_read_a_large_state_in_a_bucket(make_trainer, s3, tmp_path, caplog):
    caplog.set_level("INFO", "raydist")
    for steps, workers in ((3, 2), (6, 3)):
        trainer = stepped.make_trainer(s3("large"), workers, large=True)
        checkpoint = trainer.train(stepped.data(0), max_steps=steps).checkpoint
    assert "relays" not in caplog.text
    copy = Path(checkpoint.to_directory(tmp_path / "copy"))
    assert {each.name[:6] for each in copy.glob("*.bin")} == {"arrays", "shard-", "shared"}
    oracle.assert_same_bits(trainer.variables(checkpoint=copy), trainer.variables())
