"""The spot watcher, against each cloud's documented replies on loopback."""

import datetime
import http.server
import json
import threading
import time

import pytest

from raydist.cluster import spot
from raydist.runtime import ray_compat

NOTICE = (200, json.dumps({"action": "terminate", "time": "2017-09-18T08:22:00Z"}))
NOT_FOUND = (404, "<html><title>404 - Not Found</title></html>")
# It promises more than it sends.
CUT = (200, None)


class Metadata(http.server.BaseHTTPRequestHandler):
    """Each name's replies are given in turn, and the last one from then on."""

    def do_PUT(self):
        secs = int(self.headers.get("X-aws-ec2-metadata-token-ttl-seconds", 0))
        is_right = self.path == "/latest/api/token" and 1 <= secs <= 21600
        self.answer(*((200, "token") if is_right else (400, "")))

    def do_GET(self):
        if self.path.startswith("/latest/"):
            refusal = self.headers["X-aws-ec2-metadata-token"] != "token" and 401
        else:
            refusal = self.headers["Metadata-Flavor"] != "Google" and 403
        replies = [(refusal, "")] if refusal else self.server.replies.get(self.path, [NOT_FOUND])
        self.answer(*(replies.pop(0) if replies[1:] else replies[0]))

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", 9 if text is None else len(text))
        self.end_headers()
        self.wfile.write((text or "").encode())


@pytest.fixture
def watch(monkeypatch):
    """Gives the deadline of the drain, or None if there is none in ten polls."""
    drained, polls = [], iter(range(10))

    def run(cloud, replies):
        with http.server.HTTPServer(("127.0.0.1", 0), Metadata) as server:
            server.replies = replies
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                spot.watch(cloud, "head", f"http://127.0.0.1:{server.server_port}")
            except StopIteration:
                return None
            finally:
                server.shutdown()
        ((address, node, deadline),) = drained
        assert (address, node) == ("head", "node")
        return deadline

    monkeypatch.setattr(spot.time, "sleep", lambda secs: next(polls))
    monkeypatch.setattr(ray_compat, "own_node", lambda address: "node")
    monkeypatch.setattr(ray_compat, "drain", lambda *args: not drained.append(args))
    return run


@pytest.mark.parametrize("before", [NOT_FOUND, (401, ""), (503, ""), (200, ""), CUT])
def test_amazons_notice_becomes_a_drain(watch, before, warnings_logged):
    deadline = watch("aws", {"/latest/meta-data/spot/instance-action": [before, before, NOTICE]})
    assert deadline == datetime.datetime(2017, 9, 18, 8, 22, tzinfo=datetime.UTC).timestamp()
    assert len(warnings_logged()) == (before != NOT_FOUND)


@pytest.mark.parametrize(
    ("preempted", "maintenance", "secs"),
    [
        (["FALSE", "TRUE"], ["NONE"], 30),
        (["FALSE"], ["NONE", "TERMINATE_ON_HOST_MAINTENANCE"], 60),
        (["FALSE"], ["NONE", "MIGRATE_ON_HOST_MAINTENANCE"], None),
    ],
)
def test_googles_notice_becomes_a_drain_unless_the_machine_lives_on(
    watch, preempted, maintenance, secs
):
    replies = {
        f"/computeMetadata/v1/instance/{name}": [(503, ""), *((200, each) for each in answers)]
        for name, answers in {"preempted": preempted, "maintenance-event": maintenance}.items()
    }
    assert watch("gcp", replies) == (secs and pytest.approx(time.time() + secs, abs=10))
    assert len(replies["/computeMetadata/v1/instance/preempted"]) == 1
