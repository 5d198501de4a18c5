"""Custom steps that would go wrong are refused, and a gradient that is not finite ends the job."""

import functools

import keras
import models
import pytest
import tensorflow as tf
from specs import (
    rooted,
    rows_of,
    squared,
    uncompiled,
    with_steps,
    with_zeros_in,
)

import raydist

CASE = models.Case(None, weight="w", rows=50)


def spec_of(**steps):
    """Each step is given the model and the optimizer too."""

    def model_fn():
        model, sgd = uncompiled(), keras.optimizers.SGD()
        bound = {name: functools.partial(each, model, sgd) for name, each in steps.items()}
        return raydist.ModelSpec(model, optimizer=sgd, **bound)

    return model_fn


def apply_zeros(model, optimizer, batch):
    raydist.apply_gradients(optimizer, list(map(tf.zeros_like, model.weights)), model.weights)


def untracked():
    count = tf.Variable(0, name="count")
    return raydist.ModelSpec(train_step=lambda batch: count.assign_add(1))


@pytest.mark.parametrize(
    ("model_fn", "message"),
    [
        (
            spec_of(loss_fn=lambda model, _, batch: tf.reduce_mean(squared(model, batch))),
            "a loss for each row",
        ),
        (spec_of(train_step=lambda model, _, batch: squared(model, batch)), "must return a scalar"),
        (
            spec_of(
                train_step=lambda model, _, batch: apply_zeros(model, keras.optimizers.SGD, batch)
            ),
            "left out of checkpoints",
        ),
        (spec_of(loss_fn=apply_zeros), "only inside a ModelSpec's train_step"),
        (untracked, r"writes to 'count', which no checkpoint would hold"),
        (lambda: raydist.ModelSpec(state={"x": 3}, train_step=print), "must be a variable"),
        (lambda: raydist.ModelSpec(uncompiled()), "loss_fn or a train_step"),
    ],
)
def test_steps_that_would_go_wrong_are_refused(make_trainer, model_fn, message):
    with pytest.raises(raydist.ModelError, match=message):
        make_trainer(model_fn).train(CASE.input(), steps=1)


def test_gradients_may_be_applied_inside_a_tf_function(make_trainer):
    def train_step(model, sgd, batch):
        bias = model.weights[-1]
        tf.function(lambda: raydist.apply_gradients(sgd, [tf.ones(1)], [bias]))()

    trainer = make_trainer(spec_of(train_step=train_step))
    trainer.train(CASE.input(), steps=3)
    assert list(trainer.variables().values())[-1] == pytest.approx(-0.03)


def test_accumulate_is_refused_with_a_train_step(make_trainer):
    with pytest.raises(raydist.ConfigError, match="accumulate can't be honoured"):
        make_trainer(with_steps, config=raydist.Config(accumulate=2)).train(CASE.input(), steps=1)


def test_a_gradient_that_is_not_finite_stops_the_job_and_is_never_saved(make_trainer):
    trainer = make_trainer(rooted, checkpoints=raydist.Checkpoints(every_steps=1))
    with pytest.raises(raydist.NonFiniteError, match=r"A gradient was not finite at step 3.*skip"):
        trainer.train(rows_of(with_zeros_in(35)), epochs=1)
    assert trainer.evaluate(rows_of(models.table(12)))["step"] == 2
