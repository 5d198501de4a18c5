"""What S3 and Google Cloud Storage document as their replies, through Arrow's real clients."""

import http.server
import json
import pickle
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import raydist
from raydist.checkpoint import format
from raydist.checkpoint import store as stores
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.checkpoint.store import Store
from raydist.data.sources.files import find_files
from raydist.util import outputs, paths


@pytest.fixture(scope="module")
def endpoint():
    command = [sys.executable, Path(__file__).parents[1] / "scripts/gcs_mock.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield f"127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def gs(endpoint, path):
    return f"gs://anonymous@{path}?scheme=http&endpoint_override={endpoint}"


def fail(endpoint, *statuses):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.open(f"http://{endpoint}/fail", json.dumps(statuses).encode()).close()


def put(uri, data):
    """As other tools do, with no marks for folders."""
    filesystem, path = paths.resolve(uri)
    with filesystem.open_output_stream(path) as stream:
        stream.write(data)


def save(store, step):
    store.save(Record(step), State({"model": {"w": np.full(3, step)}}, {}))
    store.flush()


def test_a_job_needs_no_right_to_googles_bucket_itself(endpoint):
    store = Store(gs(endpoint, "bucket/new/job"), raydist.Checkpoints(keep=2))
    assert store.newest() is None
    with store.claimed():
        store.begin(None, {"rate": 1})
        for step in (1, 2, 3):
            save(store, step)
    assert store.steps() == [2, 3]


def test_nor_do_exports_and_inputs_which_need_no_marks_for_folders_either(endpoint):
    outputs.write(gs(endpoint, "bucket/top.csv"), b"x")
    outputs.write(gs(endpoint, "bucket/export/model.keras"), b"x")
    put(gs(endpoint, "bucket/rows/2026/a.csv"), b"x")

    def found(pattern):
        return {file.path for file in find_files([gs(endpoint, pattern)])}

    assert found("bucket/rows/*/*.csv") == found("bucket/*/2026") == {"bucket/rows/2026/a.csv"}
    assert {"bucket/top.csv", "bucket/export/model.keras"} <= found("bucket")


def test_a_copy_with_no_marks_for_folders_is_resumed_and_pruned(
    endpoint, tmp_path, warnings_logged
):
    for step in (1, 2):
        save(Store(tmp_path), step)
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        put(gs(endpoint, f"bucket/copy/{file.relative_to(tmp_path)}"), file.read_bytes())
    with (store := Store(gs(endpoint, "bucket/copy"), raydist.Checkpoints(keep=1))).claimed():
        assert list(store.newest().state.groups["model"]["w"]) == [2] * 3
        save(store, 3)
    assert (store.steps(), warnings_logged()) == ([3], [])


def test_googles_missing_bucket_is_named_and_not_created(endpoint):
    with pytest.raises(raydist.CheckpointError, match=r"typo/job.*bucket does not exist"):
        Store(gs(endpoint, "typo/job")).claimed().__enter__()


def test_googles_refusal_is_no_fresh_start_and_costs_no_save(endpoint, monkeypatch):
    monkeypatch.setattr(stores, "RETRY_SECS", (0.01,))
    with (store := Store(gs(endpoint, "bucket/refused"))).claimed():
        fail(endpoint, 403)
        save(store, 1)
        fail(endpoint, 403)
        with pytest.raises(raydist.CheckpointError, match="does not have access"):
            store.newest()
        fail(endpoint, 429)
        assert store.newest().record.step == 1


@pytest.mark.parametrize(("option", "secs"), [("", 60), ("&retry_limit_seconds=7", 7)])
def test_google_is_not_retried_for_a_quarter_of_an_hour(endpoint, option, secs):
    filesystem, path = paths.resolve(gs(endpoint, "bucket/job") + option)
    (options,) = pickle.loads(pickle.dumps(filesystem)).__reduce__()[1]
    assert (options["retry_time_limit"].total_seconds(), path) == (secs, "bucket/job")


def owner(renewed):
    return json.dumps({"host": "other", "pid": 1, "renewed": renewed})


@pytest.fixture
def s3():
    """Gives the URI of a `model_dir` on a server whose replies come from `answer(request)`."""

    class Mock(http.server.BaseHTTPRequestHandler):
        def serve(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, text, headers = server.answer(self)
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(text)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else text.encode())

        do_GET = do_HEAD = do_PUT = do_POST = serve

    def start(answer):
        server.answer = answer
        options = f"scheme=http&endpoint_override=127.0.0.1:{server.server_port}&region=us-east-1"
        return f"s3://key:secret@bucket/job?{options}"

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield start
        server.shutdown()


def test_a_lease_that_is_renewed_while_it_is_read_still_holds_on_s3(s3):
    """Arrow asks for the size, and then for that many bytes."""
    versions = [owner(int(time.time())), owner(int(time.time()) + 0.5)]

    def answer(request):
        if request.command == "HEAD":
            return 200, versions.pop(0) if versions[1:] else versions[0], {}
        last = int(request.headers["Range"].rpartition("-")[2])
        return 206, versions[0][: last + 1], {"Content-Range": f"bytes 0-{last}/{len(versions[0])}"}

    assert Store(s3(answer)).is_claimed()


S3_ERRORS = {
    "NoSuchBucket": (404, "The specified bucket does not exist", "[Bb]ucket 'bucket' not found"),
    "AccessDenied": (403, "Access Denied", "ACCESS_DENIED"),
    "ExpiredToken": (400, "The provided token has expired.", "token has expired"),
    "PermanentRedirect": (301, "Use the specified endpoint.", "another region"),
}


@pytest.mark.parametrize("code", S3_ERRORS)
def test_an_error_of_s3_stops_a_job_before_it_trains(s3, code):
    status, message, expected = S3_ERRORS[code]
    text = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    headers = {"x-amz-bucket-region": "eu-west-1"} if status == 301 else {}
    with pytest.raises(raydist.CheckpointError, match=f"model_dir bucket/job.*{expected}"):
        Store(s3(lambda request: (status, text, headers))).claimed().__enter__()


def test_s3s_pages_are_all_read_though_one_is_empty_and_one_is_throttled(s3):
    def page(steps, token=None):
        keys = [f"job/checkpoints/step-{step:09d}-0-0123abcd/{format.MANIFEST}" for step in steps]
        text = "".join(f"<Contents><Key>{key}</Key><Size>1</Size></Contents>" for key in keys)
        text += f"<IsTruncated>{str(bool(token)).lower()}</IsTruncated>"
        text += f"<NextContinuationToken>{token}</NextContinuationToken>" if token else ""
        return 200, f"<ListBucketResult>{text}</ListBucketResult>", {}

    throttled = (503, "<Error><Code>SlowDown</Code><Message>Slow Down</Message></Error>", {})
    replies = {"": [page([1, 2], "b")], "b": [throttled, page([], "c")], "c": [page([3])]}

    def answer(request):
        query = dict(urllib.parse.parse_qsl(request.path.partition("?")[2]))
        return replies[query.get("continuation-token", "")].pop(0)

    assert Store(s3(answer)).steps() == [1, 2, 3]
