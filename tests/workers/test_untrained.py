"""A Trainer uses its warm start with no step taken, and then trains as if it had not."""

import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
from linear import X, Y, rows
from test_warm_start import CASE, still, write_source

import raydist

KINDS = ["model_dir", "checkpoint", "a.keras", "a.weights.h5", "tensorflow"]


def served(path, **columns):
    saved = tf.saved_model.load(path)
    tensors = {name: tf.constant(each) for name, each in columns.items()}
    return saved.signatures["serving_default"](**tensors)["prediction"].numpy()


def predicted(trainer, data):
    return np.stack([row["prediction"] for row in trainer.predict(data).take_all()])


@pytest.mark.local
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_source_is_scored_and_exported(make_trainer, tmp_path, warnings_logged, kind):
    source, weights = write_source(kind, make_trainer, tmp_path / "source")
    reference = oracle.build(still)
    reference.set_weights(weights)
    x, y = CASE.columns()["x"], CASE.columns()["value"]
    trainer = make_trainer(still, warm_start=source)
    loss = reference.evaluate(x, y, verbose=0)
    assert trainer.evaluate(CASE.input()) == oracle.close({"loss": loss, "step": 0, "rows": len(x)})
    oracle.assert_weights(trainer.variables(), weights, atol=0)
    oracle.assert_weights(trainer.load_model().get_weights(), weights, atol=0)
    trainer.export(tmp_path / "a.keras")
    oracle.assert_weights(keras.saving.load_model(tmp_path / "a.keras").get_weights(), weights, 0)
    trainer.export(tmp_path / "saved")
    name = "x" if kind in KINDS[:2] else "inputs"
    np.testing.assert_allclose(served(tmp_path / "saved", **{name: x}), reference(x), atol=1e-6)
    assert not (tmp_path / "job").exists()
    assert warnings_logged() == []


def classifier():
    layers = [keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential(layers)
    optimizer = keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5)
    model.compile(optimizer, "sparse_categorical_crossentropy")
    return model


@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.local), 2])
def test_a_source_job_gives_its_columns_and_classes_and_training_is_unchanged(
    make_trainer, tmp_path, workers
):
    labels = np.array(["cat", "dog", "emu", "emu"] * 8)
    columns = {"b": X[:, 0], "a": X[:, 1], "y": labels}
    train = raydist.Input(columns, label="y", batch_size=8, defaults={"a": 7}, shuffle=True)
    first = make_trainer(classifier, name="first")
    first.train(train, steps=3)
    # The columns come in another order, and the first class is missing.
    others = {name: columns[name][labels != "cat"] for name in "aby"}
    test = raydist.Input(others, label="y", batch_size=8)
    trainer = make_trainer(classifier, workers, warm_start=tmp_path / "first")
    assert trainer.evaluate(test) == oracle.close(first.evaluate(test) | {"step": 0})
    if workers:
        wanted = first.load_model()(np.stack([others["b"], others["a"]], 1))
        np.testing.assert_allclose(predicted(trainer, test), wanted, atol=1e-6)
    else:
        trainer.export(tmp_path / "saved")
        wanted = first.load_model()(np.float32([[1, 7]]))
        np.testing.assert_allclose(served(tmp_path / "saved", a=[np.nan], b=[1.0]), wanted, 1e-6)
    assert not (tmp_path / "job").exists()
    result = trainer.train(train, steps=3)
    assert trainer.evaluate(test)["step"] == 3
    direct = make_trainer(classifier, workers, name="direct", warm_start=tmp_path / "first")
    assert direct.train(train, steps=3).history == result.history
    oracle.assert_same_bits(trainer.variables(), direct.variables())


class Unbuilt(keras.Model):
    def __init__(self):
        super().__init__()
        self.head = keras.layers.Dense(1, name="head")

    def call(self, x):
        return self.head(x)

    def train_step(self, data):
        _, _ = data
        return super().train_step(data)


def test_a_model_with_no_inputs_is_built_on_the_rows_to_predict(make_trainer, tmp_path):
    """It is not even compiled."""
    reference = oracle.build(Unbuilt, seed=9)
    wanted = reference(X)
    reference.save_weights(source := tmp_path / "a.weights.h5")
    trainer = make_trainer(lambda: Unbuilt(), warm_start=source)
    found = predicted(trainer, raydist.Input({"x": X}, batch_size=8))
    np.testing.assert_allclose(found, wanted, atol=1e-6)
    with pytest.raises(raydist.ModelError, match=r"Give it a keras\.Input"):
        trainer.export(tmp_path / "saved")


@pytest.mark.local
def test_a_new_model_starts_as_its_training_would_and_takes_its_own_inputs(make_trainer, tmp_path):
    def with_head(*names):
        given = [keras.Input((1,), name=name) for name in names]
        hidden = keras.layers.Dense(3, name="hidden")(keras.layers.Concatenate()(given))
        head = keras.layers.Dense(1, name=f"head_{names[0]}")
        model = keras.Model(given, head(hidden))
        model.compile(keras.optimizers.SGD(0.0), "mse")
        scaffold = raydist.Scaffold(init_fn=lambda: head.bias.assign([5.0]))
        return raydist.ModelSpec(model, scaffold=scaffold)

    def data(*names):
        columns = dict(zip(names, X.T, strict=False))
        return raydist.Input(columns | {"y": Y}, features=names, label="y", batch_size=8)

    first = make_trainer(lambda: with_head("a", "b"), name="first", config=raydist.Config(seed=9))
    first.train(data("a", "b"), steps=1)
    trainer = make_trainer(lambda: with_head("c", "d"), warm_start=tmp_path / "first")
    before, scores = trainer.variables(), trainer.evaluate(data("c", "d"))
    trainer.export(tmp_path / "saved")
    trainer.train(data("c", "d"), steps=1)
    oracle.assert_same_bits(before, trainer.variables())
    assert scores == trainer.evaluate(data("c", "d")) | {"step": 0}
    wanted = trainer.load_model()([X[:, :1], X[:, 1:2]])
    np.testing.assert_allclose(served(tmp_path / "saved", c=X[:, 0], d=X[:, 1]), wanted, atol=1e-6)

    def stacked():
        return keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, name="hidden")])

    other = make_trainer(stacked, name="stacked", warm_start=tmp_path / "first")
    other.export(tmp_path / "stacked_export")
    found = served(tmp_path / "stacked_export", a=X[:, 0], b=X[:, 1])
    np.testing.assert_allclose(found, other.load_model()(X[:, :2]), atol=1e-6)
    with pytest.raises(raydist.CheckpointError, match="has no checkpoint"):
        make_trainer(still, name="new", warm_start=tmp_path / "first").evaluate(
            rows(), checkpoint=1
        )
