"""Exports are replaced whole, loggers come back, and secrets are taken out of text."""

import contextlib
import errno
import subprocess
import sys
import time

import pytest
from processes import contents

from raydist.hooks import background
from raydist.util import outputs
from raydist.util.redact import redacted

KILLED_AT_EACH_LINE = """
import itertools, os, pathlib, signal, sys
from raydist.util import outputs

root = pathlib.Path(sys.argv[1])
for age in ("old", "new"):
    for name in ("mark", "variables/data", "variables/index"):
        (root / age / name).parent.mkdir(parents=True, exist_ok=True)
        (root / age / name).write_text(age)

def trace(frame, event, _):
    if frame.f_code.co_filename == outputs.__file__:
        if next(lines) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

for fatal in itertools.count():
    folder, lines = f"{root}/out/{fatal}", itertools.count()
    if not os.fork():
        outputs.upload_folder(f"{root}/old", folder, mark="mark")
        sys.settrace(trace)
        outputs.upload_folder(f"{root}/new", folder, mark="mark")
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux swaps two folders in one step")
@pytest.mark.slow
def test_an_export_killed_at_any_line_is_the_old_or_the_new(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_AT_EACH_LINE, tmp_path], check=True)
    found = [contents(each) for each in (tmp_path / "out").glob("[0-9]*")]
    counts = [found.count(contents(tmp_path / age)) for age in ("old", "new")]
    assert sum(counts) == len(found)
    assert min(counts) > 5


@pytest.mark.parametrize("failing_move", [None, 0, 1, 2, 3])
def test_other_files_in_an_exports_folder_stay(tmp_path, monkeypatch, failing_move):
    for path, text in {"out/notes": "mine", "out/a": "old", "out/mark": "old"}.items():
        outputs.write(str(tmp_path / path), text.encode())
    for name in ("a", "mark"):
        outputs.write(str(tmp_path / "new" / name), b"new")
    moves = iter(range(99))

    class Faulty(outputs.LocalFileSystem):
        def move(self, source, target):
            if next(moves) == failing_move:
                raise OSError(errno.EIO, "a fault")
            super().move(source, target)

    monkeypatch.setattr(outputs.paths, "resolve", lambda path: (Faulty(), path))
    with (
        contextlib.nullcontext() if failing_move is None else pytest.raises(OSError, match="fault")
    ):
        outputs.upload_folder(str(tmp_path / "new"), str(tmp_path / "out"), mark="mark")
    age = b"new" if failing_move is None else b"old"
    assert contents(tmp_path / "out") == {"notes": b"mine", "a": age, "mark": age}


def test_a_logger_that_comes_back_is_used_again(warnings_logged):
    box, sent = background.BackgroundWriter("It"), []
    for call in (lambda: 1 / 0, lambda: time.sleep(0.01), lambda: [][0], lambda: sent.append(1)):
        box.send(call)
    box.close()
    assert (sent, len(warnings_logged())) == ([1], 1)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://key:hun/ter+2@bucket/a?region=x", "s3://***@bucket/a?region=x"),
        ("at 'https://me:hunter2@host:80/a'.", "at 'https://***@host:80/a'."),
        ("https://hunter2@host/a", "https://***@host/a"),
        ("abfs://box/a?sv=1&sig=hunter2&x=2", "abfs://box/a?sv=1&sig=***&x=2"),
        (
            "s3://b/a?endpoint_override=http://u:hunter2@h&x=1",
            "s3://b/a?endpoint_override=http://***@h&x=1",
        ),
        ("gs://anonymous@bucket/a", "gs://anonymous@bucket/a"),
        ("hdfs://host:8020/me@home/a", "hdfs://host:8020/me@home/a"),
    ],
)
def test_only_secrets_are_taken_out(text, shown):
    assert redacted(text) == shown
