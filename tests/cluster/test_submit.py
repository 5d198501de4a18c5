"""`ray job submit` against a real head, with token authentication on."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import textwrap
import types
import urllib.request
from pathlib import Path

import psutil
import pytest
from processes import PRELUDE, ROOT, eventually, free_ports, own_lines

import raydist

pytestmark = [pytest.mark.timeout(300)]

# Ray's real autoscaler, whose provider starts nodes as local processes.
HEAD_ID, HEAD_TYPE = "f" * 51 + "00000", "ray.head.default"
AUTOSCALER = {
    "cluster_name": "test",
    "max_workers": 1,
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": HEAD_ID,
    },
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    **{
        f"{each}_commands": []
        for each in (
            "initialization",
            "setup",
            "head_setup",
            "worker_setup",
            "head_start_ray",
            "worker_start_ray",
        )
    },
    "head_node_type": HEAD_TYPE,
    "available_node_types": {
        HEAD_TYPE: {
            "resources": {"CPU": 2, "GPU": 4, "TPU": 4},
            "node_config": {},
            "max_workers": 0,
        },
        "worker": {
            "resources": {"CPU": 1, "object_store_memory": 10**8},
            "node_config": {},
            "max_workers": 1,
        },
    },
}


@pytest.fixture(scope="module")
def head():
    """It declares GPUs and a TPU that are not there."""
    names = (
        "port",
        "dashboard-port",
        "metrics-export-port",
        "dashboard-agent-listen-port",
        "ray-client-server-port",
    )
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    with tempfile.TemporaryDirectory(prefix="h") as home:
        # With this file in its home, Ray doesn't ask which cloud it is on.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            name: each for name, each in os.environ.items() if not name.startswith(("TF_", "CUDA_"))
        } | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ADDRESS": f"127.0.0.1:{ports['port']}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_FAKE_CLUSTER": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
            "RAY_NODE_TYPE_NAME": HEAD_TYPE,
            "RAY_enable_autoscaler_v2": "1",
            "RAY_metrics_report_interval_ms": "500",
            "TPU_NAME": "none",
            "TPU_WORKER_ID": "0",
            "TPU_ACCELERATOR_TYPE": "v4-8",
            "TPU_TOPOLOGY": "2x2x1",
        }
        command = [
            "ray",
            "start",
            "--head",
            "--block",
            "--node-ip-address=127.0.0.1",
            "--dashboard-host=127.0.0.1",
        ]
        command += ["--num-cpus=2", "--num-gpus=4", '--resources={"TPU": 4}']
        provider = {**AUTOSCALER["provider"], "gcs_address": environment["RAY_ADDRESS"]}
        Path(home, "autoscaler.json").write_text(json.dumps({**AUTOSCALER, "provider": provider}))
        command += [f"--autoscaling-config={home}/autoscaler.json"]
        command += [f"--{name}={each}" for name, each in ports.items()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(
            command, env=environment | {"PYTHONUNBUFFERED": "1"}, **pipes
        ) as process:
            try:
                next(line for line in process.stdout if "--block" in line)

                def shell(line, cwd=home):
                    return subprocess.Popen(line, shell=True, cwd=cwd, env=environment, **pipes)

                yield types.SimpleNamespace(
                    shell=shell, home=Path(home), ports=ports, token=environment["RAY_AUTH_TOKEN"]
                )
            finally:
                family = psutil.Process(process.pid).children(recursive=True)
                process.terminate()
                for each in psutil.wait_procs(family, timeout=3)[1]:
                    each.kill()


def read_until(process, pattern):
    said = ""
    for line in process.stdout:
        said += line
        if found := re.search(pattern, line):
            return found
    raise AssertionError(said)


def test_the_readmes_job_is_stopped_and_resumes(head, tmp_path):
    (line,) = re.findall(r"^ray job submit .* python .*", (ROOT / "README.md").read_text(), re.M)
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")

    def status():
        return json.loads(
            head.shell("raydist status --json ~/raydist/runs/digits").communicate()[0]
        )

    def has_begun():
        """Asking `raydist status` again and again would take a core from the job."""
        return raydist.hooks.status.read(str(head.home / "raydist/runs/digits")).get("step")

    def exported():
        url = f"http://127.0.0.1:{head.ports['metrics-export-port']}"
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {head.token}"})
        with urllib.request.urlopen(request) as reply:
            return set(re.findall(r"^ray_raydist_(\w+)", reply.read().decode(), re.M))

    first = head.shell(line, tmp_path)
    name = read_until(first, r"raysubmit_\w+")[0]
    eventually(has_begun, 90)
    assert status()["step"] > 0
    wanted = {"step", "loss", "rows_per_second", "input_wait_seconds", "restarts"}
    eventually(lambda: exported() == wanted)
    assert head.shell(f"ray job stop {name}").wait() == 0
    assert "SIGTERM: saving and stopping" in first.communicate()[0]
    stopped = status()
    assert (stopped["state"], stopped["checkpoints"]) == ("stopped", [stopped["step"]])

    # The README's many epochs give time to stop the job. At 22 steps each, a few more will do now.
    second = head.shell(f"{line} --epochs {stopped['step'] // 22 + 30}", tmp_path)
    logs = second.communicate()[0]
    assert second.returncode == 0, logs
    assert f"resuming from step {stopped['step']}\n" in logs
    assert float(re.search(r"test accuracy: ([\d.]+)%", logs)[1]) >= 95
    assert status()["state"] == "finished"


def test_fit_runs_and_a_failed_job_ends_with_its_cause(head, tmp_path):
    (tmp_path / "network.py").write_text("def model_fn():\n    raise KeyError('no such layer')\n")
    body = """
    import network
    model = model_fn()
    raydist.fit(model, rows["x"], rows["y"], scaling=ScalingConfig())
    print("steps:", int(model.optimizer.iterations))
    raydist.Trainer(network.model_fn, 'job', scaling=ScalingConfig()).train(data)
    """
    (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(body))
    job = head.shell("ray job submit --working-dir . -- python job.py", tmp_path)
    logs = job.communicate()[0]
    assert job.returncode == 1
    assert "steps: 2\n" in logs
    # Ray holds back lines that workers repeat until the job exits, so they would bury the cause.
    assert "(worker pid=" not in logs
    assert own_lines(logs)[-1] == "KeyError: 'no such layer'", logs


def test_the_readmes_script_runs_unchanged_and_resumes(head, tmp_path):
    readme = (ROOT / "README.md").read_text()
    (submit,) = re.findall(r"^ray job submit .* raydist run .*", readme, re.M)
    (line,) = re.findall(r"^raydist run .*", readme, re.M)
    source = re.search(r"^```python\n(.*?)^```$", readme, re.M | re.S)[1]
    assert "raydist" not in source
    (tmp_path / "train.py").write_text(source)
    job = head.shell(submit, tmp_path)
    logs = job.communicate()[0]
    assert job.returncode == 0, logs
    assert "raydist: fit runs on workers\n" in logs
    assert "raydist: starting 2 workers\n" in logs

    # The job has left its checkpoints in this folder.
    kept = head.home / "raydist"
    shutil.copy(tmp_path / "train.py", kept)
    again = head.shell(f"{line} 2>stderr", kept)
    output = again.communicate()[0]
    assert again.returncode == 0
    assert "fit was finished at step 225" in (kept / "stderr").read_text()
    assert "raydist" not in output
    scores = output.splitlines()[-1]
    assert scores in logs.splitlines()
    assert json.loads(scores)[1] > 0.8


def script(head, body):
    (head.home / "script.py").write_text(PRELUDE + textwrap.dedent(body))
    process = head.shell("python script.py")
    output = process.communicate(timeout=90)[0]
    assert process.returncode == 0, output
    return output


def test_accelerators_are_placed_and_never_fall_back_to_the_cpu(head):
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine has a real GPU")
    body = """
    from raydist.cluster import actor_group
    seat = actor_group.WorkerConfig
    actor_group.WorkerConfig = lambda *args: print("seat", args[3:6]) or seat(*args)
    gpus = {"use_gpu": True, "num_workers": 2, "resources_per_worker": {"GPU": 2}}
    for options in (gpus, {"use_tpu": True}):
        try:
            raydist.Trainer(model_fn, "job", scaling=ScalingConfig(**options)).train(data, steps=1)
        except raydist.ClusterError as error:
            print(error)
    """
    output = script(head, body)
    assert sorted(re.findall(r"seat \(2, 'GPU', (.*)\)", output)) == ["('0', '1')", "('2', '3')"]
    assert re.search(r"gave this worker the GPUs \['\d', '\d'\], but TensorFlow sees 0", output)
    assert "gave this worker a TPU, but TensorFlow sees none" in output


def test_an_autoscaler_is_asked_before_a_request_is_refused(head):
    body = """
    try:
        raydist.Trainer(model_fn, "job", scaling=ScalingConfig(num_workers=5)).train(data, steps=1)
    except raydist.ClusterError as error:
        print(error, {each["state"] for each in ray.util.placement_group_table().values()})
    """
    assert re.search(
        r"5 workers with 1 CPU each.*autoscaler may not start.*\n.*: 2 CPU\n.*{'REMOVED'}",
        script(head, body),
    )


def test_an_elastic_job_gets_a_node_from_the_autoscaler(head):
    body = """
    hook = raydist.hooks.Every(lambda context: len(context.workers) == 3 and context.stop())
    with raydist.Trainer(model_fn, "elastic", scaling=ScalingConfig(num_workers=(2, 3))) as trainer:
        trainer.train(data, hooks=[hook])
    """
    assert re.search(
        r"starting 2 workers\n(.*\n)*.*the group grows to 3 workers", script(head, body)
    )
