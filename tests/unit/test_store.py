"""Checkpoints on a disk: damage, kills and a full disk."""

import json
import pickle
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import raydist
from raydist.checkpoint import arrays, format, shards
from raydist.checkpoint import store as stores
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.checkpoint.store import Store

FIXTURES = Path(__file__).parents[1] / "fixtures"
KEYS = ["model:base", "model:old", "model:w"]


def save(store, step, size=3):
    store.save(Record(step), State({"model": {"w": np.full(size, step)}}, {}))
    store.flush()


KILLED_AT_EACH_LINE = """
import collections, itertools, os, shutil, signal, sys, threading, numpy as np, raydist
import pandas, pyarrow.parquet  # Else every child would import them, as it saves.
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.checkpoint.store import Store

def save(folder, step):
    with (store := Store(folder, raydist.Checkpoints(keep=1))).claimed():
        store.begin(store.newest(), None)
        arrays = {"w": np.full(3, step), "base": np.arange(3)}
        store.save(Record(step), State({"model": arrays}, {}), None, sys.argv[2:])
        store.flush()

def trace(frame, event, _):
    if frame.f_code.co_filename.endswith(("store.py", "format.py", "shards.py", "cleanup.py")):
        # A line that has run before, on another array or file, leaves nothing new behind.
        seen[frame.f_code, frame.f_lineno] += 1
        if seen[frame.f_code, frame.f_lineno] <= 2 and event == "line" and next(lines) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

seen = collections.Counter()
for fatal in itertools.count():
    folder, lines = f"{sys.argv[1]}/{fatal}", itertools.count()
    if not os.fork():
        shutil.copytree(f"{sys.argv[1]}/../first", folder)
        threading.settrace(trace)
        save(folder, 9)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


@pytest.mark.slow
@pytest.mark.parametrize("first", ["format 1", "with shared files"])
def test_killed_at_any_line_of_a_save_or_a_clean_up(tmp_path, first):
    """The second save keeps one shared array, adds another, and is the last to need a third."""
    if first == "format 1":
        shutil.copytree(FIXTURES / "format-1", tmp_path / "first")
    else:
        for values in ({"base": np.arange(3)}, {"base": np.arange(3), "old": np.ones(3)}):
            store = Store(tmp_path / "first", raydist.Checkpoints(keep=1))
            store.begin(store.newest(), None)
            store.save(Record(len(values)), State({"model": values}, {}), None, KEYS)
            store.flush()
    before = Store(tmp_path / "first").newest()
    (runs := tmp_path / "runs").mkdir()
    subprocess.run([sys.executable, "-c", KILLED_AT_EACH_LINE, runs, *KEYS], check=True)
    found = []
    for folder in sorted(runs.iterdir(), key=lambda each: int(each.name)):
        with (store := Store(folder, raydist.Checkpoints(keep=1))).claimed():
            saved = store.newest()
            found.append(is_new := saved.record.step == 9)
            wanted = {"w": [9] * 3, "base": [0, 1, 2]} if is_new else before.state.groups["model"]
            np.testing.assert_equal(saved.state.groups["model"], wanted)
            save(store, 10)
        assert len(list(folder.glob("checkpoints/step-*"))) == 1
        assert not list(folder.glob("checkpoints/shared/*"))
    assert found == sorted(found)
    assert min(found.count(False), found.count(True)) > 30


def test_a_full_disk_is_retried_and_then_reported(tmp_path, monkeypatch, warnings_logged):
    monkeypatch.setattr(stores, "RETRY_SECS", (0.01, 0.01))
    store, before = (
        Store(tmp_path, raydist.Checkpoints(keep=1)),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    save(store, 1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, before[1]))
    try:
        with pytest.raises(raydist.CheckpointError, match=r"Can't save step 2.*too large.*intact"):
            save(store, 2, size=9 << 20)
        assert len(warnings_logged()) == 2
        assert len(list(tmp_path.glob("checkpoints/*"))) == store.newest().record.step == 1
        # Room is made while it waits.
        monkeypatch.setattr(
            stores.time, "sleep", lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, before)
        )
        save(store, 2, size=9 << 20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert store.steps() == [2]


ARRAYS = {
    "scalar": np.array(3),
    "empty": np.zeros((0, 2), "float32"),
    "narrow": np.arange(3).astype(ml_dtypes.bfloat16),
    "strided": np.arange(12.0).reshape(3, 4).T,
    "flags": np.array([True, False]),
}


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "a job's $HOME [1]", raydist.Checkpoints())
    store.folders = []
    for step in (1, 2):
        store.save(Record(step), State({"model": ARRAYS}, {}))
        store.flush()
        store.folders.append(Path(store.last_written))
    return store


def test_arrays_come_back_as_they_were(store):
    saved = store.newest()
    assert saved.record == Record(2)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(saved.state.groups["model"][name], array, strict=True)


DAMAGE = {
    "cut arrays": (shards.DRIVER_FILE, lambda data: data[:-1]),
    "altered arrays": (shards.DRIVER_FILE, lambda data: b"\xff" + data[1:]),
    "cut manifest": (format.MANIFEST, lambda data: data[:50]),
    "altered manifest": (format.MANIFEST, lambda data: data.replace(b'"step": ', b'"step": 1')),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_and_never_a_fresh_start(
    store, warnings_logged, damage
):
    name, change = DAMAGE[damage]
    older, newer = (folder / name for folder in store.folders)
    newer.write_bytes(change(newer.read_bytes()))
    assert store.newest().record.step == 1
    assert "is damaged" in warnings_logged()[0]
    older.write_bytes(change(older.read_bytes()))
    with pytest.raises(raydist.CheckpointError, match="No whole checkpoint"):
        store.newest()
    store = Store(store.model_dir)
    for step in range(3, 10):
        store.save(Record(step), State({}, {}))
    store.flush()
    assert newer.exists()


def test_python_objects_are_not_loaded_even_with_right_checksums(store, tmp_path, warnings_logged):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    pickled = np.frombuffer(pickle.dumps(Touches()), "uint8")
    store.save(Record(3), State({"model": {"kernel": pickled}}, {}))
    store.flush()
    path = Path(store.last_written, format.MANIFEST)
    manifest = json.loads(path.read_text())
    manifest["body"]["arrays"]["model"][0]["dtype"] = "object"
    manifest["sha256"] = format._digest(manifest["version"], manifest["body"])
    path.write_text(json.dumps(manifest))
    assert store.newest().record.step == 2
    assert "'kernel' is not an array of numbers" in warnings_logged()[0]
    assert not (tmp_path / "ran").exists()


def test_an_unfinished_checkpoint_is_not_seen(store):
    (store.folders[1] / format.MANIFEST).rename(store.folders[1] / f"{format.MANIFEST}.part")
    assert store.newest().record.step == 1


def test_a_newer_format_is_refused_by_name(store):
    path = store.folders[1] / format.MANIFEST
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 99}))
    with pytest.raises(raydist.CheckpointError, match=r"format 99.*Upgrade raydist"):
        store.newest()


@pytest.fixture
def sharing(tmp_path):
    """Saves steps with a base that doesn't change."""
    store = Store(tmp_path, raydist.Checkpoints(keep=2))

    def save(step):
        values = {"base": np.arange(9), "head": np.full(3, step)}
        store.save(Record(step), State({"model": values}, {}), None, ["model:base"])
        store.flush()
        return Path(store.last_written)

    return save


def test_a_damaged_shared_file_is_named_and_stored_anew(sharing, tmp_path):
    sharing(1)
    sharing(2)
    (shared,) = tmp_path.glob("checkpoints/shared/*")
    shared.write_bytes(shared.read_bytes()[::-1])
    with pytest.raises(raydist.CheckpointError, match=f"shared/{shared.name} has 'base' with a"):
        Store(tmp_path).newest()
    sharing(3)
    assert list(Store(tmp_path).newest().state.groups["model"]["base"]) == list(range(9))


def test_shared_files_stay_for_a_manifest_that_cannot_be_read(sharing, tmp_path):
    manifest = sharing(1) / format.MANIFEST
    backup = manifest.read_bytes()
    manifest.write_bytes(backup[:50])
    save(Store(tmp_path), 2)
    manifest.write_bytes(backup)
    assert list(Store(tmp_path).newest(1).state.groups["model"]["base"]) == list(range(9))


def test_a_manifest_cannot_name_a_file_elsewhere(store, warnings_logged):
    path = store.folders[1] / format.MANIFEST
    manifest = json.loads(path.read_text())
    manifest["body"]["arrays"]["model"][0]["pieces"][0]["file"] = (
        f"../{store.folders[0].name}/arrays.bin"
    )
    manifest["sha256"] = format._digest(manifest["version"], manifest["body"])
    path.write_text(json.dumps(manifest))
    assert store.newest().record.step == 1
    assert "is no file of raydist's" in warnings_logged()[0]


def test_a_large_state_is_read_when_it_is_needed_and_only_so_far(store, monkeypatch):
    monkeypatch.setattr(arrays, "SMALL_BYTES", 0)
    monkeypatch.setattr(arrays, "PIECE_BYTES", 64)
    store.save(Record(3), State({"model": {"w": np.arange(40.0)}}, {}))
    lazy = store.newest(checked=False).state.groups["model"]["w"]
    with Path(store.last_written, shards.DRIVER_FILE).open("r+b") as file:
        file.write(b"spoilt")
    assert list(arrays.flat(lazy, 9, 27)) == list(range(9, 27))
    steps = []

    def read(saved):
        steps.append(saved.record.step)
        return saved.state.loaded()

    store.using(None, read, checked=False)
    assert steps == [3, 2]
