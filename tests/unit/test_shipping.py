"""Sealing users' code for other processes."""

import gc
import pickle
import sys
import types

from raydist import serialization


def test_code_is_sealed_while_modules_are_being_imported():
    added = []

    def add(*_):
        added.append(f"imported_meanwhile_{len(added)}")
        sys.modules[added[-1]] = types.ModuleType(added[-1])

    # Enough that a walk over them sets off a collection, in which another thread can import.
    for _ in range(5000):
        add()
    gc.callbacks.append(add)
    try:
        sealed = serialization.serialize([1, 2], "A list")
    finally:
        gc.callbacks.remove(add)
        for name in added:
            del sys.modules[name]
    assert pickle.loads(sealed.pickled) == [1, 2]
