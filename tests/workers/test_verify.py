"""`Trainer.verify` agrees where the answer is the same, and names what is wrong where it isn't."""

import functools

import keras
import models
import oracle
import parts
import pytest
import specs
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


def on_each_replica(mean, middle=layers.Identity):
    """A step that asks for the replica, and so sees only that one's rows."""
    model, sgd, peak = around(middle), models.sgd(), keras.metrics.Mean(name="peak")

    def train_step(batch):
        specs.replica()
        with tf.GradientTape() as tape:
            errors = tf.square(model(batch.inputs) - batch.labels)
            loss = tf.reduce_mean(errors) if mean else tf.reduce_sum(errors) / batch.global_size
        peak.update_state(tf.reduce_max(errors))
        raydist.apply_gradients(sgd, tape.gradient(loss, model.weights), model.weights)
        return loss

    return raydist.ModelSpec(model, optimizer=sgd, train_step=train_step, metrics=[peak])


WRONG = {
    "layer": (
        functools.partial(on_each_replica, False, parts.Centring),
        None,
        "the layer 'centring'",
    ),
    "local": (
        functools.partial(around, layers.BatchNormalization),
        "local",
        "the layer 'batch_normalization'",
    ),
    "step": (functools.partial(on_each_replica, True), None, "the loss at step 1"),
    "metric": (functools.partial(on_each_replica, False), None, "the metric 'peak' at step 1"),
}


@pytest.mark.parametrize("name", WRONG)
def test_what_is_wrong_on_purpose_is_named(make_trainer, tmp_path, name):
    model_fn, batch_norm, named = WRONG[name]
    trainer = make_trainer(model_fn, 3, config=raydist.Config(batch_norm=batch_norm))
    report = trainer.verify(CASE.input(), steps=2)
    assert not report
    assert report.gap > 1e-3
    assert named in report.first
    assert "DIFFER" in str(report)
    assert files_in(tmp_path / "job") == {}


@pytest.mark.local
def test_there_must_be_something_to_compare(make_trainer):
    with pytest.raises(raydist.ConfigError, match="scaling"):
        make_trainer(models.regressor).verify(CASE.input())
