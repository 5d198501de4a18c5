"""Sending users' code to processes that don't have it."""

import gc
import importlib
import pickle
import shutil
import subprocess
import sys
import types

from reading import saved

from raydist import serialization


def test_code_is_serialized_while_modules_are_being_imported():
    added = []

    def add(*_):
        added.append(f"imported_meanwhile_{len(added)}")
        sys.modules[added[-1]] = types.ModuleType(added[-1])

    # Enough that a walk over them sets off a collection, in which another thread can import.
    for _ in range(5000):
        add()
    gc.callbacks.append(add)
    try:
        serialized = serialization.serialize([1, 2], "A list")
    finally:
        gc.callbacks.remove(add)
        for name in added:
            del sys.modules[name]
    assert pickle.loads(serialized.pickled) == [1, 2]


def call_elsewhere(folder, monkeypatch, files, make_fn):
    """What `make_fn(mine)()` prints in a process that lacks the `files` of the package `mine`."""
    monkeypatch.syspath_prepend(saved(folder / "code", files))
    try:
        fn = make_fn(importlib.import_module("mine"))
        serialized, loaded = serialization.serialize(fn, "A function"), set(sys.modules)
        serialized.open()
        assert set(sys.modules) == loaded
        assert not [finder for finder in sys.meta_path if "raydist" in type(finder).__module__]
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "mine"]:
            del sys.modules[name]
    shutil.rmtree(folder / "code")
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).open()())"
    done = subprocess.run(
        [sys.executable, "-c", code], input=pickle.dumps(serialized), capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


PACKAGE = """
import functools, threading
import mine.sizes

LOCK = threading.Lock()

def imports_late():
    from mine.sizes import WIDTH
    return WIDTH

@functools.cache
def cached():
    return 2
"""


def test_a_local_package_travels_with_what_pickling_by_value_would_lose(tmp_path, monkeypatch):
    """An import in a function's body, a cached function, and a module that holds a lock."""
    files = {"mine/__init__.py": PACKAGE, "mine/sizes.py": "WIDTH = 3"}

    def make_fn(mine):
        return lambda: (mine.imports_late(), mine.cached())

    assert call_elsewhere(tmp_path, monkeypatch, files, make_fn) == "(3, 2)"
