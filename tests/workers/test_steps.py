"""Custom steps: the same answer as Keras, in all four modes."""

import functools

import keras
import models
import numpy as np
import oracle
import pytest
import tensorflow as tf
from specs import (
    assert_took_turns,
    optimizer,
    rooted,
    rows_of,
    squared,
    taking_turns,
    uncompiled,
    with_steps,
    with_zeros_in,
)

import raydist

MODES = [
    pytest.param(0, 1, False, id="local", marks=[pytest.mark.core, pytest.mark.local]),
    pytest.param(0, 1, True, id="local_eager", marks=pytest.mark.local),
    pytest.param(2, 2, False, id="devices", marks=pytest.mark.replicas),
    pytest.param(2, 1, True, id="2_workers_eager", marks=pytest.mark.core),
]
modes = pytest.mark.parametrize(("workers", "devices", "eager"), MODES)


def reference():
    return models.regressor(optimizer, hidden=models.regularized)


def with_loss_fn():
    model, mae = uncompiled(), keras.metrics.Mean(name="mae")

    def loss_fn(batch):
        losses = squared(model, batch)
        mae.update_state(tf.sqrt(losses))
        return losses

    return raydist.ModelSpec(model, optimizer=optimizer(), loss_fn=loss_fn, metrics=[mae])


# The last batch has two rows, so some replicas have none.
CASE = models.Case(reference, weight="w", rows=50)


@functools.cache
def expected():
    model = oracle.build(reference)
    x, y, w = oracle.arrays(CASE, model)
    options = {"sample_weight": w, "batch_size": 12, "verbose": 0}
    history = model.fit(x, y, epochs=4, shuffle=False, **options).history
    last = {name: values[-1] for name, values in history.items()}
    return model.get_weights(), last, model.evaluate(x, y, return_dict=True, **options)


@modes
@pytest.mark.parametrize("model_fn", [with_loss_fn, with_steps])
def test_custom_steps_match_keras(make_trainer, warnings_logged, model_fn, workers, devices, eager):
    weights, last, scores = expected()
    trainer = make_trainer(model_fn, workers, devices=devices, config=raydist.Config(eager=eager))
    assert trainer.train(CASE.input(), epochs=4).metrics == pytest.approx(last, abs=1e-5)
    oracle.assert_weights(trainer.variables(), weights)
    assert trainer.evaluate(CASE.input()) == pytest.approx(
        {**scores, "step": 20, "rows": 50}, abs=1e-5
    )
    assert warnings_logged() == []


def token_mean():
    model = models.tagger()

    def loss_fn(batch):
        real = tf.cast(batch.features["tokens"] > 0, tf.float32)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch.labels, model(batch.inputs))
        return tf.reduce_sum(losses * real, 1), tf.reduce_sum(real, 1)

    return raydist.ModelSpec(model, loss_fn=loss_fn)


@pytest.mark.parametrize(
    "workers",
    [pytest.param(0, marks=pytest.mark.local), pytest.param(3, marks=pytest.mark.replicas)],
)
def test_a_mean_over_tokens_matches_keras_masking(make_trainer, workers):
    case = models.CASES["accumulate_masked_short"]
    trainer = make_trainer(token_mean, workers, config=raydist.Config(accumulate=2))
    trainer.train(case.input(), max_steps=models.STEPS)
    oracle.assert_weights(trainer.variables(), oracle.expected("accumulate_masked_short").weights)


@modes
def test_two_optimizers_match_a_plain_loop_across_a_resume(make_trainer, workers, devices, eager):
    case = models.Case(None, rows=50)
    for max_steps, per_run in ((3, 2), (10, None)):
        config = raydist.Config(eager=eager, steps_per_run=per_run)
        trainer = make_trainer(taking_turns, workers, devices=devices, config=config)
        history = trainer.train(case.input(), max_steps=max_steps).history
    assert history["seen"].to_pylist() == [12, 2, 12, 12, 12, 12, 2]
    assert history["fit_loss"][-1].as_py() == pytest.approx(
        assert_took_turns(trainer, 10), abs=1e-5
    )


@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.local), 2])
def test_a_skipped_step_changes_nothing(make_trainer, warnings_logged, workers):
    columns = with_zeros_in(35)
    trainer = make_trainer(rooted, workers, config=raydist.Config(nonfinite="skip"))
    result = trainer.train(rows_of(columns), epochs=1)
    model = oracle.build(rooted)
    x, y = (np.delete(columns[name], slice(24, 36), 0) for name in ("x", "value"))
    history = model.fit(x, y, batch_size=12, shuffle=False, verbose=0).history
    oracle.assert_weights(trainer.variables(), model.get_weights())
    assert result.step == 4
    assert result.metrics == pytest.approx(
        {name: each[0] for name, each in history.items()}, abs=1e-5
    )
    assert "at step 3" in warnings_logged()[0]
