"""Which calls `distribute` sends to workers. Here those calls are noted, and then run in process."""

import concurrent.futures
import contextlib
import threading
from unittest.mock import Mock

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import unchanged
from fit_parts import X, Y, network
from shared_workers import scaling_of

import raydist
from raydist.fitting.routing import distribute, patches, sizes

TWO, THREE = scaling_of(2), scaling_of(3)


@pytest.fixture
def sent(monkeypatch):
    """The method and the worker count of each call that reaches raydist, which Keras then serves."""
    calls = []

    def call(block, name, model, arguments, *, on_workers):
        calls.append((name, block.scaling.num_workers if on_workers else 0))
        return getattr(keras.Model, name).__wrapped__(model, **arguments)

    monkeypatch.setattr(distribute._OpenBlock, "call", call)
    return calls


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(sizes, "SMALL_WORK", 0)


@pytest.fixture(scope="module")
def model():
    return network()


def methods():
    return [getattr(keras.Model, name) for name in patches.METHODS], dict(vars(keras.Model))


@pytest.mark.core
def test_keras_is_untouched_outside_the_block(model, sent, all_large):
    before = methods()
    with pytest.raises(ZeroDivisionError), raydist.distribute(TWO):
        kept = model.predict
        with raydist.distribute(THREE):
            model.predict(X, verbose=0)
        model.evaluate(X, Y, 4, 0)
        raise ZeroDivisionError
    assert methods() == before
    kept(X, verbose=0)
    assert sent == [("predict", 3), ("evaluate", 2)]


def test_a_block_holds_for_the_threads_that_start_in_it(model, sent, all_large):
    def in_own_block():
        with raydist.distribute(THREE):
            model.predict(X, verbose=0)

    with concurrent.futures.ThreadPoolExecutor(1) as older:
        older.submit(int).result()
        with raydist.distribute(TWO), concurrent.futures.ThreadPoolExecutor(1) as newer:
            older.submit(model.predict, X, verbose=0).result()
            assert sent == []
            older.submit(in_own_block).result()
            newer.submit(model.predict, X, verbose=0).result()
    assert sent == [("predict", 3), ("predict", 2)]


def test_the_calls_of_callbacks_and_data_stay_where_they_are(all_large, caplog, monkeypatch):
    model, teacher = network(), network()
    directly = Mock(wraps=distribute.overrides.directly)
    monkeypatch.setattr(distribute.overrides, "directly", directly)
    seen = []

    def probe(*_):
        seen.append(teacher.predict(X, verbose=0))

    def probe_in_thread(*_):
        thread = threading.Thread(target=probe)
        thread.start()
        thread.join()

    def batches():
        probe()
        yield X, Y

    callback = keras.callbacks.LambdaCallback(on_epoch_begin=probe, on_epoch_end=probe_in_thread)
    spec = tf.TensorSpec((None, 3)), tf.TensorSpec((None, 1))
    data = tf.data.Dataset.from_generator(batches, output_signature=spec)
    with raydist.distribute(TWO):
        raydist.fit(model, data, callbacks=[callback], verbose=0)
        assert len(list(data.prefetch(1))) == 1
    assert len(seen) >= 4
    assert not directly.called
    assert caplog.text.count("predict runs in this process where it is called during") == 1


def test_small_calls_are_keras_own_and_the_log_says_so_once(model, sent, caplog, monkeypatch):
    expected = model.predict(X[:1], verbose=0)
    with raydist.distribute(TWO):
        model.predict(((X,) for _ in range(3)), verbose=0)
        # The choice for a few rows takes no look at the layers.
        monkeypatch.setattr("raydist.engine.model.amounts.products_per_row", None)
        for _ in range(3):
            np.testing.assert_array_equal(model.predict(X[:1], verbose=0), expected)
        with pytest.raises(TypeError, match="unexpected keyword argument 'rows'"):
            model.predict(X, rows=1)
    assert sent == [("predict", 2)]
    assert caplog.messages == [
        "predict runs on workers",
        "predict runs in this process where it is too small to gain from workers",
    ]


def rows(count, *shape):
    return np.broadcast_to(np.float32(0), (count, *(shape or (3,))))


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 7


@pytest.mark.parametrize(
    ("method", "arguments", "is_small"),
    [
        ("fit", lambda: {"x": rows(1000), "epochs": 2}, True),
        ("fit", lambda: {"x": rows(1000), "epochs": 4}, False),
        ("fit", lambda: {"x": rows(1000), "epochs": 4, "initial_epoch": 3}, True),
        ("fit", lambda: {"x": rows(10**6), "steps_per_epoch": 5, "batch_size": 8}, True),
        ("fit", lambda: {"x": {"a": pd.Series(range(4000))}}, False),
        ("fit", lambda: {"x": tf.data.Dataset.range(640).batch(32)}, True),
        ("fit", lambda: {"x": tf.data.Dataset.range(640).batch(32).repeat()}, False),
        ("fit", lambda: {"x": iter([]), "steps_per_epoch": 3}, True),
        ("fit", lambda: {"x": iter([])}, False),
        ("fit", lambda: {"x": Batches(), "epochs": 3}, True),
        ("evaluate", lambda: {"x": [rows(10**4), rows(10**4)]}, True),
        ("evaluate", lambda: {"x": tf.zeros((10**5, 3))}, False),
        ("predict", lambda: {"x": ["a text"]}, True),
        ("predict", lambda: {"x": rows(10**9), "batch_size": 10**9}, False),
    ],
)
def test_the_size_of_a_call_follows_from_its_data(model, method, arguments, is_small):
    assert sizes.is_small(model, method, arguments()) == is_small


def test_the_size_of_a_call_follows_from_its_model():
    def is_small(count, shape, layer):
        model = keras.Sequential([keras.Input(shape), keras.Sequential([layer])])
        return sizes.is_small(model, "predict", {"x": rows(count, *shape)})

    assert is_small(500, (8, 8, 32), keras.layers.Conv2D(32, 3))
    assert not is_small(500, (128, 128, 32), keras.layers.Conv2D(32, 3))
    assert is_small(1, (4096, 4096, 32), keras.layers.Conv2D(32, 3))
    assert is_small(5000, (50, 50), keras.layers.Embedding(10**4, 8))


@pytest.mark.slow
def test_a_small_fit_keeps_checkpoints_and_honours_its_config(tmp_path):
    def program(**options):
        keras.utils.set_random_seed(0)
        model = network()
        with raydist.distribute(TWO, **options) if options else contextlib.nullcontext():
            return unchanged.outcome_of(model, model.fit(X, Y, 8, 2, 0))

    unchanged.assert_same(program(model_dir=tmp_path), program())
    assert list(tmp_path.glob("checkpoints/step-*6-*"))
    strict = raydist.Config(nonfinite="stop")
    with pytest.raises(raydist.NonFiniteError), raydist.distribute(TWO, config=strict):
        network().fit(X, Y * np.nan, verbose=0)


@pytest.mark.slow
def test_an_override_runs_once_and_an_input_is_taken():
    class Own(keras.Sequential):
        def fit(self, *args, **kwargs):
            calls.append("fit")
            return super().fit(*args, **kwargs)

    calls = []
    model = Own([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data = raydist.Input({"x": X, "y": Y}, label="y", batch_size=8)
    with raydist.distribute(None):
        model.fit(data, verbose=0)
        keras.Model.fit(model, data, verbose=0)
    assert (calls, int(model.optimizer.iterations)) == (["fit"], 6)


@pytest.mark.parametrize(
    ("scaling", "options", "message"),
    [
        (4, {}, "ScalingConfig"),
        (TWO, {"config": {}}, "raydist.Config"),
        (TWO, {"model_dir": ""}, "model_dir must be a path"),
        (TWO, {"checkpoints": raydist.Checkpoints(keep=1)}, "Give model_dir"),
        (None, {"recovery": raydist.Recovery(spares=1)}, "need workers"),
    ],
)
def test_bad_options_are_refused_at_the_start(scaling, options, message):
    with pytest.raises(raydist.ConfigError, match=message), raydist.distribute(scaling, **options):
        pytest.fail("the block has begun")
