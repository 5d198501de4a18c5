"""Under `distribute`, the calls that libraries make run on workers, and end as in Keras."""

import contextlib

import keras
import keras_tuner
import numpy as np
import pytest
import tensorflow as tf
import unchanged
from fit_parts import X, Y
from shared_workers import SharedGroup, scaling_of
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import raydist
from raydist.fitting.routing import sizes

OPTIONS = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}


@pytest.fixture
def compare(make_trainer, monkeypatch, caplog):
    """`compare(program, *methods)` runs it as it is, and with those methods on two workers."""
    monkeypatch.setattr(sizes, "SMALL_WORK", 0)
    runs = []
    run = SharedGroup.run
    monkeypatch.setattr(SharedGroup, "run", lambda *args: runs.append(1) or run(*args))

    def both(program, *methods):
        keras.utils.set_random_seed(0)
        expected = program(False)
        keras.utils.set_random_seed(0)
        with raydist.distribute(scaling_of(2)):
            unchanged.assert_same(program(True), expected)
        assert len(runs) >= len(methods)
        places = [each for each in caplog.messages if each.endswith(" runs on workers")]
        assert places == [f"{name} runs on workers" for name in methods]

    return both


def network(library=keras, rate=0.1, X=None, y=None):
    layers = library.layers
    first = library.initializers.GlorotUniform
    hidden = [layers.Dense(4, kernel_initializer=first(0)), layers.BatchNormalization()]
    head = layers.Dense(1, kernel_initializer=first(1))
    model = library.Sequential([library.Input((3,)), *hidden, head])
    model.compile(library.optimizers.SGD(rate, 0.9), "mse", metrics=["mae"])
    return model


def all_three(model):
    model.fit(X, Y, **OPTIONS)
    history = model.fit(X, Y, validation_split=0.2, **OPTIONS)
    scores = model.evaluate(X, Y, 8, 0)
    return history.history, scores, model.predict(X, 8, 0), model.get_weights()


@pytest.mark.core
@pytest.mark.slow
def test_a_mirrored_model_in_its_scope(compare):
    def program(is_distributed):
        devices = ["CPU:0", "CPU:1"]
        strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
        with strategy.scope() if is_distributed else contextlib.nullcontext():
            return all_three(network())

    compare(program, "fit", "evaluate", "predict")


def test_a_model_of_keras_2(compare):
    import tf_keras

    compare(lambda _: all_three(network(tf_keras)), "fit", "evaluate", "predict")


def test_a_search_of_kerastuner(compare, tmp_path):
    def build(choices):
        return network(rate=choices.Choice("rate", [0.01, 0.1]))

    def program(is_distributed):
        folder = tmp_path / str(is_distributed)
        tuner = keras_tuner.GridSearch(build, "val_loss", directory=folder)
        tuner.search(X, Y, validation_split=0.2, **OPTIONS)
        scores = [trial.score for trial in tuner.oracle.get_best_trials(2)]
        return scores, tuner.get_best_models()[0].get_weights()

    compare(program, "fit")


def test_a_pipeline_of_scikit_learn(compare):
    def program(_):
        pipeline = make_pipeline(StandardScaler(), keras.wrappers.SKLearnRegressor(network))
        options = {f"sklearnregressor__{name}": value for name, value in OPTIONS.items()}
        return pipeline.fit(X, np.ravel(Y), **options).predict(X)

    compare(program, "fit", "predict")
