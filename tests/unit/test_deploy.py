"""The launcher's files, checked offline, and the spot watcher against a mock on loopback."""

import http.server
import re
import threading
import time
from pathlib import Path

import pytest
import yaml

import raydist
from raydist import ray_compat
from raydist.cluster import spot

ROOT = Path(__file__).parents[2]
LAUNCHED = ["cluster.yaml", "deploy/gcp-gpu.yaml", "deploy/gcp-tpu.yaml"]
PINS = dict(re.findall(r"^(\S+)==(\S+)$", (ROOT / "constraints.txt").read_text(), re.M))


@pytest.mark.parametrize("name", LAUNCHED)
def test_rays_schema_accepts_it_and_its_defaults_add_nothing(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / name).read_text()))
    validate_config(config)
    assert config["available_node_types"]["head"]["resources"] == {"CPU": 0}
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert f"watch-spot {config['provider']['type']} " in config["worker_start_ray_commands"][-1]
    assert not re.search(r"latest/ray|0\.0\.0\.0", str(config))


@pytest.mark.parametrize("name", [*LAUNCHED, "deploy/Dockerfile"])
def test_its_versions_are_the_tested_ones(name):
    text = (ROOT / name).read_text()
    found = re.findall(r"\b(ray|tensorflow|keras|uv)(?:\[.*?\]|-tpu)?(?:==|:)([\d.]+\d)", text)
    assert {"ray", "tensorflow", "keras"} <= {package for package, _ in found}
    assert found == [(package, PINS[package]) for package, _ in found]
    assert f"raydist-{raydist.__version__}-" in text


def test_the_rayjob_agrees_with_the_package():
    spec = yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    assert spec["rayVersion"] == PINS["ray"]
    groups = [spec["headGroupSpec"], *spec["workerGroupSpecs"]]
    images = {each["template"]["spec"]["containers"][0]["image"] for each in groups}
    assert [each.rpartition(":")[2] for each in images] == [raydist.__version__]


def test_googles_notice_becomes_a_drain(monkeypatch):
    """AWS's goes through to a real node in test_hosts."""
    answers, drained = [(500, ""), (200, "FALSE"), (200, "TRUE")], []

    class Mock(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            is_right = (
                self.path.endswith("/instance/preempted")
                and self.headers["Metadata-Flavor"] == "Google"
            )
            status, text = answers.pop(0) if is_right else (403, "")
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    monkeypatch.setattr(spot, "POLL_SECS", 0.01)
    monkeypatch.setattr(ray_compat, "own_node", lambda address: "node")
    monkeypatch.setattr(ray_compat, "drain", lambda *args: not drained.append(args))
    with http.server.HTTPServer(("127.0.0.1", 0), Mock) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        spot.watch("gcp", "head", f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    assert answers == []
    assert drained == [("head", "node", pytest.approx(time.time() + 30, abs=10))]
