"""What must differ between replicas, and what must not."""

import functools

import keras
import models
import numpy as np
import oracle
import probes
import pytest
from keras import layers, ops
from probes import Total

import raydist

CASE = models.Case(models.noisy)


def train(make_trainer, model_fn, workers, steps=8, input=None, **options):
    with make_trainer(model_fn, workers, **options) as trainer:
        result = trainer.train(input or CASE.input(), max_steps=steps)
        return trainer.variables(), result


class Unseeded(layers.Layer):
    def call(self, x, training=False):
        return keras.random.dropout(x, 0.5) if training else x


def mask_counter(noise):
    """Each weight falls by the number of rows in which its unit was kept."""
    model = keras.Sequential(
        [keras.Input((256,)), noise(), layers.Dense(1, kernel_initializer="zeros")]
    )
    model.compile(keras.optimizers.SGD(0.5), Total(reduction="sum"))
    return model


@pytest.mark.parametrize("noise", [functools.partial(layers.Dropout, 0.5, seed=7), Unseeded])
@pytest.mark.parametrize(
    ("workers", "devices", "accumulate", "steps"),
    [
        pytest.param(2, 1, 1, 1, id="workers"),
        pytest.param(2, 2, 1, 1, id="devices"),
        pytest.param(0, 1, 2, 1, id="parts", marks=pytest.mark.local),
        pytest.param(0, 1, 1, 2, id="steps", marks=pytest.mark.local),
    ],
)
def test_masks_are_independent(make_trainer, noise, workers, devices, accumulate, steps):
    rows = max(workers, 1) * devices * accumulate
    data = raydist.Input(
        {"x": np.ones((rows, 256)), "y": np.ones(rows)}, label="y", batch_size=rows
    )
    config = raydist.Config(accumulate=accumulate)
    model_fn = functools.partial(mask_counter, noise)
    weights, _ = train(make_trainer, model_fn, workers, steps, data, devices=devices, config=config)
    kept = -next(iter(weights.values())).ravel()
    # Equal masks would give only some of these counts.
    assert set(kept) == set(range(rows * steps + 1))


def twin_dropouts():
    x = keras.Input((6,))
    model = keras.Model(
        x, layers.Dense(1)(layers.Dropout(0.5, seed=3)(x) - layers.Dropout(0.5, seed=3)(x))
    )
    model.compile("sgd", "mse")
    return model


def test_layers_with_one_seed_draw_alike(make_trainer):
    weights, _ = train(make_trainer, twin_dropouts, 2)
    oracle.assert_weights(
        list(weights.values())[:1], oracle.build(twin_dropouts).get_weights()[:1], atol=0
    )


def test_seed_and_worker_count_decide_every_bit(make_trainer):
    def run(name, **config):
        data = raydist.Input(
            models.table(60), features="x", label="value", batch_size=12, shuffle=True
        )
        return train(
            make_trainer, models.noisy, 3, 12, data, name=name, config=raydist.Config(**config)
        )

    weights, result = run("first", seed=5)
    again, result_again = run("again", seed=5, steps_per_run=2)
    oracle.assert_same_bits(weights, again)
    assert result.history.equals(result_again.history)
    assert result.metrics == result_again.metrics
    with pytest.raises(AssertionError):
        oracle.assert_same_bits(weights, run("other", seed=6)[0])


@pytest.mark.parametrize(
    ("workers", "devices"), [(3, 1), pytest.param(2, 2, marks=pytest.mark.replicas)]
)
def test_the_length_of_runs_changes_no_bit_of_the_history(make_trainer, workers, devices):
    data = raydist.Input(models.table(1100), features="x", label="value", batch_size=11)

    def history(steps_per_run):
        config = raydist.Config(steps_per_run=steps_per_run)
        options = {"devices": devices, "name": str(steps_per_run), "config": config}
        _, result = train(make_trainer, models.regressor, workers, 100, data, **options)
        return result.history.to_pydict()

    assert history(1) == history(100)


def plain_batch_norm():
    return models.regressor(hidden=lambda: [layers.BatchNormalization(momentum=0.8)])


@pytest.mark.parametrize(("workers", "devices"), [(3, 1), (2, 2)])
def test_local_batch_norm_keeps_one_set_of_statistics(
    make_trainer, warnings_logged, workers, devices
):
    # The last batch has two rows, so some replicas have none and the others have one.
    case = models.Case(plain_batch_norm, rows=46, batch_size=11)
    config = raydist.Config(batch_norm="local")
    with make_trainer(plain_batch_norm, workers, devices=devices, config=config) as trainer:
        trainer.train(case.input(), epochs=2)
        mean, variance = list(trainer.variables().values())[2:4]
        copies = [alike for alike, _ in probes.checksums_by_worker(trainer)]
    assert sum("/moving_" in name for name in copies[0]) == 2
    for name in copies[0]:
        assert len({copy for each in copies for copy in each[name]}) == 1
    # The first layer sees the data itself, so its moving mean doesn't depend on the cut.
    model = oracle.build(plain_batch_norm)
    model.fit(*oracle.arrays(case, model)[:2], batch_size=11, epochs=2, shuffle=False, verbose=0)
    oracle.assert_weights([mean], model.get_weights()[2:3])
    assert np.isfinite(variance).all()
    assert warnings_logged() == []


class Remembering(layers.Layer):
    def build(self, shape):
        self.last = self.add_weight(name="last", shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.last.assign(ops.mean(x))
        return x


def test_a_weight_that_is_written_from_rows_has_the_whole_batchs_value(
    make_trainer, warnings_logged
):
    model_fn = functools.partial(models.regressor, hidden=lambda: [Remembering()])
    weights, _ = train(make_trainer, model_fn, 2, steps=5)
    assert next(iter(weights.values())) == pytest.approx(CASE.columns()["x"][-12:].mean(), abs=1e-6)
    assert warnings_logged() == []


def mixed(policy):
    keras.config.set_dtype_policy(policy)
    model = keras.Sequential([keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(1)])
    optimizer = models.sgd()
    if policy == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=256.0)
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize(
    ("policy", "epsilon"), [("mixed_float16", 2**-10), ("mixed_bfloat16", 2**-7)]
)
def test_mixed_precision_follows_keras(make_trainer, policy, epsilon):
    model_fn = functools.partial(mixed, policy)
    weights, result = train(make_trainer, model_fn, 2, steps=20)
    try:
        model = oracle.build(model_fn)
        history = model.fit(
            *oracle.arrays(CASE, model)[:2], batch_size=12, epochs=4, shuffle=False, verbose=0
        )
    finally:
        keras.config.set_dtype_policy("float32")
    oracle.assert_weights(weights, model.get_weights(), atol=2 * epsilon)
    assert result.metrics["loss"] == pytest.approx(history.history["loss"][-1], rel=2 * epsilon)


@pytest.mark.parametrize(("workers", "devices"), [(2, 1), (2, 2)])
def test_overflow_on_one_worker_skips_the_step_on_all(make_trainer, workers, devices):
    columns = models.table(36)
    columns["value"][23] = 3e4  # The last row of step 2, which the chief never sees.
    data = raydist.Input(columns, features="x", label="value", batch_size=12)
    policy = raydist.Checkpoints(every_steps=1)
    model_fn = functools.partial(mixed, "mixed_float16")
    with make_trainer(model_fn, workers, devices=devices, checkpoints=policy) as trainer:
        trainer.train(data, epochs=1)
        oracle.assert_same_bits(trainer.variables(checkpoint=1), trainer.variables(checkpoint=2))
        with pytest.raises(AssertionError):
            oracle.assert_same_bits(
                trainer.variables(checkpoint=2), trainer.variables(checkpoint=3)
            )
        held = {group: probes.arrays_by_worker(trainer, group) for group in ("model", "optimizer")}
    for chief, other in held.values():
        oracle.assert_same_bits(chief, other)
    assert held["optimizer"][0]["loss_scale_optimizer/dynamic_scale"] == 128


def needs_mixed_policy():
    assert keras.config.dtype_policy().name == "mixed_bfloat16"
    return models.regressor()


def test_the_drivers_dtype_policy_reaches_workers(make_trainer):
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        trainer = make_trainer(needs_mixed_policy, 2)
    finally:
        keras.config.set_dtype_policy("float32")
    assert trainer.train(CASE.input(), steps=1).step == 1
    assert trainer.load_model().compute_dtype == "bfloat16"
    assert keras.config.dtype_policy().name == "float32"


@pytest.mark.core
def test_evaluate_counts_each_of_101_rows_once_on_3_workers(make_trainer):
    def model_fn():
        model = keras.Sequential([keras.Input((6,)), models.Fragile(), layers.Dense(1, "sigmoid")])
        model.compile("sgd", "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
        return model

    case = models.Case(model_fn, label="flag", rows=101, batch_size=10, sort_by="flag")
    with make_trainer(model_fn, 3) as trainer:
        trainer.train(case.input(), steps=3)
        scores = trainer.evaluate(case.input())
        first = trainer.evaluate(case.input(), steps=2)
        model = trainer.load_model()
    expected = model.evaluate(
        *oracle.arrays(case, model)[:2], batch_size=101, return_dict=True, verbose=0
    )
    assert scores == pytest.approx({**expected, "seen": 101, "rows": 101, "step": 3}, abs=1e-5)
    assert (first["seen"], first["rows"]) == (20, 20)
