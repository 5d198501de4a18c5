"""Layers that were adapted outside `model_fn` can be sent, trained with, resumed and exported."""

import adapt_cases as cases
import numpy as np
import pytest
import tensorflow as tf
from adapt_cases import adapted, layers, state
from models import keras

import raydist
from raydist import serialization

DATA = cases.rows()
TRAIN = raydist.Input(DATA, label="y", batch_size=200)


def sent(value):
    return serialization.serialize(value, "It").open()


@pytest.mark.core
def test_a_layer_is_sent_with_all_its_state():
    odd = {"x": [b"\xff", b"two\nlines", b"", b"a\x00"]}
    text = layers.TextVectorization(standardize=lambda x: tf.strings.upper(x), output_mode="tf_idf")
    given = [adapted(layers.StringLookup(), odd), adapted(text, DATA, features="text")]
    copies = sent(lambda: given)()
    assert list(map(state, copies)) == list(map(state, given))
    np.testing.assert_array_equal(copies[1](DATA["text"]), text(DATA["text"]))


@pytest.mark.parametrize("is_sent", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_feature_space_in_params_trains_resumes_and_exports(tmp_path, is_sent):
    for epochs in (1, 2):
        space = adapted(cases.space(), DATA)
        params = sent(space) if is_sent else space
        trainer = raydist.Trainer(cases.on_space, tmp_path, params=params)
        trainer.train(TRAIN, epochs=epochs)
    theirs = cases.trained_by_keras(cases.on_space(space), DATA, 2)
    some = {name: tf.constant(DATA[name][:9]) for name in space.features}
    expected = theirs({name: each[:, None] for name, each in some.items()})
    before = serialization.checksum(params)
    trainer.export(tmp_path / "export")
    assert serialization.checksum(params) == before
    serve = tf.saved_model.load(tmp_path / "export").signatures["serving_default"]
    np.testing.assert_allclose(*serve(**some).values(), expected, atol=1e-5)
    trainer.export(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(
        loaded({k: x[:, None] for k, x in some.items()}), expected, atol=1e-5
    )


def trainer_with(layer, folder):
    def model_fn():
        kind = "string" if hasattr(layer, "get_vocabulary") else "float32"
        inputs = keras.Input((1,), dtype=kind)
        # It has the name that Keras gives the first Normalization of a process.
        features = layers.Normalization(axis=None, mean=0, variance=1)(layer(inputs))
        model = keras.Model(inputs, layers.Dense(1)(features))
        model.compile("sgd", "mse")
        return model

    return raydist.Trainer(model_fn, folder)


CHANGES = {
    "mean": (lambda: layers.Normalization(name="normalization"), [1.0, 2, 4], [1.0, 2, 5]),
    "bins": (lambda: layers.Discretization(num_bins=2, output_mode="one_hot"), [1.0, 2], [3.0, 4]),
    "vocabulary": (lambda: layers.StringLookup(output_mode="one_hot"), [b"\xff"], [b"\xfe"]),
    "tf-idf": (lambda: layers.TextVectorization(output_mode="tf_idf"), ["a a"], ["a", "a"]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_state_is_noticed_on_a_rerun(tmp_path, change):
    make, first, other = CHANGES[change]
    train = raydist.Input({"x": first, "y": np.ones(len(first))}, label="y", batch_size=4)
    for _ in range(2):
        assert (
            trainer_with(adapted(make(), {"x": first}), tmp_path).train(train, epochs=1).step == 1
        )
    changed = trainer_with(adapted(make(), {"x": other}), tmp_path)
    with pytest.raises(raydist.CheckpointError, match=r"adapted .* has changed|vocabulary of"):
        changed.train(train, epochs=1)
    if change == "mean":
        changed.train(train, epochs=2)
        np.testing.assert_allclose(changed.load_model().get_weights()[0], np.mean(first))
    else:
        with pytest.raises(raydist.CheckpointError, match="vocabulary of"):
            changed.evaluate(train)


@pytest.mark.slow
def test_callbacks_get_a_model_with_the_same_layer(tmp_path):
    layer = adapted(layers.Normalization(), DATA, features="age")
    before, outputs = state(layer), []

    class Predicting(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            outputs.append(self.model.get_weights()[0])

    train = raydist.Input(DATA, features="age", label="y", batch_size=200)
    hooks = [raydist.hooks.KerasCallbacks([Predicting()])]
    trainer_with(layer, tmp_path).train(train, epochs=2, hooks=hooks)
    assert state(layer) == before
    np.testing.assert_array_equal(outputs, [before[0][0]] * 2)
