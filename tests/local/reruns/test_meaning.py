"""`fit` does what the program means: its own methods, its classes and columns, its arguments."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import unchanged
from fit_parts import Recorder, X, Y, network

import raydist

QUIET = {"batch_size": 12, "shuffle": False, "verbose": 0}


def compare(kind, *data, **options):
    def program(fit):
        model, recorder = kind([keras.Input((3,)), keras.layers.Dense(1)]), Recorder()
        model.compile("sgd", "mse", metrics=["mae"])
        fit = type(model).fit if fit is keras.Model.fit else fit
        return model, fit(model, *data, callbacks=[recorder], **options), recorder.events

    return unchanged.compare(program, 0, hooks=[note := Steps()]), note.steps


class Steps(raydist.Hook):
    """Counts the steps that raydist has taken."""

    every_steps, steps = 1, 0

    def after_run(self, context):
        self.steps += 1


class Prepares(keras.Sequential):
    """Prepares its data in `fit` and in `evaluate`, as KerasHub's tasks do."""

    def fit(self, x, y, *, divisor, batch_size=5, **options):
        self.divisor = divisor
        return super().fit(self.prepared(x, y, batch_size), **options)

    def evaluate(self, x, y, batch_size=None, _use_cached_eval_dataset=False, **options):
        return {"extra": 1.0, **super().evaluate(self.prepared(x, y, 9), **options)}

    def prepared(self, x, y, batch_size):
        return tf.data.Dataset.from_tensor_slices((x / self.divisor, y)).batch(batch_size)


def test_a_models_own_fit_and_evaluate_are_called():
    options = {"divisor": 4, "epochs": 2, "verbose": 0, "validation_data": (X, -Y)}
    outcome, steps = compare(Prepares, X, Y, **options)
    assert steps == 10 and "val_extra" in outcome["history"][2]


@pytest.mark.slow
def test_each_fit_in_a_models_own_is_taken_over_but_not_one_in_a_callback():
    class Twice(keras.Sequential):
        def fit(self, x, y, callbacks, **options):
            probe = keras.callbacks.LambdaCallback(
                on_train_end=lambda _: network().fit(x, y, **options)
            )
            super().fit(x, -y, callbacks=[probe], **options)
            return super().fit(x, y, callbacks=callbacks, **options)

    assert compare(Twice, X, Y, **QUIET)[1] == 4
    assert "fit" not in vars(keras.Model)


def test_a_fit_that_calls_raydists_prepares_its_data_once():
    class Distributed(keras.Sequential):
        def fit(self, x, y, **options):
            seen.append(x.max())
            return raydist.fit(self, x / 4, y, **options)

    model, seen = Distributed([keras.layers.Dense(1)]), []
    model.compile("sgd", "mse")
    model.fit(X, Y, **QUIET)
    raydist.fit(model, X, Y, **QUIET)
    assert (seen, int(model.optimizer.iterations)) == ([X.max()] * 2, 4)


def test_a_callback_that_clears_stop_training_ends_only_the_epoch():
    class Short(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = batch == 1

        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = False

    def program(fit):
        model, recorder = network(), Recorder()
        history = fit(
            model, X, Y, 5, 3, 0, [Short(), recorder], validation_split=0.2, shuffle=False
        )
        return model, history, recorder.events

    assert unchanged.compare(program, 0)["history"][0] == [0, 1, 2]


KINDS = np.arange(90) % 3
ANIMALS = pd.DataFrame(3 * np.eye(3)[KINDS], columns=[*"abc"]).assign(
    y=np.array(["ant", "bee", "cat"])[KINDS]
)


def fit_on(model, table, **options):
    rows = raydist.Input(table, label="y", batch_size=10, **options)
    raydist.fit(model, rows, verbose=0)
    return model.predict(np.eye(3) * 3, verbose=0).argmax(1).tolist()


def classifier():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    return model


def test_a_model_keeps_the_classes_and_columns_that_it_was_first_trained_with():
    model = classifier()
    assert fit_on(model, ANIMALS) == [0, 1, 2]
    assert fit_on(model, ANIMALS[KINDS > 0]) == [0, 1, 2]
    assert fit_on(model, ANIMALS[[*"ycab"]]) == [0, 1, 2]
    assert fit_on(model, ANIMALS, features=[*"bca"]) == [0, 1, 2]
    with pytest.raises(raydist.InputError, match=r"'bee' at index 0, but .* at 1"):
        fit_on(model, ANIMALS[KINDS > 0], classes=["bee", "cat"])
    renamed = ANIMALS.assign(y=np.array(["z", "y", "x"])[KINDS])
    with pytest.raises(raydist.InputError, match="not one of the classes"):
        fit_on(model, renamed)
    model.pop()
    model.add(keras.layers.Dense(3, "softmax"))
    model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy")
    assert fit_on(model, renamed) == [2, 1, 0]


def test_a_call_that_only_loads_gives_the_model_its_classes_too(tmp_path, monkeypatch):
    for _ in range(2):
        monkeypatch.setattr("raydist.fitting.earlier_calls._finished", {})
        rows = raydist.Input(ANIMALS, label="y", batch_size=10)
        raydist.fit(model := classifier(), rows, verbose=0, model_dir=tmp_path)
    assert fit_on(model, ANIMALS[KINDS > 0]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("own", "passed", "is_shuffled"),
    [(False, {}, False), (True, {}, True), *((not x, {"shuffle": x}, x) for x in (True, False))],
)
def test_shuffle_is_honoured_with_an_input(own, passed, is_shuffled):
    def note(batch, rng):
        seen[:] = batch["y"].ravel()
        return batch

    seen = []
    rows = raydist.Input({"x": X, "y": Y}, label="y", batch_size=23, shuffle=own, transform=note)
    raydist.fit(network(), rows, verbose=0, **passed)
    assert sorted(seen) == sorted(Y.ravel()) and (seen != list(Y.ravel())) == is_shuffled


def test_shuffle_is_refused_with_an_input_fn():
    rows = raydist.Input(lambda: tf.data.Dataset.from_tensors((X, Y)))
    with pytest.raises(raydist.ConfigError, match="Shuffle in its pipeline"):
        raydist.fit(network(), rows, shuffle=True)
