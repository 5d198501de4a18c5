"""The steps that are not partitioned: one on each replica, and an eager one on the whole batch."""

import functools

import keras
import models
import numpy as np
import oracle
import parts
import probes
import pytest
import specs
import tensorflow as tf
from keras import layers

import raydist

CASE = models.Case(None, rows=24, batch_size=11)
X = CASE.columns()["x"]
modes = pytest.mark.parametrize(
    ("workers", "devices", "eager"),
    [(3, 1, False), (3, 1, True), pytest.param(2, 2, False, marks=pytest.mark.replicas)],
)


@modes
def test_noise_batch_norm_and_a_masked_loss_are_the_whole_batchs(
    make_trainer, warnings_logged, workers, devices, eager
):
    model_fn = functools.partial(specs.with_loss_object, specs.noisy_tagger, asks=not eager)
    trainer = make_trainer(model_fn, workers, devices=devices, config=raydist.Config(eager=eager))
    specs.assert_trains_as_keras(trainer, specs.noisy_tagger)
    assert warnings_logged() == []


def two_samples(x, seed):
    return keras.ops.mean(keras.random.normal((2, *keras.ops.shape(x)), seed=seed), 0)


def coupled():
    def hidden():
        draws = two_samples, parts.DRAWS["shared"], parts.DRAWS["gamma"]
        return [layers.Dense(5, "tanh"), *map(parts.Drawing, draws), parts.Centring(gathers=True)]

    return models.regressor(hidden=hidden, loss=parts.Contrastive, metrics=[parts.worst()])


@modes
def test_a_loss_and_a_metric_that_couple_rows_get_them_all(make_trainer, workers, devices, eager):
    model_fn = functools.partial(
        specs.with_loss_object, coupled, asks=not eager, metrics=lambda: [parts.worst()]
    )
    trainer = make_trainer(model_fn, workers, devices=devices, config=raydist.Config(eager=eager))
    ours, theirs = specs.assert_trains_as_keras(trainer, coupled, "x", "value")
    assert ours["worst"] == oracle.close(max(each["worst"] for each in theirs))


def matching():
    model, sgd = keras.Sequential([keras.Input((6,)), layers.Dense(3)]), models.sgd()
    counted = keras.metrics.Sum(name="counted")

    def train_step(batch):
        specs.replica()
        with tf.GradientTape() as tape:
            x = batch.inputs
            keys = raydist.gather(model(-x[:, ::-1]))
            own = batch.first_row + tf.range(tf.shape(x)[0])
            logits = tf.matmul(model(x), keys, transpose_b=True)
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(own, logits)
            # Every replica has these rows, which must count once.
            loss += keras.losses.MeanSquaredError("sum")(0 * keys, keys / 10)
        counted.update_state(tf.ones_like(keys[:, 0]))
        raydist.apply_gradients(sgd, tape.gradient(loss, model.weights), model.weights)
        return loss

    return raydist.ModelSpec(model, optimizer=sgd, train_step=train_step, metrics=[counted])


def test_gathered_rows_have_a_gradient_and_count_once(make_trainer):
    trainer = make_trainer(matching, 3)
    assert trainer.train(CASE.input(), epochs=1).metrics["counted"] == 24
    spec = oracle.build(matching)
    for x in np.split(X, [11, 22]):
        with tf.GradientTape() as tape:
            keys = spec.model(-x[:, ::-1])
            scores = tf.nn.log_softmax(tf.matmul(spec.model(x), keys, transpose_b=True))
            loss = tf.reduce_sum((keys / 10) ** 2) / 3 - tf.reduce_mean(tf.linalg.diag_part(scores))
        spec.optimizer.apply(tape.gradient(loss, spec.model.weights), spec.model.weights)
    oracle.assert_weights(trainer.variables(), spec.model.get_weights())


def asking(*hidden):
    model = keras.Sequential([keras.Input((6,)), *(each() for each in hidden), layers.Dense(1)])

    def loss_fn(batch):
        specs.replica()
        return specs.squared(model, batch)

    return raydist.ModelSpec(model, optimizer=models.sgd(), loss_fn=loss_fn)


def test_local_batch_norm_ends_with_one_moving_mean(make_trainer):
    model_fn = functools.partial(asking, lambda: layers.BatchNormalization(momentum=0.5))
    trainer = make_trainer(model_fn, 3, config=raydist.Config(batch_norm="local"))
    trainer.train(CASE.input(), epochs=1)
    means = [x.mean(0) for x in np.split(X, [11, 22])]
    held = probes.arrays_by_worker(trainer, "model")
    for each in held:
        oracle.assert_same_bits(each, held[0])
    oracle.assert_weights([list(held[0].values())[2]], [np.dot([1 / 8, 1 / 4, 1 / 2], means)])


class Jitter(layers.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x))


def test_what_a_step_on_each_replica_cannot_keep_is_named_or_refused(make_trainer, warnings_logged):
    model_fn = functools.partial(asking, Jitter, lambda: parts.Adding(parts.summed))
    make_trainer(model_fn, 2).train(CASE.input(), steps=1)
    drawn, added = sorted(warnings_logged())
    assert "draws from tf.random" in drawn
    assert "the loss that 'adding' adds" in added
    with pytest.raises(raydist.ConfigError, match=r"accumulate .* asks for the replica context"):
        config = raydist.Config(accumulate=2)
        make_trainer(asking, 2, name="other", config=config).train(CASE.input(), steps=1)


def test_a_step_on_each_replica_may_not_write_to_an_unlisted_variable(make_trainer):
    def model_fn():
        lost = tf.Variable(0.0, name="lost")
        return raydist.ModelSpec(train_step=lambda batch: lost.assign_add(specs.replica()))

    with pytest.raises(raydist.ModelError, match="'lost', which no checkpoint would hold"):
        make_trainer(model_fn, 2).train(specs.numbers(), steps=1)


def jittering():
    def hidden():
        return [Jitter(), layers.BatchNormalization(), parts.Centring()]

    return models.regressor(hidden=hidden, run_eagerly=True, metrics=["mae", parts.worst()])


def test_an_eager_model_is_computed_whole_on_any_workers_and_across_a_resume(
    make_trainer, warnings_logged
):
    alone = make_trainer(jittering, name="alone")
    wanted = alone.train(CASE.input(), steps=3).metrics
    assert warnings_logged() == []
    make_trainer(jittering, 3).train(CASE.input(), steps=1)
    resumed = make_trainer(jittering, 2, devices=2)
    assert resumed.train(CASE.input(), max_steps=3).metrics == oracle.close(wanted)
    oracle.assert_weights(resumed.variables(), alone.variables().values())
    assert ["computes the whole batch" in each for each in warnings_logged()] == [True, True]
