"""A model's own ways are honoured or refused, never passed over."""

import functools

import keras
import models
import numpy as np
import oracle
import pytest
import tensorflow as tf
from keras import layers, ops

import raydist

CASE = models.Case(None, ("x", "extra"))
PLAIN = models.Case(None)
CUT = raydist.Config(accumulate=2)


class OwnTrainStep(models.Subclassed):
    def train_step(self, data):
        return super().train_step(data)


class OwnTestStep(models.Subclassed):
    def test_step(self, data):
        return super().test_step(data)


class SummedLoss(models.Subclassed):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        return ops.sum(ops.square(y - y_pred)) / 100


class LooseMetric(models.Subclassed):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return {**super().compute_metrics(x, y, y_pred, sample_weight), "top": ops.max(y_pred)}


class KeptMetric(models.Subclassed):
    def __init__(self):
        super().__init__()
        self.rows = keras.metrics.Sum(name="counted")

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        self.rows.update_state(ops.ones_like(y))
        return super().compute_metrics(x, y, y_pred, sample_weight)


def of(kind):
    return functools.partial(models.subclassed, kind)


@pytest.mark.parametrize("kind", [OwnTrainStep, OwnTestStep])
def test_a_loss_fn_never_takes_the_place_of_a_models_own_step(make_trainer, kind):
    def spec_fn():
        model = models.subclassed(kind)
        return raydist.ModelSpec(model, loss_fn=lambda batch: model(batch.inputs)[:, 0])

    with pytest.raises(raydist.ModelError, match=r"overrides t\w+_step, which the loss_fn"):
        make_trainer(spec_fn).train_and_evaluate(CASE.input(), CASE.input(), steps=1)


def test_a_summed_compute_loss_is_that_of_the_whole_batch(make_trainer):
    trainer = make_trainer(of(SummedLoss), config=CUT)
    trainer.train(CASE.input(), epochs=1)
    model = oracle.build(of(SummedLoss))
    model.fit(*oracle.arrays(CASE, model)[:2], batch_size=12, shuffle=False, verbose=0)
    oracle.assert_weights(trainer.variables(), model.get_weights())


def test_compute_metrics_is_honoured(make_trainer):
    kept = make_trainer(of(KeptMetric), config=CUT).train(CASE.input(), epochs=1)
    assert kept.metrics["counted"] == 60
    loose = make_trainer(of(LooseMetric), name="other", config=CUT).train(CASE.input(), steps=1)
    model = oracle.build(of(LooseMetric))
    first = {name: CASE.columns()[name][:12] for name in CASE.features}
    assert loose.metrics["top"] == oracle.close(float(ops.max(model(first))))


def test_global_batch_norm_is_refused_with_accumulate(make_trainer):
    config = raydist.Config(accumulate=2, batch_norm="global")
    with pytest.raises(raydist.ConfigError, match="can't be honoured with accumulate"):
        make_trainer(models.noisy, config=config).train(PLAIN.input(), steps=1)


@pytest.mark.slow
def test_accumulate_leaves_a_jobs_choice_of_batch_norm_as_it_was(make_trainer, warnings_logged):
    for config in (raydist.Config(), CUT, raydist.Config(batch_norm="global")):
        with make_trainer(models.noisy, config=config) as trainer:
            trainer.train(PLAIN.input(), steps=1)
    (warning,) = warnings_logged()
    assert "takes its statistics from each micro-batch" in warning


def test_an_eager_model_says_that_it_is_computed_whole(make_trainer, warnings_logged):
    model_fn = functools.partial(models.regressor, run_eagerly=True)
    make_trainer(model_fn, config=CUT).train(PLAIN.input(), steps=1)
    (warning,) = warnings_logged()
    assert "computes the whole batch" in warning


@pytest.mark.parametrize(
    ("model_fn", "message"),
    [
        (lambda: None, "is a `return` missing"),
        (lambda: layers.Dense(1), "must return a compiled Keras 3 model"),
        (lambda: keras.Sequential([layers.Dense(1)]), "not compiled"),
        (lambda: models.regressor(optimizer=lambda: None), "no optimizer"),
        (lambda: raydist.ModelSpec(models.regressor(), loss_fn=print), "a loss for each row"),
    ],
)
def test_unusable_models_are_refused(make_trainer, model_fn, message):
    with pytest.raises(raydist.ModelError, match=message):
        make_trainer(model_fn).train(PLAIN.input(), steps=1)


class HalvingRate(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        # XLA can't compile this.
        return tf.reshape(
            tf.numpy_function(lambda each: np.float32(0.1 / (1 + each)), [step], tf.float32), ()
        )


def test_a_custom_schedule_is_kept_from_xla(make_trainer):
    model_fn = functools.partial(models.regressor, lambda: keras.optimizers.SGD(HalvingRate()))
    trainer = make_trainer(model_fn)
    trainer.train(PLAIN.input(), epochs=1)
    model = oracle.build(model_fn)
    model.fit(*oracle.arrays(PLAIN, model)[:2], batch_size=12, shuffle=False, verbose=0)
    oracle.assert_weights(trainer.variables(), model.get_weights())


@pytest.mark.parametrize(("eager", "least", "most"), [(False, 1, 3), (True, 17, 20)])
def test_python_runs_for_each_step_only_if_eager(make_trainer, eager, least, most):
    calls = []

    class Counting(layers.Layer):
        def call(self, x):
            calls.append(1)
            return x

        def compute_output_shape(self, shape):
            return shape

    model_fn = functools.partial(models.regressor, hidden=lambda: [Counting()], run_eagerly=eager)
    # Short batches and runs of several lengths must not cause a new trace either.
    make_trainer(model_fn).train(models.Case(None, rows=53).input(), steps=17)
    assert least <= len(calls) <= most


@pytest.mark.parametrize(
    "case",
    [
        "subclassed_adamw_clipnorm_ema",
        pytest.param("reductions_batch_norm_ema_overwrite", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_load_model_gives_a_plain_keras_model(make_trainer, case):
    case, expected = models.CASES[case], oracle.expected(case)
    make_trainer(case.model_fn).train(case.input(), max_steps=models.STEPS)
    model = make_trainer(case.model_fn).load_model()
    oracle.assert_weights(model.get_weights(), expected.weights)
    x, y, w = oracle.arrays(case, model)
    scores = model.evaluate(x, y, case.batch_size, verbose=0, sample_weight=w, return_dict=True)
    assert scores["loss"] == pytest.approx(expected.scores["loss"], abs=1e-5)


def test_params_reach_model_fn_and_variables_have_keras_paths(make_trainer):
    def model_fn(params):
        return models.regressor(hidden=lambda: [layers.Dense(params["width"])])

    state = np.random.get_state()[1].copy()
    trainer = make_trainer(model_fn, params={"width": 5})
    trainer.train(PLAIN.input(), steps=1)
    assert {name: value.shape for name, value in trainer.variables().items()} == {
        "sequential/dense/kernel": (6, 5),
        "sequential/dense/bias": (5,),
        "sequential/dense_1/kernel": (5, 1),
        "sequential/dense_1/bias": (1,),
    }
    assert (np.random.get_state()[1] == state).all()
