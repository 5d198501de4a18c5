"""`raydist.evaluate` and `raydist.predict` give what Keras's own methods give."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from models import keras
from shared_workers import scaling_of

import raydist
from raydist.engine.step import tracing

layers = keras.layers
RNG = np.random.default_rng(0)
X = RNG.normal(size=(41, 5)).astype("float32")
Y = RNG.integers(3, size=41)
HERE = pytest.param(0, marks=pytest.mark.local)


def classifier(*middle):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([layers.Dense(8, "tanh"), *middle, layers.Dense(3, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", weighted_metrics=["accuracy"])
    model.build((None, 5))
    return model


def assert_same(found, expected):
    tf.nest.assert_same_structure(found, expected)
    for ours, theirs in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        assert type(ours) is type(theirs)
        if isinstance(ours, tf.SparseTensor):
            ours, theirs = map(tf.sparse.to_dense, (ours, theirs))
        if isinstance(ours, tf.RaggedTensor):
            assert_same(ours.row_splits.numpy(), theirs.row_splits.numpy())
            ours, theirs = ours.flat_values, theirs.flat_values
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype == object:
            assert ours.tolist() == theirs.tolist()
        else:
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.core
@pytest.mark.parametrize("workers", [HERE, 2])
def test_scores_and_predictions_are_those_of_keras(make_trainer, monkeypatch, workers):
    """The last batch has one row, so a worker has none. Later calls trace nothing."""
    model, scaling = classifier(layers.BatchNormalization()), scaling_of(workers)
    traces, trace = [], tracing.Tracer.__call__
    monkeypatch.setattr(tracing.Tracer, "__call__", lambda *args: traces.append(1) or trace(*args))
    for name, arguments in [
        ("evaluate", {"y": Y, "sample_weight": X[:, 0] ** 2}),
        ("predict", {}),
    ]:
        for _ in range(2):
            model.set_weights([each * 1.5 for each in model.get_weights()])
            options = {"batch_size": 8, "verbose": 0, **arguments}
            found = getattr(raydist, name)(model, X, **options, scaling=scaling)
            left = model.get_metrics_result()
            assert_same(found, getattr(model, name)(X, **options))
            assert_same(left, model.get_metrics_result())
    assert len(traces) == (2 if workers else 4)


class Everything(keras.Model):
    """Returns what depends on the whole batch, and all kinds of tensors."""

    def __init__(self):
        super().__init__()
        self.dense, self.drop = layers.Dense(4), layers.Dropout(0.5, seed=1)
        self.seen = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.seen.assign_add(tf.cast(tf.shape(x)[0], "float32"))
        hidden = self.drop(self.dense(x), training=True)
        return {
            "centred": hidden - tf.reduce_mean(hidden, 0),
            "noisy": hidden + tf.random.uniform(tf.shape(hidden), seed=2),
            "pairs": hidden @ tf.transpose(hidden),
            "of_batch": tf.reduce_sum(hidden),
            "text": tf.strings.as_string(tf.argmax(x, 1)),
            "ragged": tf.ragged.boolean_mask(x, x > 0),
            "sparse": tf.sparse.from_dense(tf.nn.relu(x)),
        }


@pytest.mark.parametrize("workers", [3])
def test_predictions_may_be_anything_that_keras_returns(make_trainer, workers):
    def predictions(predict):
        keras.utils.set_random_seed(0)
        model = Everything()
        model(X[:1])
        found = [predict(model, X[:18], 8, 0) for _ in range(2)]
        tf.random.set_seed(0)
        return found, predict(model, X[:18], 8, 0), model.get_weights()

    on_workers = predictions(lambda *args: raydist.predict(*args, scaling=scaling_of(workers)))
    assert_same(on_workers, predictions(keras.Model.predict))


class Recorder(keras.callbacks.Callback):
    """Notes every event, halves a weight after the second batch, and stops after the fourth."""

    def __init__(self, kind):
        self.events = []
        for event in ("begin", "batch_begin", "batch_end", "end"):
            setattr(self, f"on_{kind}_{event}", self._noting(event))

    def _noting(self, event):
        def note(*args, logs=None):
            batch = [each for each in args if isinstance(each, int)]
            logs = next((each for each in args if isinstance(each, dict)), logs) or {}
            self.events.append((event, *batch, {k: np.asarray(x) for k, x in logs.items()}))
            if (event, batch) == ("batch_end", [1]):
                self.model.weights[0].assign(self.model.weights[0] / 2)
            if (event, batch) == ("batch_end", [3]):
                self.model.stop_evaluating = self.model.stop_predicting = True

        return note


@pytest.mark.parametrize("workers", [HERE, 2])
@pytest.mark.parametrize(("name", "kind"), [("evaluate", "test"), ("predict", "predict")])
def test_callbacks_get_the_events_of_keras(make_trainer, workers, name, kind):
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    ours, theirs = Recorder(kind), Recorder(kind)
    call = getattr(raydist, name)
    found = call(classifier(), data, verbose=0, callbacks=[ours], scaling=scaling_of(workers))
    assert_same(found, getattr(classifier(), name)(data, verbose=0, callbacks=[theirs]))
    assert [each[:-1] for each in ours.events] == [each[:-1] for each in theirs.events]
    for (*_, logs), (*_, expected) in zip(ours.events, theirs.events, strict=True):
        assert list(logs) == list(expected)
        for key in logs:
            np.testing.assert_allclose(logs[key], expected[key], atol=1e-5)


@pytest.mark.local
def test_a_loaded_an_unbuilt_and_an_eager_model_are_taken(tmp_path, capsys):
    classifier().save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    rows = raydist.Input({"x": X, "y": Y}, label="y", batch_size=8)
    scores = raydist.evaluate(loaded, rows, steps=3, return_dict=True)
    assert "3/3" in capsys.readouterr().out
    assert_same(scores, loaded.evaluate(X, Y, 8, steps=3, return_dict=True))
    unbuilt = keras.Sequential([layers.Dense(2)])
    assert_same(raydist.predict(unbuilt, X, steps=1), unbuilt.predict(X, steps=1))
    loaded.compile(loss="sparse_categorical_crossentropy", run_eagerly=True)
    assert_same(raydist.predict(loaded, X), loaded.predict(X))
    assert_same(raydist.evaluate(loaded, X, Y), loaded.evaluate(X, Y))


@pytest.mark.local
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, rows: raydist.predict(model, X, keep="x"), "needs an Input"),
        (lambda model, rows: raydist.predict(model, rows, steps=2), "steps can't be used"),
        (lambda model, rows: raydist.evaluate(model, rows, Y), "y can't be used"),
        (lambda model, rows: raydist.evaluate(keras.Sequential(), X, Y), "not compiled"),
    ],
)
def test_what_cannot_be_honoured_is_refused(call, message):
    with pytest.raises(raydist.RaydistError, match=message):
        call(classifier(), raydist.Input({"x": X}, batch_size=8))


def test_an_input_is_predicted_lazily_into_parquet(make_trainer, tmp_path, capfd):
    model, scaling = classifier(), scaling_of(2)
    x = RNG.normal(size=(300, 5)).astype("float32")
    (tmp_path / "in").mkdir()
    for at in range(0, 300, 100):
        columns = {"x": list(x[at : at + 100]), "id": np.arange(at, at + 100)}
        pq.write_table(pa.table(columns), tmp_path / f"in/{at:03d}.parquet")
    rows = raydist.Input(tmp_path / "in", features="x", batch_size=3)
    expected = model.predict(x, verbose=0)
    predictions = raydist.predict(model, rows, keep="id", scaling=scaling)
    raydist.fit(model, X, Y, verbose=0, scaling=scaling)
    predictions.write_parquet(tmp_path / "out")
    found = pq.read_table(tmp_path / "out")
    assert found["id"].to_pylist() == list(range(300))
    np.testing.assert_allclose(np.stack(found["prediction"].to_pylist()), expected, atol=1e-6)
    said = capfd.readouterr().err
    assert said.count("300/300") == 1
    assert "Execution plan" not in said


def test_a_kept_column_need_not_be_one_that_a_model_could_take(make_trainer):
    inputs = {name: keras.Input((1,)) for name in "ab"}
    model = keras.Model(inputs, inputs["a"] - inputs["b"])
    days = np.arange(2).astype("datetime64[D]")
    rows = raydist.Input(pa.table({"day": days, "b": [1.0, 2.0], "a": [5.0, 9.0]}), batch_size=2)
    found = raydist.predict(model, rows, keep="day", scaling=scaling_of(2)).take_all()
    assert [(row["day"].day, *row["prediction"]) for row in found] == [(1, 4), (2, 7)]


@pytest.mark.parametrize("workers", [2])
def test_a_later_fit_of_the_same_model_sees_what_has_changed(make_trainer, monkeypatch, workers):
    """It needs no new trace for other values, but does for another `compile`."""
    traces, trace = [], tracing.Tracer.__call__
    monkeypatch.setattr(tracing.Tracer, "__call__", lambda *args: traces.append(1) or trace(*args))

    def train(fit):
        model = classifier(layers.Dropout(0.2))
        options = {"batch_size": 8, "verbose": 0, "shuffle": False, "validation_data": (X, Y)}
        losses = [fit(model, X, Y, **options).history]
        model.optimizer.learning_rate = 0.02
        model.weights[0].assign(model.weights[0] / 2)
        losses.append(fit(model, X, Y, **options).history)
        model.layers[0].trainable = False
        model.compile("sgd", "sparse_categorical_crossentropy")
        losses.append(fit(model, X, Y, **options).history)
        return losses, model.get_weights()

    found = train(lambda *args, **options: raydist.fit(*args, **options, scaling=scaling_of(2)))
    assert_same(found, train(keras.Model.fit))
    assert len(traces) == 4
