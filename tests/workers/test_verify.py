"""`Trainer.verify` agrees where the answer is the same, and names what is wrong where it isn't."""

import functools

import keras
import models
import oracle
import parts
import pytest
import tensorflow as tf
from keras import layers

import raydist

CASE = models.Case(None, rows=46, batch_size=11)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.core
def test_a_right_model_agrees_and_its_job_is_left_as_it_was(make_trainer, tmp_path):
    unbroken = make_trainer(models.noisy, 2, name="unbroken")
    unbroken.train(CASE.input(), steps=7)
    trainer = make_trainer(models.noisy, 2)
    trainer.train(CASE.input(), steps=3)
    before = files_in(tmp_path / "job")
    report = trainer.verify(CASE.input())
    assert report
    assert (report.first, report.steps, report.workers) == (None, 3, 2)
    assert 0 < report.gap < 1e-5
    assert "2 workers and one process agree over 3 steps" in str(report)
    assert files_in(tmp_path / "job") == before
    trainer.train(CASE.input(), steps=4)
    oracle.assert_same_bits(trainer.variables(), unbroken.variables())


def around(layer):
    return models.regressor(hidden=lambda: [layers.Dense(4, "tanh"), layer(), layers.Dense(3)])


def mean_of_each_replica():
    model, sgd = keras.Sequential([keras.Input((6,)), layers.Dense(1)]), models.sgd()

    def train_step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(batch.inputs) - batch.labels))
        raydist.apply_gradients(sgd, tape.gradient(loss, model.weights), model.weights)
        return loss

    return raydist.ModelSpec(model, optimizer=sgd, train_step=train_step)


class Peak(models.Subclassed):
    def __init__(self):
        super().__init__()
        self.peak = keras.metrics.Mean(name="peak")

    def call(self, x):
        hidden = self.hidden(x)
        self.peak.update_state(tf.reduce_max(hidden))
        return self.out(hidden)


WRONG = {
    "layer": (functools.partial(around, parts.Centring), None, "the layer 'centring'"),
    "local": (
        functools.partial(around, layers.BatchNormalization),
        "local",
        "'batch_normalization'",
    ),
    "step": (mean_of_each_replica, None, "the loss at step 1"),
    "metric": (functools.partial(models.subclassed, Peak), None, "the metric 'peak' at step 1"),
}


@pytest.mark.parametrize("name", WRONG)
def test_what_is_wrong_on_purpose_is_named(make_trainer, warnings_logged, tmp_path, name):
    model_fn, batch_norm, named = WRONG[name]
    trainer = make_trainer(model_fn, 3, config=raydist.Config(batch_norm=batch_norm))
    report = trainer.verify(CASE.input(), steps=2)
    assert not report
    assert report.gap > 1e-3
    assert named in report.first
    assert "DIFFER" in str(report)
    assert files_in(tmp_path / "job") == {}
    # The check at a job's start finds all but what was asked for.
    assert ["off by" in each for each in warnings_logged()] == [True] * (not batch_norm)


@pytest.mark.local
def test_there_must_be_something_to_compare(make_trainer):
    with pytest.raises(raydist.ConfigError, match="scaling"):
        make_trainer(models.regressor).verify(CASE.input())
