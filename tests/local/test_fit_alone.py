"""`fit` with no workers, what it refuses, and the copy of a model that workers would get."""

import functools
import pickle
import tempfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import unchanged
from fit_parts import Crash, Freeze, Recorder, X, Y, network, noisy

import raydist
from raydist.data.schema import Nesting
from raydist.engine.inputs.batches import ElementReader
from raydist.engine.live import LiveModel
from raydist.fitting import earlier_calls, resident
from raydist.messages import ModelFactory

ROWS = raydist.Input({"x": X, "y": Y}, label="y", batch_size=5)


@pytest.mark.slow
def test_backup_and_restore_goes_on_after_a_crash_and_nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def program(fit):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        with pytest.raises(ZeroDivisionError):
            fit(network(), X, Y, 12, 3, 0, [backup, Crash(3)])
        model = network()
        return model, fit(model, X, Y, 12, 3, 0, [backup])

    assert unchanged.compare(program, 0)["history"][0] == [1, 2]
    assert [
        path
        for path in tmp_path.iterdir()
        if "autograph" not in path.name and "pycache" not in path.name
    ] == []


@pytest.mark.parametrize("options", [{}, {"config": raydist.Config(seed=1)}], ids=["plain", "seed"])
def test_terminate_on_nan_ends_the_epoch_as_in_keras(options):
    def program(fit):
        model, recorder, labels = (
            network(),
            Recorder(),
            np.where(np.arange(23)[:, None] == 7, np.nan, Y),
        )
        callbacks = [keras.callbacks.TerminateOnNaN(), recorder]
        history = fit(model, X, labels, 5, 3, 0, callbacks, validation_split=0.2, shuffle=False)
        return model, history, [recorder.events, model.stop_training]

    assert unchanged.compare(program, 0, equal_nan=True, **options)["observed"][1] is True


def test_no_epochs_are_only_a_beginning_and_an_end():
    def program(fit):
        model, recorder = network(), Recorder()
        return (
            model,
            fit(model, X, Y, epochs=2, initial_epoch=2, callbacks=[recorder]),
            recorder.events,
        )

    unchanged.compare(program, 0)


@pytest.mark.parametrize("kinds", [(), (keras.callbacks.ProgbarLogger,)], ids=["default", "given"])
def test_one_progress_bar(capsys, kinds):
    raydist.fit(network(), X, Y, 5, epochs=2, verbose=2, callbacks=[kind() for kind in kinds])
    out, err = capsys.readouterr()
    assert [line.split(" - ")[0] for line in out.splitlines()] == [
        "Epoch 1/2",
        "5/5",
        "Epoch 2/2",
        "5/5",
    ]
    assert "step" not in err


class Scaled(keras.layers.Dense):
    factor = 1.0

    def call(self, x):
        return self.factor * super().call(x)


class Timed(keras.callbacks.Callback):
    """It makes what no checkpoint holds, and sets what only the first trace sees."""

    def on_train_begin(self, logs=None):
        self.batches = {}

    def on_epoch_begin(self, epoch, logs=None):
        self.seen, self.model.layers[0].factor = set(), 0.25 + epoch

    def on_train_batch_end(self, batch, logs=None):
        self.seen.add(batch)
        self.batches[batch] = self.batches.get(batch, 0) + 1


def test_a_script_that_goes_on_mid_epoch_has_what_its_callbacks_made(tmp_path, monkeypatch):
    def program(fit, crash_at=None):
        monkeypatch.setattr(earlier_calls, "_finished", {})
        keras.utils.set_random_seed(3)
        model, timed = keras.Sequential([Scaled(1)]), Timed()
        model.compile("sgd", "mse")
        return model, fit(model, X[:20], Y[:20], 5, 2, 0, [Crash(crash_at), timed]), timed.batches

    options = {"model_dir": tmp_path, "checkpoints": raydist.Checkpoints(every_steps=1)}
    with pytest.raises(ZeroDivisionError):
        program(functools.partial(raydist.fit, **options), crash_at=7)
    unchanged.compare(program, 0, **options)


def test_a_trainers_callbacks_get_the_last_scores_at_an_epochs_end(tmp_path):
    history = keras.callbacks.History()
    hooks = [raydist.hooks.KerasCallbacks([history])]
    raydist.Trainer(network, tmp_path).train_and_evaluate(
        ROWS, ROWS, every_steps=3, epochs=2, hooks=hooks
    )
    assert len(history.history["val_loss"]) == 2


def test_a_trainer_scores_each_of_several_inputs(tmp_path):
    valid = {"same": ROWS, "turned": raydist.Input({"x": X, "y": -Y}, label="y", batch_size=9)}
    trainer = raydist.Trainer(network, tmp_path)
    metrics = trainer.train_and_evaluate(ROWS, valid, epochs=1).metrics
    model = trainer.load_model()
    for name, y in (("same", Y), ("turned", -Y)):
        scores = [metrics[f"val_{name}_loss"], metrics[f"val_{name}_mae"]]
        assert scores == pytest.approx(model.evaluate(X, y, verbose=0), abs=1e-5)
    with pytest.raises(raydist.CheckpointError, match="job of a Trainer"):
        raydist.fit(network(), X, Y, model_dir=tmp_path)


def of_another_strategy():
    with tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:0").scope():
        return network()


@pytest.mark.parametrize(
    ("model_fn", "arguments", "message"),
    [
        (lambda: network, {}, "a Keras model; got a builtins.function"),
        (keras.Sequential, {}, "is not compiled"),
        (of_another_strategy, {}, "Leave out the strategy's scope"),
        (network, {"checkpoints": raydist.Checkpoints(keep=1)}, "Give model_dir"),
        (network, {"x": ROWS}, "y can't be used with an Input"),
        (network, {"x": ROWS, "y": None, "validation_split": 0.1}, "validation_data=Input"),
    ],
)
def test_refusals(model_fn, arguments, message):
    with pytest.raises(raydist.RaydistError, match=message):
        raydist.fit(model_fn(), **{"x": X, "y": Y, "verbose": 0, **arguments})


def test_another_back_end_is_refused(monkeypatch):
    model = network()
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(raydist.ModelError, match="KERAS_BACKEND=tensorflow"):
        raydist.fit(model, X, Y)


def test_an_eager_model_trains_in_this_process_and_the_log_says_so(warnings_logged):
    def program(fit):
        model = noisy()
        model.compile("sgd", "mse", run_eagerly=True)
        return model, fit(model, X, Y, 12, verbose=0, shuffle=False)

    unchanged.compare(program, 2)
    assert ["it runs in this process" in each for each in warnings_logged()] == [True]


@pytest.mark.slow
def test_a_job_that_goes_on_has_the_step_that_a_callback_had_traced(tmp_path, monkeypatch):
    def program(fit, crash_at=None):
        monkeypatch.setattr(earlier_calls, "_finished", {})
        keras.utils.set_random_seed(3)
        model, callbacks = noisy(), [Freeze(), Crash(crash_at)]
        return model, fit(model, X[:16], Y[:16], 8, 3, 0, callbacks, shuffle=False)

    unbroken = unchanged.compare(program, 0)
    saving = {"model_dir": tmp_path, "checkpoints": raydist.Checkpoints(every_steps=1)}
    with pytest.raises(ZeroDivisionError):
        program(fit := functools.partial(raydist.fit, **saving), crash_at=6)
    unchanged.assert_same(unchanged.outcome_of(*program(fit)), unbroken, tolerance=0)


def sent(model, element, accelerator):
    """Returns what workers would get: their `model_fn`, and the first step."""
    live = LiveModel(model)
    live.build(element, validates=False)
    source = live.source(lambda _: (0, {}), accelerator, resident.serialize)
    spec = tf.data.Dataset.from_tensor_slices(element).batch(5).element_spec
    reader = ElementReader(Nesting(("rows", "rows"), "", spec))
    return source.model_fn, source.begin(ModelFactory(live, raydist.Config()), 2, reader)


@pytest.mark.parametrize("accelerator", ["CPU", "GPU"])
def test_the_step_is_traced_for_the_workers_devices(accelerator):
    layers = keras.layers.LSTM(2), keras.layers.Dense(1)
    model = keras.Sequential([keras.Input((3, 1)), *layers])
    model.compile("sgd", "mse")
    model_fn, delivery = pickle.loads(pickle.dumps(sent(model, (X[..., None], Y), accelerator)))
    ops = {node.op for node in delivery.program(model_fn().shared).graph.walk()}
    assert ("CudnnRNNV3" in ops, "While" in ops) == (accelerator == "GPU", accelerator == "CPU")


TOKEN = "hf_" + "q1W2e3R4" * 4


def rate():
    return 0.1 * bool(TOKEN)


def test_workers_get_no_layer_no_secret_and_no_whole_sharded_table():
    table = raydist.layers.ShardedEmbedding(1_000_000, 4)
    noted = keras.layers.Lambda(lambda x: x[:, 0], output_shape=(4,))
    noted.note = "a layer's own".upper()
    model = keras.Sequential([keras.Input((3,), dtype="int32"), table, noted])
    model.compile(keras.optimizers.Adam(rate), "mse")
    pickled = pickle.dumps(sent(model, (np.int32(X > 0), Y), "CPU"))
    assert TOKEN.encode() not in pickled
    # The table has 16 MB. The rest is mostly the source of the tests' modules.
    assert len(pickled) < 4_000_000
    assert noted.note.encode() not in pickled
