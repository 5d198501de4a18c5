"""A script whose library trains many models resumes under `distribute`, with Keras's results."""

import contextlib

import keras
import keras_tuner
import numpy as np
import pytest
import unchanged
from fit_parts import X, Y
from sklearn.model_selection import GridSearchCV

import raydist
from raydist.fitting import earlier_calls

pytestmark = pytest.mark.slow

OPTIONS = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}


class Watch(keras.callbacks.Callback):
    """Counts the epochs of all models. Libraries copy a callback, so the class holds the count."""

    epochs, last = 0, None

    def on_epoch_begin(self, epoch, logs=None):
        if Watch.epochs == Watch.last:
            raise KeyboardInterrupt
        Watch.epochs += 1


@pytest.fixture
def script(tmp_path, monkeypatch):
    """`script(main)` runs `main` as a new process would, and returns its result and its epochs."""

    def run(main, *, last=None, plain=False):
        monkeypatch.setattr(earlier_calls, "_finished", {})
        Watch.epochs, Watch.last = 0, last
        block = raydist.distribute(None, model_dir=tmp_path / "job")
        with contextlib.nullcontext() if plain else block, contextlib.suppress(KeyboardInterrupt):
            return main(), Watch.epochs
        return None, Watch.epochs

    return run


def regressor(rate=0.1, loss="mse", X=None, y=None):
    first = keras.initializers.GlorotUniform(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer=first)])
    model.compile(keras.optimizers.SGD(rate), loss)
    return model


def test_a_search_of_kerastuner_resumes(script, tmp_path):
    def build(choices):
        return regressor(choices.Choice("rate", [0.01, 0.9, 0.1]))

    def search(folder="tuner", overwrite=False):
        options = {"directory": tmp_path / folder, "overwrite": overwrite, "seed": 1}
        tuner = keras_tuner.RandomSearch(build, "loss", max_trials=3, **options)
        tuner.search(X, Y, callbacks=[Watch()], **OPTIONS)
        best = tuner.get_best_models(3)
        scores = [trial.score for trial in tuner.oracle.get_best_trials(3)]
        found = [model.get_weights() for model in best]
        best[0].fit(X, Y, callbacks=[Watch()], **OPTIONS)
        return scores, found, best[0].get_weights()

    expected, epochs = script(lambda: search("plain"), plain=True)
    assert epochs == 8
    script(search, last=3)
    # The tuner itself skips the first trial. The second goes on after its first epoch.
    found, epochs = script(search)
    unchanged.assert_same(found, expected)
    assert epochs == 5
    # This deletes the tuner's files of weights, and no call is left to write them.
    found, epochs = script(lambda: search(overwrite=True))
    unchanged.assert_same(found, expected)
    assert epochs == 0


@pytest.mark.filterwarnings("ignore:(?s).*(fits failed|non-finite)")
def test_a_search_of_scikit_learn_resumes_past_a_model_that_fails(script):
    def broken(y_true, y_pred):
        raise ValueError("no such loss")

    def search(y=Y):
        candidates = [{"loss": broken}, {"rate": 0.01}, {"rate": 0.1}]
        wrapper = keras.wrappers.SKLearnRegressor(regressor)
        halves = [(np.arange(16), np.arange(16, 23))]
        found = GridSearchCV(wrapper, {"model_kwargs": candidates}, cv=halves)
        found.fit(X, y.ravel(), callbacks=[Watch()], **OPTIONS)
        return found.cv_results_["mean_test_score"], found.predict(X)

    expected, _ = script(search, plain=True)
    assert np.isnan(expected[0]).tolist() == [True, False, False]
    script(search, last=4)
    found, epochs = script(search)
    unchanged.assert_same(found, expected, equal_nan=True)
    # The broken model begins an epoch, the third has one left, and the last fit takes two.
    assert epochs == 4
    with pytest.raises(ValueError, match=r"(?s)All the 3 fits failed.*the script has changed"):
        script(lambda: search(-Y))


def test_later_calls_are_kept_when_a_failed_one_succeeds(script):
    def main(fails):
        models = [regressor(0.01), regressor(0.1)]
        fail = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: 1 / (1 - fails * epoch))
        with contextlib.suppress(ZeroDivisionError):
            models[0].fit(X, Y, callbacks=[fail], **OPTIONS)
        models[1].fit(X, Y, callbacks=[Watch()], **OPTIONS)
        return [model.get_weights() for model in models]

    expected, _ = script(lambda: main(False), plain=True)
    script(lambda: main(True))
    found, epochs = script(lambda: main(False))
    unchanged.assert_same(found, expected)
    assert epochs == 0
