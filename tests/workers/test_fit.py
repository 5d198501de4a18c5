"""`fit` on workers: its data, its callbacks, and a script that is run again."""

import collections
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
import unchanged
from fit_parts import Crash, Cycle, Recorder, X, Y, network
from shared_workers import scaling_of

import raydist
from raydist.driver import executor
from raydist.fitting import earlier_calls


def unknown_length(rows=slice(None)):
    return tf.data.Dataset.from_tensor_slices((X[rows], Y[rows])).filter(lambda *_: True).batch(5)


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_callbacks_get_the_calls_of_keras(make_trainer, steps_per_execution):
    def program(fit):
        model, recorder = network(steps_per_execution=steps_per_execution), Recorder()
        data = unknown_length().shuffle(5)
        options = {"validation_data": unknown_length(slice(12)), "validation_freq": [2, 4]}
        history = fit(
            model,
            data,
            initial_epoch=1,
            epochs=4,
            callbacks=[Cycle(), recorder],
            verbose=0,
            **options,
        )
        return model, history, recorder.events

    unchanged.compare(program, 2)


class Mixed(keras.Model):
    def __init__(self):
        super().__init__()
        self.words, self.head = keras.layers.Embedding(5, 2), keras.layers.Dense(1)

    def call(self, inputs):
        assert inputs["absent"] is None
        words = tf.reduce_sum(tf.ragged.map_flat_values(self.words, inputs["words"]), axis=1)
        joined = tf.concat([words, tf.sparse.to_dense(inputs["counts"])], 1)
        return self.head(tf.reshape(joined, [-1, 5]))


def test_ragged_sparse_and_absent_inputs(make_trainer):
    words = tf.ragged.constant([[row % 5] * (row % 3) for row in range(len(X))], tf.int32)
    inputs = {"words": words, "counts": tf.sparse.from_dense(X * (X > 0)), "absent": None}

    def program(fit):
        model = Mixed()
        model.compile("sgd", "mse")
        return model, fit(model, inputs, Y, batch_size=11, verbose=0)

    unchanged.compare(program, 2)


def test_inputs_and_hooks(make_trainer, tmp_path):
    train, valid = (raydist.Input({"x": X, "y": y}, label="y", batch_size=5) for y in (Y, -Y))
    export = raydist.hooks.Every(
        lambda context: context.export(tmp_path / "m.keras"), every_steps=3
    )

    def program(fit):
        model = network(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))
        options = {"epochs": 2, "verbose": 0, "validation_steps": 2}
        if fit is keras.Model.fit:
            return model, fit(model, X, Y, 5, shuffle=False, validation_data=(X, -Y), **options)
        return model, fit(model, train, validation_data=valid, hooks=[export], **options)

    unchanged.compare(program, 2)
    assert int(keras.saving.load_model(tmp_path / "m.keras").optimizer.iterations) == 9


def test_callbacks_pay_for_what_they_use_and_a_second_call_keeps_the_workers(
    make_trainer, pool, monkeypatch
):
    group = pool.get(raydist.driver.launch.from_scaling(scaling_of(2)))
    call_on, run, moved, runs = group.call_on, group.run, collections.Counter(), []

    def counting(ranks, method, *args):
        if method.__name__ in ("state_dict", "load_state_dict") and args and not ended:
            # Each epoch begins by resetting the metrics, in this process.
            moved.update(key for key in args[0] if not key.startswith("metrics:"))
        return call_on(ranks, method, *args)

    monkeypatch.setattr(group, "call_on", counting)
    monkeypatch.setattr(
        group, "run", lambda request, rows: runs.append(request.steps) or run(request, rows)
    )
    model, ended = network(), []
    note_end = keras.callbacks.LambdaCallback(on_train_end=ended.append)
    fit = functools.partial(raydist.fit, model, X, Y, 6, scaling=scaling_of(2))
    stop = keras.callbacks.EarlyStopping("loss", patience=9)
    fit(epochs=2, callbacks=[stop, note_end], config=raydist.Config(steps_per_run=9))
    assert (runs[0], moved) == (4, {})
    ended.clear()
    monkeypatch.setattr(executor, "start_pool", None)
    fit(callbacks=[Cycle(), note_end], verbose=0)
    # Three reads and three writes: the first batch begins before the model is sent.
    assert list(moved.items()) == [(f"optimizer:{model.optimizer.name}/learning_rate", 6)]


def test_a_script_with_two_calls_goes_on_where_it_stopped(
    make_trainer, tmp_path, monkeypatch, warnings_logged
):
    def script(fit, crash_at=None, log="log.csv"):
        monkeypatch.setattr(earlier_calls, "_finished", {})
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(3)
        model, cycle, ends = network(), Cycle(), []
        data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(23).batch(5)
        first = fit(model, data, epochs=2, verbose=0, validation_data=(X, -Y))
        model.layers[0].trainable = False
        model.compile(keras.optimizers.SGD(momentum=0.5), "mse")
        callbacks = [cycle, Crash(crash_at), keras.callbacks.CSVLogger(tmp_path / log)]
        callbacks.append(keras.callbacks.LambdaCallback(on_train_end=ends.append))
        second = fit(model, data, initial_epoch=2, epochs=5, verbose=0, callbacks=callbacks)
        rows = np.loadtxt(tmp_path / log, delimiter=",", skiprows=1, usecols=[0, 1])
        return unchanged.outcome_of(model, second, [first.history, cycle.calls, rows]), len(ends)

    expected, _ = script(keras.Model.fit, log="keras.csv")
    fit = functools.partial(
        raydist.fit,
        scaling=scaling_of(2),
        model_dir=tmp_path / "job",
        checkpoints=raydist.Checkpoints(every_steps=1),
    )
    with pytest.raises(ZeroDivisionError):
        script(fit, crash_at=8)
    assert raydist.Job(tmp_path / "job/fit-2").checkpoints[-1] == 7
    # Once it is finished, the script trains nothing and calls no callback.
    unchanged.assert_same([script(fit), script(fit)], [(expected, 1), (expected, 0)])
    assert warnings_logged() == []


class Penalized(keras.losses.Loss):
    def __init__(self):
        super().__init__()
        self.beta = keras.Variable(0.0, trainable=False)

    def call(self, y_true, y_pred):
        return keras.ops.mean((y_true - y_pred) ** 2 + self.beta * y_pred**2, -1)


class Ramp(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.model.loss.beta.assign(0.5)
        self.model.optimizer.epsilon = 0.1

    def on_epoch_end(self, epoch, logs=None):
        self.model.loss.beta.assign_add(1.0)


def penalized():
    keras.utils.set_random_seed(1)
    return network(keras.optimizers.Adam(use_ema=True, ema_momentum=0.5), Penalized())


def test_a_trainers_callbacks_are_exact_across_a_crash(make_trainer):
    def callbacks(crash_at=None):
        return [Ramp(), Cycle(), keras.callbacks.SwapEMAWeights(), Recorder(), Crash(crash_at)]

    model, theirs, ours = penalized(), callbacks(), callbacks()
    model.fit(X, Y, 5, 3, 0, theirs, validation_data=(X, -Y), shuffle=False)
    train, valid = (raydist.Input({"x": X, "y": y}, label="y", batch_size=5) for y in (Y, -Y))

    def go(callbacks):
        trainer = make_trainer(penalized, 2, checkpoints=raydist.Checkpoints(every_steps=1))
        hook = raydist.hooks.KerasCallbacks(callbacks)
        trainer.train_and_evaluate(train, valid, epochs=3, hooks=[hook])
        return trainer.load_model()

    with pytest.raises(ZeroDivisionError):
        go(callbacks(crash_at=8))
    loaded = go(ours)
    unchanged.assert_same(ours[3].events, theirs[3].events)
    unchanged.assert_same(loaded.get_weights(), model.get_weights())
    assert float(loaded.loss.beta) == 3.5


class Wired(keras.Model):
    """Keras makes it a functional model only as it is made, so importing it is not enough."""

    def __init__(self):
        rows = keras.Input((3,))
        super().__init__(rows, keras.layers.Dense(1)(rows))
        self.compile("sgd", "mse")


def test_a_functional_subclass_from_a_module(make_trainer):
    def program(fit):
        model = Wired()
        return model, fit(model, X, Y, 12, shuffle=False, verbose=0)

    unchanged.compare(program, 2)


def test_kerass_global_settings_reach_the_workers(make_trainer):
    def program(fit):
        model = network(
            loss=lambda true, predicted: keras.config.epsilon() * (true - predicted) ** 2
        )
        return model, fit(model, X, Y, 12, shuffle=False, verbose=0)

    before = keras.config.epsilon()
    try:
        for epsilon in 0.5, before:  # The second call leaves the shared workers as they were.
            keras.config.set_epsilon(epsilon)
            unchanged.compare(program, 2)
    finally:
        keras.config.set_epsilon(before)
