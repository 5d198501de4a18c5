"""The doctor's sums and steps, on devices that stand in for GPUs and for a TPU's cores."""

import pytest

from raydist.cluster.request import ResourceRequest
from raydist.doctor import training
from raydist.doctor.nodes import Findings


def findings(workers, devices, accelerator="CPU"):
    lines = []
    request = ResourceRequest(workers, {"CPU": 1}, devices=devices, accelerator=accelerator)
    training.check(Findings(lines.append), request)
    return lines


@pytest.fixture(autouse=True)
def small_sums(make_trainer, monkeypatch):
    """No replica count divides their length."""
    monkeypatch.setattr(training, "_SUM_BYTES", (1 << 20) + 8)
    monkeypatch.setitem(training._FIXES, "STATIC", "")


@pytest.mark.parametrize(("workers", "devices", "kind"), [(2, 2, "CPU"), (1, 4, "STATIC")])
def test_each_type_is_summed_and_the_steps_agree(workers, devices, kind):
    first, *sums, last = findings(workers, devices, kind)
    assert first.startswith(f"4 {kind} replicas on ")
    assert [line.split()[5] for line in sums if "MB/s" in line] == [
        f"{t}:" for t in training._TYPES
    ]
    assert last.startswith("3 steps agree with one CPU process")


def test_steps_that_differ_are_a_problem(monkeypatch):
    def another_on_workers(_):
        import keras
        import tensorflow as tf

        scaled = keras.layers.Rescaling(1 + tf.distribute.has_strategy())
        model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1), scaled])
        model.compile("sgd", "mse")
        return model

    monkeypatch.setattr(training, "_model", another_on_workers)
    assert findings(2, 1)[-1].startswith("problem: 3 steps differ from one CPU process, first in")
