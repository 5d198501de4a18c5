"""Whole programs in processes of their own, as users run them."""

import os
import re
import select
import signal
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import hosts
import pytest
from processes import PRELUDE, ROOT, command, eventually, is_gone, run

from raydist.checkpoint.store import Store


def test_digits_reaches_95_percent_with_no_noise(tmp_path):
    done = run([sys.executable, ROOT / "jobs/digits.py"], tmp_path)
    assert float(re.fullmatch(r"test accuracy: ([\d.]+)% on 450 rows\n", done.stdout)[1]) >= 95
    lines = done.stderr.splitlines()
    assert all(line.startswith("raydist: ") for line in lines), done.stderr
    assert lines[-1].startswith("raydist: step 660/660, epoch 30, loss ")


def test_lazy_datasets_run_on_a_full_cluster_and_ctrl_c_saves_the_job(tmp_path):
    body = """
    import signal
    # As in a terminal. Tests that a shell runs in the background inherit an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Started first, Ray has no spare CPUs, and the workers take both.
    ray.init(address="local", num_cpus=2, include_dashboard=False)

    def lazy(rows):
        dataset = ray.data.range(rows).map_batches(lambda b: {"x": b["id"] / rows, "y": b["id"] / rows})
        return raydist.Input(dataset, label="y", batch_size=8)

    trainer = raydist.Trainer(model_fn, "job", scaling=ScalingConfig(num_workers=2))
    print("@", trainer.train(lazy(40), epochs=2).step, trainer.evaluate(lazy(21))["rows"])
    hook = raydist.hooks.Every(lambda context: print("@", context.step, context.workers[0].pid, flush=True))
    trainer.train(data, hooks=[hook])
    """
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command(tmp_path, body), **options) as driver:
        try:
            said = (line.split()[1:] for line in driver.stdout if line.startswith("@ "))
            lines = [next(said) for _ in range(20)]
            # A terminal sends Ctrl-C to the whole group of processes.
            os.killpg(driver.pid, signal.SIGINT)
            lines += said
            driver.wait(60)
        finally:
            driver.kill()
    assert lines[0] == ["10", "21"]
    step, pid = map(int, lines[-1])
    assert (driver.returncode, Store(tmp_path / "job").steps()) == (130, [10, step])
    eventually(lambda: is_gone(pid))


@pytest.mark.timeout(400)
def test_a_short_soak(tmp_path):
    """A kill, a lost node, a resize, and a `kill -9` of the driver, which must leave no worker."""
    done = run([sys.executable, ROOT / "benchmarks/soak.py", "--faults", "4"], tmp_path)
    assert "same bits: True; processes left: 0; files left: 0" in done.stdout


@pytest.mark.skipif(not hosts.are_possible(), reason="can't make network namespaces")
def test_a_job_on_one_machine_is_closed_to_other_hosts_and_users_and_leaves_no_folder(tmp_path):
    body = """
    import os, psutil
    from ray._common.usage import usage_lib
    from raydist.runtime import ray_compat
    raydist.fit(model_fn(), rows["x"], rows["y"], verbose=0, scaling=ScalingConfig(num_workers=2))
    assert not ray.get(ray.remote(lambda: usage_lib.usage_stats_enabled()).remote())
    family = psutil.Process().children(recursive=True)
    assert not any("dashboard/dashboard.py" in " ".join(each.cmdline()) for each in family)
    assert ray_compat.existing_address() is None
    print(flush=True)
    input()
    """
    # It is too long for the path of a socket.
    parent = tmp_path / ("long" * 10)
    with hosts.Network() as network:
        laptop, stranger = network.plug(), network.head
        # With a route to the world, Ray would pick that interface. It leads nowhere.
        laptop.run("ip", "route", "add", "default", "dev", "eth0")
        settings = ["env", "-uRAY_ADDRESS", f"RAY_TMPDIR={parent}", "RAY_USAGE_STATS_ENABLED=1"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        script = laptop.popen([*settings, *command(tmp_path, body)], **pipes)
        # The stranger tries each port as soon as it listens, from the start until the workers idle.
        is_idle = False
        while not is_idle:
            is_idle = bool(select.select([script.stdout], [], [], 0.2)[0])
            assert stranger.reached(laptop.ip, laptop.listening()) == []
        assert script.stdout.readline() == b"\n"
        lines = laptop.run("ss", "-ltnH").splitlines()
        addresses = [line.split()[3].rpartition(":")[0] for line in lines]
        assert len([each for each in addresses if each.endswith("%lo")]) == 2
        assert [each for each in addresses if not re.search(r"127\.0\.0\.1|%lo", each)] == []

        (folder,) = parent.iterdir()
        link = (folder / "ray/session_latest").readlink().parents[1]
        assert [stat.S_IMODE(each.stat().st_mode) for each in (folder, link)] == [0o700] * 2
        assert (folder / "ray/session_latest/logs/raylet.out").exists()
        script.communicate(b"\n")
        assert script.returncode == 0
    assert not (folder.exists() or link.exists())


@pytest.mark.parametrize("failure", ["exception", "lost worker"])
def test_rays_logs_are_kept_and_named_after_a_failure(tmp_path, failure):
    body = f"""
    import contextlib, os
    from raydist.cluster.pool import ActorPool
    from raydist.cluster.request import ResourceRequest
    from raydist.worker.worker import Worker
    pool = ActorPool(ResourceRequest(1, {{"CPU": 1}}), raydist.Recovery())
    assert {failure!r} != "exception"
    group = pool.start(None)
    os.kill(group.workers[0].pid, 9)
    with contextlib.suppress(raydist.WorkerError):
        group.call(Worker.devices)
    """
    settings = {**os.environ, "RAY_TMPDIR": str(tmp_path / "temporary")}
    done = subprocess.run(command(tmp_path, body), env=settings, capture_output=True, text=True)
    assert done.returncode == (failure == "exception"), done.stderr
    (logs,) = map(Path, re.findall("raydist: Ray's logs are kept in (.*)", done.stderr))
    assert logs.is_relative_to(tmp_path / "temporary")
    assert (logs / "raylet.out").read_text()


def test_a_notebook_gets_a_bar_and_its_steps_reach_workers(tmp_path):
    from jupyter_client.manager import run_kernel

    cell = """
    def spec_fn():
        def train_step(batch):
            loss = 0.0
            if batch.step > 4:  # AutoGraph needs the cell's source for this.
                loss = 1.0
            return loss
        return raydist.ModelSpec(train_step=train_step)

    with raydist.Trainer(spec_fn, "job", scaling=ScalingConfig()) as trainer:
        print("sum", sum(trainer.train(data, epochs=2).history["loss"].to_pylist()))

    import keras

    class Counting(keras.Sequential):
        def train_step(self, data):
            is_late = 0.0
            if self.optimizer.iterations > 2:
                is_late = 1.0
            return {**super().train_step(data), "is_late": is_late}

    model = Counting([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    history = raydist.fit(model, rows["x"][:, None], rows["y"], epochs=2, scaling=ScalingConfig())
    print("late", history.history["is_late"])
    """
    said = []
    with run_kernel(cwd=tmp_path) as client:
        client.execute_interactive(PRELUDE, timeout=60)
        reply = client.execute_interactive(
            textwrap.dedent(cell),
            timeout=120,
            output_hook=lambda each: said.append(each["content"]),
        )
    assert reply["content"]["status"] == "ok", reply["content"]
    output = "".join(each["text"] for each in said if each.get("name") == "stdout")
    assert "\r100%|" in output
    assert "step 10/10" in output
    assert "sum 5.0" in output
    assert output.count("Epoch 2/2") == 1
    assert "late [0.0, 1.0]" in output
