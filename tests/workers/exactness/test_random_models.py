"""Models that are put together at random, from all that depends on the whole batch, match Keras."""

import functools
import random

import keras
import models
import oracle
import parts
import pytest
import unchanged
from keras import layers

MIDDLES = [
    functools.partial(layers.Dense, 5, "tanh"),
    functools.partial(layers.Dropout, 0.3),
    functools.partial(layers.AlphaDropout, 0.2),
    functools.partial(layers.GaussianNoise, 0.2),
    functools.partial(layers.GaussianDropout, 0.2),
    functools.partial(layers.BatchNormalization, momentum=0.7),
    functools.partial(layers.BatchNormalization, scale=False, synchronized=True),
    functools.partial(layers.BatchNormalization, trainable=False),
    functools.partial(parts.Adding, parts.summed),
    functools.partial(parts.Adding, parts.averaged),
    functools.partial(parts.Centring, gathers=True),
    *(functools.partial(parts.Drawing, parts.DRAWS[name]) for name in ("normal", "samples_first")),
]
LOSSES = ["mse", "huber", parts.spread, parts.contrastive, parts.dice, parts.plain_mean]
METRICS = [
    parts.worst,
    parts.least,
    parts.Median,
    parts.Smoothed,
    lambda: parts.root_mean_square,
    keras.metrics.RootMeanSquaredError,
]


def random_model(seed):
    rng = random.Random(seed)
    middles = [middle() for middle in rng.sample(MIDDLES, 4)]
    model = keras.Sequential(
        [keras.Input((6,)), layers.Dense(7, "tanh"), *middles, layers.Dense(1)]
    )
    metrics = [metric() for metric in rng.sample(METRICS, 2)]
    model.compile(
        keras.optimizers.SGD(0.01, rng.choice([0.0, 0.5])), rng.choice(LOSSES), metrics=metrics
    )
    return model


@pytest.mark.parametrize(
    "seed", [pytest.param(0, marks=[pytest.mark.core, pytest.mark.slow]), 1, 2, 3]
)
def test_a_random_model_matches_keras(make_trainer, monkeypatch, warnings_logged, seed):
    rng = random.Random(seed)
    workers, batch_size = rng.choice([2, 3]), rng.randint(7, 13)
    # A last batch of one row leaves all other workers without any.
    rows = 4 * batch_size + rng.choice([1, 4, 5, batch_size])
    case = models.Case(functools.partial(random_model, seed), rows=rows, batch_size=batch_size)

    def program(fit):
        model = case.model_fn()
        x, y, _ = oracle.arrays(case, model)
        return model, fit(model, x, y, batch_size, epochs=2, validation_data=(x, y), verbose=0)

    if seed % 2:
        monkeypatch.setitem(models.CASES, f"random {seed}", case)
        oracle.assert_matches_keras(make_trainer, f"random {seed}", workers)
    else:
        unchanged.compare(program, workers)
    assert warnings_logged() == []
