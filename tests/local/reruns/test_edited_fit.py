"""A script of `fit` that is run again: as it was, it goes on, and edited, it never gets old work."""

import contextlib
import gzip
import logging
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import unchanged
from fit_parts import Crash, Recorder

import raydist
from raydist.fitting import earlier_calls

# Each case runs a script several times.
pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(100, 3)).astype("f4"), RNG.normal(size=(100, 1)).astype("f4")
LATE = np.concatenate([Y[:99], -Y[99:]])
EVERY_STEP = raydist.Checkpoints(every_steps=1)


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Calls `raydist.fit` on one `model_dir`, as a new run's first call unless it is a `later` one."""

    def call(model, *data, later=False, **options):
        if not later:
            monkeypatch.setattr(earlier_calls, "_finished", {})
        return raydist.fit(model, *data, model_dir=tmp_path / "job", **{"verbose": 0, **options})

    return call


def network(activation="tanh", loss="mse", optimizer=None, first=(), **options):
    layers = [*first, keras.layers.Dense(2, activation), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(optimizer or keras.optimizers.SGD(0.1), loss, **options)
    return model


def scaled_loss(factor):
    return lambda true, predicted: factor * (true - predicted) ** 2


class Scale(keras.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.calls = factor, 0

    def call(self, x):
        self.calls += 1
        return x * self.factor


def wired(join):
    rows = keras.Input((3,))
    model = keras.Model(rows, keras.layers.Dense(1)(join(rows, keras.layers.Dense(3)(rows))))
    model.compile("sgd", "mse")
    return model


def edited_code():
    class Scale(keras.Layer):
        factor = 2.0

        def call(self, x):
            return x + self.factor

    return network(first=[Scale()])


def halving(factor):
    return [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * factor)]


def with_variable(value):
    beta = tf.Variable(value, trainable=False)
    return network(loss=lambda true, predicted: (true - predicted) ** 2 + beta * predicted**2)


def frozen():
    model = network()
    model.layers[0].trainable = False
    return model


class Norm(keras.Layer):
    """It sets a `gamma` of its own, which is not that of `focal`."""

    def build(self, shape):
        self.gamma = self.add_weight(shape[-1:], "ones")

    def call(self, x):
        return x * self.gamma


def focal(gamma):
    return lambda true, predicted: abs(true - predicted) ** gamma


def sparing(name):
    optimizer = keras.optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_names=[name])
    return optimizer


SGD, Decay = keras.optimizers.SGD, keras.optimizers.schedules.ExponentialDecay
# By what the error must say: the model before and after the edit.
MODELS = {
    r"layers\[0\].activation was tanh and is now relu": (network, lambda: network("relu")),
    "loss was mse and is now mae": (network, lambda: network(loss="mae")),
    "learning_rate was 0.1 and is now 0.001": (network, lambda: network(optimizer=SGD(0.001))),
    "optimizer.clipnorm": (network, lambda: network(optimizer=SGD(0.1, clipnorm=1.0))),
    "optimizer was SGD and is now Adam": (network, lambda: network(optimizer="adam")),
    "decay_rate was 0.5 and is now 0.9": [
        lambda rate=rate: network(optimizer=SGD(Decay(0.1, 5, rate))) for rate in (0.5, 0.9)
    ],
    "loss.delta": [lambda d=d: network(loss=keras.losses.Huber(d)) for d in (1.0, 0.1)],
    "loss.factor was 1 and is now 2": [lambda f=f: network(loss=scaled_loss(f)) for f in (1, 2)],
    "factor was 2 and is now 3": [lambda f=f: network(first=[Scale(f)]) for f in (2.0, 3.0)],
    r"the code of model.layers\[0\].call": (lambda: network(first=[Scale(2.0)]), edited_code),
    "rate was 0.1 and is now 0.5": [
        lambda rate=rate: network(first=[keras.layers.Dropout(rate)]) for rate in (0.1, 0.5)
    ],
    "wiring": [lambda k=k: wired(lambda a, b: a + k * b) for k in (1.0, 0.5)],
    "beta was 0.0 and is now 0.5": [lambda v=v: with_variable(v) for v in (0.0, 0.5)],
    "trainable": (network, frozen),
    "loss.gamma was 2 and is now 4": [
        lambda g=g: network(loss=focal(g), first=[Norm()]) for g in (2, 4)
    ],
    "exclude_from_weight_decay": [
        lambda n=n: network(optimizer=sparing(n)) for n in ("bias", "kernel")
    ],
    "mean was 0 and is now 9": [
        lambda mean=mean: network(first=[keras.layers.Normalization(-1, mean, 1.0)])
        for mean in (0, 9)
    ],
}


@pytest.mark.parametrize("message", MODELS)
def test_another_model_loss_or_optimizer_is_refused_and_the_same_one_loaded(fit, message):
    before, after = MODELS[message]
    trained, edited, again = before(), after(), before()
    history = fit(trained, X[:8], Y[:8]).history
    untouched = edited.get_weights()
    with pytest.raises(raydist.CheckpointError, match=f"{message}.*another model_dir"):
        fit(edited, X[:8], Y[:8])
    unchanged.assert_same(edited.get_weights(), untouched, tolerance=0)
    assert fit(again, X[:8], Y[:8]).history == history
    unchanged.assert_same(again.get_weights(), trained.get_weights(), tolerance=0)


def pipeline(y=Y, batch_size=25, divisor=2.0):
    def augment(x, y):
        return x / divisor + tf.random.normal(tf.shape(x)), y

    return tf.data.Dataset.from_tensor_slices((X, y)).shuffle(100).map(augment).batch(batch_size)


def test_other_data_or_options_are_refused(fit):
    first = {"x": X, "y": Y, "batch_size": 25, "epochs": 2, "validation_data": (X, Y)}
    first["callbacks"] = halving(0.5)
    history = fit(network(), **first).history
    for message, edit in {
        "training data has other values": {"y": LATE},
        "training data had 100 rows and now has 99": {"x": X[:99], "y": Y[:99]},
        "has other values.*seed": {"sample_weight": np.arange(100.0)},
        "batch_size was 25 and is now 20": {"batch_size": 20},
        "shuffle was True and is now False": {"shuffle": False},
        "steps_per_epoch": {"steps_per_epoch": 2},
        "validation data has other values": {"validation_data": (X, LATE)},
        "validation_data was given": {"validation_data": None},
        "validation_freq was 1 and is now 2": {"validation_freq": 2},
        "epochs=1, and the job has got to epoch 2": {"epochs": 1},
        "factor was 0.5 and is now 0.1": {"callbacks": halving(0.1)},
    }.items():
        with pytest.raises(raydist.CheckpointError, match=message):
            fit(network(), **first | edit)
    # Rows that are shuffled anyway may be stored in any order, and in any container.
    same = {"x": pd.DataFrame(X[::-1]), "y": tf.constant(Y[::-1]), "callbacks": halving(0.5)}
    assert fit(network(), **first | same).history == history


def test_a_pipeline_is_compared_by_its_rows_and_stages_whatever_it_draws(fit, warnings_logged):
    history = fit(network(), pipeline()).history
    assert fit(network(), pipeline().prefetch(2)).history == history
    assert warnings_logged() == []
    for message, edited in {
        "has other values": pipeline(LATE),
        "batch_size of the pipeline's Batch was 25 and is now 20": pipeline(batch_size=20),
        "divisor was 2 and is now 4": pipeline(divisor=4.0),
        "Take": pipeline().take(2),
    }.items():
        with pytest.raises(raydist.CheckpointError, match=message):
            fit(network(), edited)


def test_what_an_unseeded_script_draws_for_itself_is_no_edit(fit, warnings_logged):
    def script():
        rng, bins = np.random.default_rng(), keras.layers.Discretization(num_bins=4)
        bins.adapt(tf.data.Dataset.from_tensor_slices(X).shuffle(100).batch(10))
        words = keras.initializers.Constant(rng.normal(size=(4, 2)))
        layers = [bins, keras.layers.Embedding(4, 2, words), keras.layers.Flatten()]
        model = keras.Sequential([*layers, keras.layers.Dense(1)])
        shift, logdir = tf.Variable(rng.normal(), dtype="float32"), f"logs/{rng.random()}"
        model.compile("sgd", lambda true, predicted: (true - predicted - shift) ** 2)
        schedule = keras.callbacks.LearningRateScheduler(lambda _, rate: logdir and rate)
        windows = keras.utils.timeseries_dataset_from_array(X, Y, 2, shuffle=True)
        return fit(model, windows, callbacks=[schedule]).history

    assert script() == script()
    assert warnings_logged() == []


def test_a_pipelines_own_state_and_an_order_that_counts_are_compared(fit):
    def script(words="abc", scale=1, ids=(0, 1), order=slice(None)):
        lookup, norm = keras.layers.StringLookup(vocabulary=[*words]), keras.layers.Normalization()
        norm.adapt(X * scale)
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([*"ab"], ids), 0)

        def prepare(x, word):
            return norm(x), lookup(word) + tf.cast(table[word], "int64")

        rows = tf.data.Dataset.from_tensor_slices((X[order], np.array(["a"] * 100)))
        return fit(network(), rows.take(50).shuffle(50).batch(50).map(prepare)).history

    assert script() == script()
    for message, edit in {
        "the vocabulary of": {"words": "cba"},
        "the scale of": {"scale": 100},
        "table has changed": {"ids": (1, 0)},
        "in another order": {"order": slice(None, None, -1)},
    }.items():
        with pytest.raises(raydist.CheckpointError, match=message):
            script(**edit)


def test_a_job_that_stopped_early_keeps_its_callbacks_findings(fit):
    def script(loss="mse"):
        stop = keras.callbacks.EarlyStopping("loss", patience=1, min_delta=9)
        fit(network(loss=loss), X, Y, epochs=9, callbacks=[stop])
        return stop.stopped_epoch, stop.best_epoch

    assert script() == script() == (1, 0)
    with pytest.raises(raydist.CheckpointError, match="leave out what stopped it early"):
        script("mae")


def test_an_earlier_initial_epoch_is_refused(fit):
    assert [fit(network(), X, Y, epochs=4, initial_epoch=at).epoch for at in (3, 4)] == [[3], [3]]
    with pytest.raises(raydist.CheckpointError, match="initial_epoch was 3 and is now 0"):
        fit(network(), X, Y, epochs=4)


def test_a_pipelines_files_are_compared_by_what_they_hold(fit, tmp_path, warnings_logged):
    def script(name, y):
        with gzip.GzipFile(path := tmp_path / name, "wb", mtime=len(name)) as file:
            np.savetxt(file, np.hstack([X, y]), "%+.4f", ",")
        lines = tf.data.TextLineDataset([str(path)], "GZIP").batch(50)
        table = lines.map(lambda text: tf.stack(tf.io.decode_csv(text, [0.0] * 4), 1))
        return fit(network(), table.map(lambda rows: (rows[:, :3], rows[:, 3:]))).history

    assert script("first.gz", Y) == script("written-again.gz", Y)
    assert warnings_logged() == []
    with pytest.raises(raydist.CheckpointError, match="has other values"):
        script("first.gz", LATE)


def test_the_log_says_that_a_generator_is_not_compared(fit, warnings_logged):
    def script():
        return fit(network(), ((X[:9], Y[:9]) for _ in range(9)), steps_per_epoch=2).history

    assert script() == script()
    (warning,) = warnings_logged()
    assert "training data can't be compared" in warning and "generator" in warning


@pytest.mark.parametrize("before", [0.1, Decay(0.1, 1, 1.0)], ids=["number", "schedule"])
def test_further_epochs_take_an_edited_rate_loss_and_variable(fit, warnings_logged, before):
    def model(rate, value, power):
        keras.utils.set_random_seed(1)
        beta = tf.Variable(value, trainable=False)
        return network(
            loss=lambda y, p: abs(y - p) ** power + beta * p**2, optimizer=SGD(rate, momentum=0.5)
        )

    options = {"batch_size": 50, "shuffle": False, "verbose": 0}
    fit(first := model(before, 0.0, 2), X, Y, **options)
    fit(ours := model(0.01, 0.5, 1), X, Y, epochs=2, **options)
    theirs = model(0.01, 0.5, 1)
    theirs.set_weights(first.get_weights())
    theirs.optimizer.build(theirs.trainable_weights)
    for slot, stored in zip(theirs.optimizer.momentums, first.optimizer.momentums, strict=True):
        slot.assign(stored)
    theirs.fit(X, Y, **options)
    unchanged.assert_same(ours.get_weights(), theirs.get_weights())
    (warning,) = warnings_logged()
    assert all(part in warning for part in ("from step 2", "learning_rate", "power was 2", "beta"))
    # The edited script is now the job's.
    fit(model(0.01, 0.5, 1), X, Y, epochs=2, **options)
    with pytest.raises(raydist.CheckpointError, match="power"):
        fit(model(0.01, 0.5, 2), X, Y, epochs=2, **options)


class WarmDown(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.first_rate = float(self.model.optimizer.learning_rate)

    def on_epoch_end(self, epoch, logs=None):
        now = float(self.model.optimizer.learning_rate)
        self.model.optimizer.learning_rate = now - self.first_rate / 4
        self.model.layers[0].factor = 2.0 + epoch


@pytest.mark.parametrize("is_same_model", [False, True], ids=["script", "notebook"])
def test_two_calls_with_a_callbacks_rate_go_on_as_if_unbroken(fit, warnings_logged, is_same_model):
    def script(fit, crash_at=None, model=None, later=({}, {"later": True})):
        keras.utils.set_random_seed(1)
        model = made[0] = model or network(first=[Scale(1.0)])
        options = {"batch_size": 50, "shuffle": False, "verbose": 0}
        fit(model, X, Y, epochs=3, callbacks=[WarmDown(), Crash(crash_at)], **options, **later[0])
        model.compile(model.optimizer, "mae")
        return unchanged.outcome_of(model, fit(model, X, -Y, **options, **later[1]))

    made = [None]
    expected = script(keras.Model.fit, later=({}, {}))
    with pytest.raises(ZeroDivisionError):
        script(lambda *args, **options: fit(*args, checkpoints=EVERY_STEP, **options), crash_at=4)
    unchanged.assert_same(script(fit, model=made[0] if is_same_model else None), expected)
    unchanged.assert_same(script(fit), expected)
    assert warnings_logged() == []


def test_a_later_call_is_refused_once_an_earlier_one_was_trained_anew(fit, tmp_path):
    def script(y):
        fit(model := network(), X, y, batch_size=50)
        fit(model, X, Y, batch_size=50, later=True)

    script(Y)
    shutil.rmtree(tmp_path / "job/checkpoints")
    with pytest.raises(raydist.CheckpointError, match=r"fit-2 .* another model"):
        script(-Y)


def counter():
    """After training on `np.eye(12)`, weight i counts the uses of row i."""
    model = keras.Sequential([keras.Input((12,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(SGD(1.0), lambda _, predicted: -keras.ops.sum(predicted))
    return model


@pytest.mark.parametrize(
    ("edit", "uses", "said"),
    [
        ({"batch_size": 4}, [2] * 6 + [1] * 6, "starts again"),
        ({"x": np.eye(12)[::-1]}, [1] * 12, "goes back to step 0"),
    ],
    ids=["size", "order"],
)
def test_an_epoch_whose_batches_have_changed_starts_again(fit, warnings_logged, edit, uses, said):
    first = {"x": np.eye(12), "y": np.zeros(12), "batch_size": 3, "shuffle": False}
    with pytest.raises(ZeroDivisionError):
        fit(counter(), callbacks=[Crash(3)], checkpoints=EVERY_STEP, **first)
    fit(model := counter(), callbacks=[recorder := Recorder()], **first | edit)
    assert model.get_weights()[0].ravel().tolist() == uses
    ends = [event[1] for event in recorder.events if event[0] == "on_train_batch_end"]
    assert ends == list(range(len(ends)))
    assert [said in each for each in warnings_logged()] == [True]


def test_other_metrics_change_no_weight_and_are_told_of(fit, warnings_logged):
    fit(network(), X, Y)
    assert list(fit(network(metrics=["mae"]), X, Y).history) == ["loss"]
    assert ["metrics have changed" in each for each in warnings_logged()] == [True]


def test_nothing_is_summed_up_before_a_new_jobs_first_step(fit, monkeypatch):
    from raydist.recipe import rows

    model, checksum, steps = network(), rows.checksum, []

    def noting(*args):
        steps.append(int(model.optimizer.iterations))
        return checksum(*args)

    monkeypatch.setattr(rows, "checksum", noting)
    fit(model, X, Y, validation_split=0.2)
    fit(model, raydist.Input({"x": X, "y": Y}, label="y", batch_size=50), later=True)
    assert len(steps) == 3 and steps[0] > 0 and steps[2] > 3


def test_without_a_model_dir_no_checkpoint_is_written(monkeypatch, caplog):
    from raydist.checkpoint import format, store

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(format, "write", full_disk)
    monkeypatch.setattr(store, "RETRY_SECS", ())

    def program(fit):
        model, odd = network(), keras.callbacks.Callback()
        odd.on_epoch_end = lambda *_: setattr(odd, "rows", iter(X))
        with contextlib.suppress(ZeroDivisionError):
            fit(model, X, Y, 50, epochs=2, verbose=0, shuffle=False, callbacks=[Crash(3)])
        return model, fit(model, X, Y, 50, epochs=2, verbose=0, shuffle=False, callbacks=[odd])

    unchanged.compare(program, 0)
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []
