"""Fast by default, and a worker that holds the others up is named."""

import os
import re
import time

import keras
import models
import numpy as np
import oracle
import pytest
import sums
import tensorflow as tf
from faults import Trap
from keras import layers

import raydist
from raydist.driver import health


def lagging():
    seconds = 0.02 * tf.distribute.get_strategy().cluster_resolver.task_id
    return models.regressor(hidden=lambda: [Trap(lambda _: time.sleep(seconds) or True)])


def test_a_steadily_slower_worker_is_named(make_trainer, monkeypatch, warnings_logged):
    monkeypatch.setattr(health, "SLOW_SECS", 1)
    with make_trainer(lagging, 2) as trainer:
        times = trainer.train(models.Case(None).input(), epochs=40).times
    (warning,) = warnings_logged()
    assert re.match(r"worker 1 .* is steadily slower", warning)
    assert times["compute"] > 199 * 0.02 - 0.5


class BytesSent(raydist.Hook):
    def __init__(self, path):
        self.path = path

    def begin(self, context):
        self.before = context._engine.built.replicas.comm.ring.sent

    def end(self, context):
        self.path.write_text(str(context._engine.built.replicas.comm.ring.sent - self.before))


@pytest.mark.core
def test_bytes_sent_grow_with_the_rows_touched_and_not_with_the_table(make_trainer, tmp_path):
    def sent(table, batch_size):
        def model_fn():
            model = keras.Sequential([keras.Input((), dtype="int64"), layers.Embedding(table, 64)])
            model.compile("sgd", "mse")
            return raydist.ModelSpec(model, chief_hooks=[BytesSent(tmp_path / "sent")])

        rows = {"id": np.arange(batch_size), "y": np.ones((batch_size, 64), "float32")}
        trainer = make_trainer(model_fn, 2, name=f"{table}-{batch_size}")
        trainer.train(raydist.Input(rows, label="y", batch_size=batch_size), steps=1)
        return int((tmp_path / "sent").read_text())

    small = sent(1000, 100)
    assert sent(100_000, 100) == small
    assert sent(1000, 1000) == pytest.approx(10 * small, rel=0.02)


@pytest.mark.core
def test_by_default_a_step_is_traced_once_and_a_run_takes_many(make_trainer, tmp_path):
    class Noting(keras.layers.Identity):
        def call(self, x):
            with (tmp_path / f"calls-{os.getpid()}").open("a") as calls:
                calls.write("x")
            return x

    runs = []
    trainer = make_trainer(lambda: models.regressor(hidden=lambda: [Noting()]), 2)
    each_run = raydist.hooks.Every(lambda context: runs.append(context.step))
    trainer.train(models.Case(None, rows=6005).input(), epochs=1, hooks=[each_run])
    calls = [len(each.read_text()) for each in tmp_path.glob("calls-*")]
    assert len(calls) == 2
    assert max(calls) < 10
    assert runs[-1] == 501
    assert len(runs) < 50


class Exchanges(raydist.Hook):
    """Between two workers, an all-reduce is one hop of the ring."""

    def __init__(self, path):
        self.path = path

    def begin(self, context):
        (self.link,), self.count = context._engine.built.replicas.comm.ring._links, 0
        self.hop, self.link.hop = self.link.hop, self.counted

    def counted(self, *args):
        self.count += 1
        self.hop(*args)

    def end(self, context):
        del self.link.hop
        self.path.write_text(str(self.count))


class TwoDescents(keras.Sequential):
    def train_step(self, data):
        x, y = data
        for _ in range(2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(x) - y) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
        return {}


def test_a_models_own_step_has_one_all_reduce_for_each_gradient_call(make_trainer, tmp_path):
    def model_fn():
        model = TwoDescents([keras.Input((6,)), *(layers.Dense(units) for units in (4, 4, 1))])
        model.compile("sgd")
        return raydist.ModelSpec(model, chief_hooks=[Exchanges(tmp_path / "count")])

    runs, steps = [], 501
    each_run = raydist.hooks.Every(lambda context: runs.append(context.step))
    trainer = make_trainer(model_fn, 2)
    trainer.train(models.Case(None, rows=6005).input(), epochs=1, hooks=[each_run])
    assert runs[-1] == steps
    assert len(runs) < 50
    # The rest are at the ends of runs.
    assert int((tmp_path / "count").read_text()) // steps == 2


def test_the_timing_of_threads_changes_no_bit(make_trainer, tmp_path):
    sums.export_base(base := str(tmp_path / "base"))
    rows = raydist.Input(models.table(768 * 25), label="value", features="x", batch_size=768)
    trainers = [make_trainer(lambda: sums.with_skips(base), 3, name=name) for name in "ab"]
    for trainer in trainers:
        trainer.train(rows, steps=100)
    oracle.assert_same_bits(*(trainer.variables() for trainer in trainers))
