"""A cluster of hosts that share no folder, with a head that trains nothing."""

import re
import subprocess
import sys
import threading
import time

import hosts
import oracle
import pytest
import stepped
from processes import eventually, own_lines

import raydist

pytestmark = [
    pytest.mark.timeout(400),
    pytest.mark.skipif(not hosts.are_possible(), reason="can't make network namespaces"),
]
RAYS_WORKER_PORTS = range(10002, 20000)


@pytest.fixture
def cluster():
    with hosts.Cluster() as cluster:
        # Only the head has the module that `model_fn` is in.
        cluster.head.run("cp", stepped.__file__, ".")
        yield cluster


def assert_matches_keras(ended, steps, large=False):
    model = oracle.build(lambda: stepped.model_fn({"dropout": 0.0, "large": large}))
    rows = stepped.rows()
    for step in range(steps):
        model.train_on_batch(
            *(rows[name][step * stepped.BATCH % stepped.ROWS :][: stepped.BATCH] for name in "xy")
        )
    oracle.assert_weights(ended["weights"], stepped.used(model.get_weights()))


def advance_to(job, *wanted):
    """Returns the steps that were taken again on the way."""
    before = len(job.steps) - job.steps[-1]
    for _ in range(60):
        if sorted(node for node, _ in job.workers) == [host.ip for host in wanted]:
            return len(job.steps) - job.steps[-1] - before
        time.sleep(0.5)
        job.advance()
    raise AssertionError(job.log.read_text())


def assert_is_closed_to_the_head(cluster, job):
    """The head trains nothing. Of a worker's ports it may reach only the one that is Ray's."""
    for ip, pid in job.workers:
        ports = next(host for host in cluster.hosts if host.ip == ip).listening(pid)
        (rays,) = [port for port in ports if port in RAYS_WORKER_PORTS]
        assert (len(ports), cluster.head.reached(ip, ports)) == (2, [rays])


def assert_another_keras_is_named_at_start_up(cluster, usual, tmp_path):
    record = tmp_path / "keras-3.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: keras\nVersion: 3.1.0\n")
    odd = cluster.add(path=str(tmp_path))
    job = stepped.Job(cluster.head.popen, tmp_path / "odd", model_dir="odd", workers=2)
    assert job.process.wait() == 1
    said = own_lines(job.log.read_text())[-1]
    assert f"ode {odd.ip} has " in said and f"ode {usual.ip} has " in said
    assert re.search(r"has keras .*3\.1\.0.* Install the same version|keras 3\.1\.0, but", said)


NOTICE = """
import datetime, http.server, json, os
class Mock(http.server.BaseHTTPRequestHandler):
    def do_PUT(self):
        self.answer(200, "token")
    def do_GET(self):
        open("asked", "w").close()
        when = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=2)
        notice = json.dumps({"action": "terminate", "time": when.isoformat()})
        self.answer(200 if os.path.exists("notice") else 404, notice)
    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())
http.server.HTTPServer(("127.0.0.1", 8000), Mock).serve_forever()
"""


def test_joins_a_loss_a_partition_a_drain_and_a_host_with_another_keras(cluster, tmp_path):
    """The state is sharded, and too large for the driver. No worker reaches the model_dir."""
    options = {"model_dir": "job", "workers": [1, 2], "stall_secs": 6, "large": True}
    job = stepped.Job(cluster.head.popen, tmp_path / "log", **options)
    eventually(lambda: "waiting for room for 1 worker with 1 CPU" in job.log.read_text(), 60)
    first = cluster.add()
    job.advance(2)
    second = cluster.add()
    assert advance_to(job, first, second) == 0
    assert_is_closed_to_the_head(cluster, job)

    first.kill()
    advance_to(job, second)
    third = cluster.add()
    assert advance_to(job, second, third) == 0

    cluster.head.run("ip", "link", "set", third.link, "down")
    advance_to(job, second)
    assert re.search(
        rf"on {third.ip}\) has held up '\w+' for \d s. It doesn't answer", job.log.read_text()
    )
    fourth = cluster.add()
    advance_to(job, second, fourth)

    second.popen([sys.executable, "-c", NOTICE], stderr=subprocess.DEVNULL)
    flags = ["--address", hosts.HEAD, "--metadata-url", "http://127.0.0.1:8000"]
    watcher = second.popen([hosts.BIN / "raydist", "watch-spot", "aws", *flags])
    second.run("timeout", "30", "sh", "-c", "until [ -e asked ]; do sleep 0.1; done")
    job.advance(2)
    assert (watcher.poll(), len(job.workers)) == (None, 2)
    second.run("touch", "notice")
    assert watcher.wait(30) == 0
    assert advance_to(job, fourth) == 0
    second.kill()
    job.advance(3)
    job.finish()
    said = job.log.read_text()
    assert "can't reach the model_dir, so the driver relays" in said
    assert "the job goes back" not in said

    on_one_host = options | {"workers": 2, "cpus": 0.5}
    job = stepped.Job(cluster.head.popen, tmp_path / "resumed", **on_one_host)
    job.advance(2)
    assert_is_closed_to_the_head(cluster, job)
    assert "not all workers can reach" in job.log.read_text()
    assert_matches_keras(job.finish(), job.steps[-1], large=True)

    assert_another_keras_is_named_at_start_up(cluster, fourth, tmp_path)


def test_two_jobs_at_once_a_cut_between_workers_and_the_doctor(cluster, tmp_path):
    one, other = cluster.add_several(2, "--num-cpus=2")
    doctor = hosts.BIN / "raydist", "doctor"
    report = cluster.head.run(*doctor, "--model-dir", "checked", "--input", raydist.__file__)
    assert re.search(rf"{one.ip}: raydist \S+, tensorflow \S+, keras \S+; 2 CPU, 0 GPU", report)
    assert len(re.findall(r"all-reduce of 16 MiB of \w+: [\d,]+ MB/s", report)) == 5
    for line in ("reaches every", "deletes in checked", "node reads", "agree with one CPU process"):
        assert line in report
    jobs = [
        stepped.Job(
            cluster.head.popen, tmp_path / name, model_dir=name, workers=workers, stall_secs=6
        )
        for name, workers in (("a", 3), ("b", 1))
    ]
    for job in jobs * 3:
        job.advance()
    assert_matches_keras(jobs[1].finish(), 3)

    job = jobs[0]
    one.run("ip", "neigh", "replace", other.ip, "lladdr", "02:00:00:00:00:00", "dev", "eth0")
    going_on = threading.Thread(target=job.advance, args=[4])
    going_on.start()
    eventually(lambda: "the network between them is cut" in job.log.read_text(), 30)
    one.run("ip", "neigh", "del", other.ip, "dev", "eth0")
    going_on.join()
    assert_matches_keras(job.finish(), job.steps[-1])

    one.run("ip", "route", "add", "blackhole", other.ip)
    blind = cluster.add("--num-gpus=1")
    cluster.head.run("sh", "-c", "echo 1 > rows.csv")
    with pytest.raises(AssertionError) as failed:
        cluster.head.run(*doctor, "--model-dir", "/proc/job", "--input", "rows.csv")
    for problem in (
        f"{one.ip} can't reach {other.ip}. Open all TCP ports",
        f"Ray has 1 GPU on {blind.ip}, but TensorFlow sees 0. Check the driver",
        "/proc/job can't be a model_dir",
        f"{one.ip}.* can't read .*rows.csv.* Put the input in a bucket",
    ):
        assert failed.match(f"problem: .*{problem}")
