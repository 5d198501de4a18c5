"""A job goes on from its checkpoint, on as many workers or on another number."""

from pathlib import Path

import models
import oracle
import pytest

import raydist


def shuffled(batch_size=11):
    return raydist.Input(
        models.table(60), features="x", label="value", batch_size=batch_size, shuffle=True
    )


@pytest.mark.core
def test_resuming_mid_epoch_gives_the_same_bits(make_trainer):
    unbroken = make_trainer(models.noisy, 2, name="unbroken")
    whole = unbroken.train(shuffled(), epochs=3)
    losses = []
    for limit in ({"max_steps": 2}, {"max_steps": 15}, {"epochs": 3}):
        with make_trainer(models.noisy, 2) as trainer:
            result = trainer.train(shuffled(), **limit)
            losses += result.history["loss"].to_pylist()
    with pytest.raises(AssertionError):
        oracle.assert_same_bits(trainer.variables(checkpoint=15), unbroken.variables())
    oracle.assert_same_bits(trainer.variables(), unbroken.variables())
    assert losses == whole.history["loss"].to_pylist()
    assert result.metrics == pytest.approx(whole.metrics, rel=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        "ema",
        "sorted_labels_gradient_accumulation",
        "noise_batch_norm_short",
    ],
)
def test_resuming_on_other_worker_counts_matches_keras(make_trainer, name):
    case, expected = models.CASES[name], oracle.expected(name)
    for workers, max_steps in ((2, 7), (0, 17), (3, models.STEPS)):
        with make_trainer(case.model_fn, workers) as trainer:
            result = trainer.train(case.input(), max_steps=max_steps)
    oracle.assert_weights(trainer.variables(), expected.weights)
    assert result.metrics == pytest.approx(expected.epochs[-1], abs=1e-5)


def test_evaluating_another_checkpoint_does_not_disturb_training(make_trainer):
    case = models.CASES["ema"]
    trainer = make_trainer(case.model_fn, 2)
    early = trainer.train(case.input(), steps=3).checkpoint
    before = trainer.evaluate(case.input())
    trainer.train(case.input(), steps=14)
    for checkpoint in (3, early, early.path, Path(early.path)):
        assert trainer.evaluate(case.input(), checkpoint=checkpoint) == before
    result = trainer.train(case.input(), steps=3)
    oracle.assert_weights(trainer.variables(), oracle.expected("ema").weights)
    assert result.metrics == pytest.approx(oracle.expected("ema").epochs[-1], abs=1e-5)
