"""Whole programs in processes of their own, as users run them."""

import os
import re
import signal
import subprocess
import sys
import textwrap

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


def test_the_embedded_ray_listens_on_loopback_only(tmp_path):
    body = """
    import psutil
    from raydist import runtime
    from ray._common.usage import usage_lib
    runtime.connect()
    is_reporting = ray.get(ray.remote(lambda: usage_lib.usage_stats_enabled()).remote())
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [each for process in family for each in process.net_connections()]
    addresses = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"}
    print(sorted(addresses), is_reporting)
    print("reporter", any("dashboard/dashboard.py" in " ".join(each.cmdline()) for each in family))
    """
    # A network of our own with an address and a route that lead nowhere, which Ray would pick.
    network = (
        "ip link set lo up && ip link add v0 type veth peer name v1 && "
        "ip addr add 192.0.2.2/24 dev v0 && ip link set v0 up && ip link set v1 up && "
        "ip route add default dev v0"
    )
    if subprocess.run(
        ["sh", "-c", 'unshare --net sh -c "$1"', "sh", network], capture_output=True
    ).returncode:
        pytest.skip("can't make a network namespace")
    arguments = [
        "unshare",
        "--net",
        "sh",
        "-c",
        f'{network} && exec "$@"',
        "sh",
        *command(tmp_path, body),
    ]
    assert (
        run(arguments, tmp_path, RAY_USAGE_STATS_ENABLED="1").stdout
        == "['127.0.0.1'] False\nreporter False\n"
    )


@pytest.mark.extended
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
