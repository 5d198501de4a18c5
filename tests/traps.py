"""Faults that go off once. Input tasks import this, so it stays free of TensorFlow."""

import os
import signal
import time


def claim(path):
    """True for one caller, once the test has made the file."""
    try:
        path.unlink()
    except FileNotFoundError:
        return False
    return True


def die_if(path):
    if claim(path):
        os.kill(os.getpid(), signal.SIGKILL)


def jitter(folder, batch, rng):
    die_if(folder / "input")
    if claim(folder / "starved"):
        time.sleep(1000)
    return {"x": batch["x"] + rng.normal(0, 0.1, batch["x"].shape), "value": batch["value"]}
