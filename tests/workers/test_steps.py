"""Custom steps: the same answer as Keras, in all four modes."""

import functools

import keras
import models
import numpy as np
import oracle
import pytest
import tensorflow as tf
from keras import layers

import raydist

MODES = [
    pytest.param(0, 1, False, id="local"),
    pytest.param(0, 1, True, id="local_eager"),
    pytest.param(3, 1, False, id="3_workers"),
    pytest.param(2, 2, False, id="2_by_2", marks=pytest.mark.slow),
    pytest.param(2, 1, True, id="2_workers_eager"),
]
modes = pytest.mark.parametrize(("workers", "devices", "eager"), MODES)


def optimizer():
    return keras.optimizers.Adam(0.01, global_clipnorm=0.5)


def reference():
    return models.regressor(optimizer, hidden=models.regularized)


def uncompiled():
    return keras.Sequential([keras.Input((6,)), *models.regularized(), layers.Dense(1)])


def squared(model, batch):
    return tf.square(model(batch.inputs, training=batch.training) - batch.labels)[:, 0]


def with_loss_fn():
    model, mae = uncompiled(), keras.metrics.Mean(name="mae")

    def loss_fn(batch):
        losses = squared(model, batch)
        mae.update_state(tf.sqrt(losses))
        return losses

    return raydist.ModelSpec(model, optimizer=optimizer(), loss_fn=loss_fn, metrics=[mae])


def with_steps():
    model, adam, mae = uncompiled(), optimizer(), keras.metrics.Mean(name="mae")

    def eval_step(batch):
        losses = squared(model, batch)
        mae.update_state(tf.sqrt(losses))
        share = tf.cast(tf.size(losses), tf.float32) / batch.global_size
        return tf.reduce_sum(losses * batch.weights) / batch.global_size + share * sum(model.losses)

    def train_step(batch):
        with tf.GradientTape() as tape:
            loss = eval_step(batch)
        weights = model.trainable_weights
        raydist.apply_gradients(adam, tape.gradient(loss, weights), weights)
        return loss

    return raydist.ModelSpec(
        model, optimizer=adam, train_step=train_step, eval_step=eval_step, metrics=[mae]
    )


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


@pytest.mark.parametrize("workers", [0, 3])
def test_a_mean_over_tokens_matches_keras_masking(make_trainer, workers):
    case = models.CASES["accumulate_masked_short"]
    trainer = make_trainer(token_mean, workers, config=raydist.Config(accumulate=2))
    trainer.train(case.input(), max_steps=models.STEPS)
    oracle.assert_weights(trainer.variables(), oracle.expected("accumulate_masked_short").weights)


def taking_turns():
    """Two optimizers, of which the second works only on odd steps, and on a plain variable."""
    model = keras.Sequential([keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(1)])
    offset = tf.Variable(0.0)
    first, second = keras.optimizers.SGD(0.05), keras.optimizers.Adam(0.1)

    def train_step(batch):
        with tf.GradientTape(persistent=True) as tape:
            loss = keras.losses.MeanSquaredError()(batch.labels, model(batch.inputs) + offset)
        weights = model.trainable_weights
        grads, grad = tape.gradient(loss, weights), tape.gradient(loss, offset)
        raydist.apply_gradients(first, grads, weights)
        if batch.step % 2 == 1:
            raydist.apply_gradients(second, [grad], [offset])
        return {"fit_loss": loss, "seen": tf.reduce_sum(batch.weights)}

    return raydist.ModelSpec(
        model, optimizer={"a": first, "b": second}, train_step=train_step, state={"offset": offset}
    )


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


def assert_took_turns(trainer, steps):
    """Returns the last loss."""
    spec, columns = oracle.build(taking_turns), models.table(50)
    weights, offset = spec.model.trainable_weights, spec.state["offset"]
    for step in range(steps):
        x, y = (columns[name][step % 5 * 12 :][:12] for name in ("x", "value"))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(spec.model(x) + offset - y))
        *grads, grad = tape.gradient(loss, [*weights, offset])
        spec.optimizer["a"].apply(grads, weights)
        if step % 2:
            spec.optimizer["b"].apply([grad], [offset])
    oracle.assert_weights(trainer.variables(), [*spec.model.get_weights(), offset.numpy()])
    return float(loss)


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
        (
            spec_of(train_step=lambda *args: tf.function(lambda: apply_zeros(*args))()),
            "inside a tf.function",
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


def test_accumulate_is_refused_with_a_train_step(make_trainer):
    with pytest.raises(raydist.ConfigError, match="accumulate can't be honoured"):
        make_trainer(with_steps, config=raydist.Config(accumulate=2)).train(CASE.input(), steps=1)


class Root(layers.Layer):
    """At zero its value is finite and its gradient is not."""

    def call(self, x):
        return tf.sqrt(tf.abs(x))


def rooted():
    return models.regressor(
        models.optimizers.Adam,
        hidden=lambda: [
            layers.Dense(4, use_bias=False),
            Root(),
            layers.BatchNormalization(synchronized=True),
        ],
    )


def with_zeros_in(row):
    columns = models.table(48)
    columns["x"][row] = 0
    return columns


def rows_of(columns):
    return raydist.Input(columns, features="x", label="value", batch_size=12)


def test_a_gradient_that_is_not_finite_stops_the_job_and_is_never_saved(make_trainer):
    trainer = make_trainer(rooted, checkpoints=raydist.Checkpoints(every_steps=1))
    with pytest.raises(raydist.NonFiniteError, match=r"A gradient was not finite at step 3.*skip"):
        trainer.train(rows_of(with_zeros_in(35)), epochs=1)
    assert trainer.evaluate(rows_of(models.table(12)))["step"] == 2


@pytest.mark.parametrize("workers", [0, 2])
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
