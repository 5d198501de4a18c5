"""`fit`, `evaluate` and `predict` give a Keras 2 model the results that Keras 2 gives it."""

import gc
import os
import subprocess
import sys
import weakref

import keras
import keras2_programs as programs
import numpy as np
import pandas as pd
import pytest
import tf_keras
import unchanged
from keras2_programs import CLASSES, PLAIN, X, Y, network, noisy, state_of, with_raydist
from shared_workers import scaling_of
from tf_keras import callbacks, layers, optimizers

import raydist
from raydist.fitting import earlier_calls

local = pytest.mark.local
slow = pytest.mark.slow
QUICK = "keras_callbacks"


@local
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == QUICK else slow) for name in programs.PROGRAMS]
)
def test_programs_end_as_in_keras_2(name):
    programs.compare(programs.PROGRAMS[name], with_raydist())


def on_columns():
    inputs = [layers.Input([1], name=name) for name in "ab"]
    joined = layers.concatenate(inputs)
    outputs = layers.Dense(1, name="size")(joined), layers.Dense(3, name="kind")(joined)
    model = tf_keras.Model(inputs, list(outputs))
    model.compile("sgd", ["mse", tf_keras.losses.SparseCategoricalCrossentropy(True)])
    return model, pd.DataFrame({"b": X[:, 1], "a": X[:, 0], "size": Y[:, 0], "kind": CLASSES})


@local
@slow
def test_an_input_is_matched_to_the_models_inputs_and_outputs():
    def program(calls):
        model, frame = on_columns()
        if calls is PLAIN:
            data = [frame.a, frame.b], [frame["size"], frame.kind]
            history = model.fit(*data, 8, 2, 0, validation_data=data, shuffle=False)
            scores = model.evaluate(*data, 8, 0)
        else:
            data = raydist.Input(frame, label={"kind": "kind", "size": "size"}, batch_size=8)
            history = calls.fit(
                model, data, epochs=2, verbose=0, validation_data=data, shuffle=False
            )
            scores = calls.evaluate(model, data, verbose=0)
        return state_of(model, history, scores)

    programs.compare(program, with_raydist())


class Tally(callbacks.Callback):
    """Counts the batches, and raises at one of them."""

    def __init__(self, fails_at=None):
        super().__init__()
        self.batches, self._fails_at = 0, fails_at

    def on_train_batch_end(self, batch, logs):
        self.batches += 1
        if self.batches == self._fails_at:
            raise RuntimeError("stopped")


def stored_script(calls, fails_at=None, rate=0.01):
    earlier_calls._finished.clear()  # As in a new process.
    model, tally = noisy(optimizers.Adam(rate)), Tally(fails_at)
    lower = callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=10, factor=0.5)
    history = calls.fit(model, X, Y, 8, 4, 0, [tally, lower], validation_data=(X, Y))
    state = state_of(model, history, tally.batches, lower.wait)
    del state["metrics"]
    return state


@local
@slow
def test_a_stopped_job_goes_on_in_the_middle_of_an_epoch(tmp_path):
    calls = with_raydist(model_dir=tmp_path, checkpoints=raydist.Checkpoints(every_steps=1))
    with pytest.raises(RuntimeError, match="stopped"):
        programs.outcome(lambda calls: stored_script(calls, fails_at=6), calls)
    steps = []
    calls.fit.keywords["hooks"] = [
        raydist.hooks.Every(lambda x: steps.append(x.step), every_steps=1)
    ]
    expected = programs.outcome(stored_script, PLAIN)
    for _ in "resumed", "only loaded":
        unchanged.assert_same(programs.outcome(stored_script, calls), expected)
        assert steps == list(range(6, 13))
    with pytest.raises(raydist.CheckpointError, match="learning_rate"):
        programs.outcome(lambda calls: stored_script(calls, rate=0.02), calls)


@local
@slow
def test_the_step_is_divided_and_has_few_collectives():
    model = tf_keras.Sequential([layers.Dense(64, "relu"), layers.Dropout(0.1), layers.Dense(1)])
    model.compile("adam", "mse", ["mae"])
    report = raydist.explain(model, np.ones((512, 64)), np.ones(512), batch_size=512)
    assert report.divided > 0.95
    assert report.collectives == 1
    assert int(model.optimizer.iterations) == 0


@local
def test_what_cant_be_honoured_is_refused():
    with pytest.raises(raydist.ConfigError, match=r"shard_optimizer=True.*Keras 2"):
        raydist.fit(network(), X, Y, config=raydist.Config(shard_optimizer=True))
    with pytest.raises(raydist.ConfigError, match=r"tf_keras.callbacks.Callback; got a keras\."):
        raydist.fit(network(), X, Y, callbacks=[keras.callbacks.History()])
    with pytest.raises(raydist.ConfigError, match="workers can't be used with an Input"):
        raydist.fit(network(), raydist.Input({"x": X, "y": Y}, label="y", batch_size=4), workers=2)
    with pytest.raises(raydist.ModelError, match="is not compiled"):
        raydist.fit(tf_keras.Sequential([layers.Dense(1)]), X, Y)


@local
@slow
def test_the_bar_is_that_of_keras_2_and_the_model_can_be_freed(capsys):
    model = network()
    raydist.fit(model, X, Y, 8, 2, verbose=2)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Epoch 1/2"
    assert lines[1].startswith("3/3 - ")
    assert lines[1].index(" - loss: ") < lines[1].index(" - mae: ")
    freed = weakref.ref(model)
    del model
    gc.collect()
    assert freed() is None


@local
@slow
def test_a_script_with_tf_keras_and_a_mirrored_strategy(tmp_path):
    script = os.path.join(os.path.dirname(__file__), "mirrored_script.py")
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "the same\n"), done.stderr


@slow
def test_scores_and_predictions_are_those_of_keras_2_on_workers(make_trainer):
    programs.compare(programs.scores_and_predictions, with_raydist(scaling_of(2)))


@slow
def test_an_inputs_predictions_are_named_after_the_outputs(make_trainer):
    model, frame = on_columns()
    data = raydist.Input(frame[["a", "b"]], batch_size=8)
    rows = raydist.predict(model, data, verbose=0, keep="a", scaling=scaling_of(2)).take_batch(99)
    size, kind = model.predict([frame.a, frame.b], verbose=0)
    unchanged.assert_same(rows, {"a": X[:, 0], "size": size, "kind": kind})
