"""`fit` sends workers the graph of a step, with what the graph needs, and not the model."""

import functools
import os
import shutil
import tempfile
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
import unchanged
from fit_parts import Crash, Freeze, X, Y, network, noisy
from shared_workers import scaling_of

import raydist
from raydist.fitting import earlier_calls

WORDS = np.array(list("abcde"))[np.arange(len(X)) % 5]
SCALE = tf.Variable(1.0, trainable=False)


def saved_scorer(folder):
    """Returns a layer from a SavedModel with a table and an asset, whose files are then gone."""
    folder.mkdir()
    (folder / "words").write_text("c\na\nd\n")
    (folder / "shift").write_text("0.5")
    module = tf.Module()
    lines = tf.lookup.TextFileInitializer(str(folder / "words"), tf.string, -2, tf.int64, -1)
    module.table, module.scores = tf.lookup.StaticHashTable(lines, 3), tf.Variable([1.0, 2, 3, 4])
    module.shift = tf.saved_model.Asset(folder / "shift")

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(words):
        shift = tf.strings.to_number(tf.io.read_file(module.shift))
        return shift + tf.gather(module.scores, module.table.lookup(words))[:, None]

    module.serve = serve
    tf.saved_model.save(module, folder / "saved")
    layer = keras.layers.TFSMLayer(str(folder / "saved"))
    os.remove(folder / "saved/assets/words")
    return layer


def test_a_model_that_cannot_be_pickled(make_trainer, tmp_path, monkeypatch):
    def loss(true, predicted):
        return float(os.environ["TEST_SCALE"]) * (true - predicted) ** 2

    def program(fit):
        shutil.rmtree(tmp_path / "scorer", ignore_errors=True)
        words, lookup = keras.Input((), dtype="string"), keras.layers.StringLookup
        known = lookup(vocabulary=["b", "e"], output_mode="one_hot", dtype="float32")(words)
        scores = saved_scorer(tmp_path / "scorer")(words)
        joined = keras.ops.concatenate([keras.ops.cast(known, "float32"), scores], 1)
        model = keras.Model(words, keras.layers.Dense(1)(joined))
        model.guard = threading.Lock()
        model.compile("sgd", loss)
        data = tf.data.Dataset.from_tensor_slices((WORDS, Y)).batch(9)
        return model, fit(model, data, validation_data=data, verbose=0)

    monkeypatch.setenv("TEST_SCALE", "3")
    unchanged.compare(program, 2)


def scaled(values):
    return values * SCALE.numpy()


class Interpreted(keras.layers.Layer):
    """Its functions hold a layer, and name a module's variable."""

    def __init__(self, held=None):
        super().__init__()
        self.fixed, self.held = keras.layers.Dense(3, trainable=False), held
        self.fixed.build((None, 3))

    def call(self, x):
        centred = tf.py_function(lambda x: self.fixed(x - tf.reduce_mean(x, 0)), [x], x.dtype)
        shift = tf.numpy_function(scaled, [tf.stop_gradient(x)], x.dtype)
        return tf.reshape(centred + shift, tf.shape(x))

    def compute_output_shape(self, shape):
        return shape


def interpreted(held=None):
    layers = keras.Input((3,)), keras.layers.Dense(3), Interpreted(held), keras.layers.Dense(1)
    model = keras.Sequential(layers)
    model.compile("sgd", "mse")
    return model


def test_python_functions_run_with_the_jobs_variables(make_trainer):
    def write(epoch, logs):
        SCALE.assign(2.0)
        model.layers[1].fixed.bias.assign([1.0, 2, 3])

    def program(fit):
        nonlocal model
        SCALE.assign(0.5)
        model, callbacks = interpreted(), [keras.callbacks.LambdaCallback(on_epoch_end=write)]
        return model, fit(model, X, Y, 12, 2, 0, callbacks, shuffle=False)

    model = None
    unchanged.compare(program, 2)


class Remembering(keras.layers.Layer):
    """Keras tracks neither its generator nor its table."""

    def __init__(self):
        super().__init__()
        self.generator = tf.random.Generator.from_seed(1)
        self.seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def call(self, x):
        keys = tf.argmax(x, 1)
        counts = tf.reshape(self.seen.lookup(keys), [-1])
        self.seen.insert(keys, counts + 1)
        return x + self.generator.normal(tf.shape(x)) + 0.1 * counts[:, None]

    def compute_output_shape(self, shape):
        return shape


def test_state_that_only_the_graph_leads_to_comes_back(make_trainer):
    def program(fit):
        model = keras.Sequential([keras.Input((3,)), layer := Remembering(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        history = fit(model, X, Y, 12, 2, 0, shuffle=False)
        return model, history, [layer.generator.state, layer.seen.lookup(np.arange(3))]

    unchanged.compare(program, 2)


class Decayed(keras.metrics.Sum):
    def reset_state(self):
        self.total.assign(self.total / 2)

    def update_state(self, true, predicted, sample_weight=None):
        super().update_state(predicted)


class Least(keras.Metric):
    def __init__(self):
        super().__init__()
        self.least = self.add_variable((), keras.initializers.Constant(9), aggregation="none")

    def reset_state(self):
        self.least.assign(np.inf)

    def update_state(self, true, predicted, sample_weight=None):
        self.least.assign(tf.minimum(self.least, tf.reduce_min(predicted**2 + 2)))

    def result(self):
        return self.least


@pytest.mark.parametrize("kind", [Least, Decayed])
def test_metrics_are_reset_as_they_say(make_trainer, kind):
    def program(fit):
        model = network()
        model.compile("sgd", "mse", metrics=[kind()])
        return model, fit(model, X, Y, 12, 3, 0, shuffle=False)

    unchanged.compare(program, 2)


def assert_a_crash_changes_nothing(program, folder, step):
    unbroken = unchanged.compare(program, 2)
    saving = {"model_dir": folder, "checkpoints": raydist.Checkpoints(every_steps=1)}
    fit = functools.partial(raydist.fit, scaling=scaling_of(2), **saving)
    with pytest.raises(ZeroDivisionError):
        program(fit, crash_at=step)
    unchanged.assert_same(unchanged.outcome_of(*program(fit)), unbroken, tolerance=0)


def test_callbacks_that_freeze_and_reset_across_calls_and_a_crash(
    make_trainer, tmp_path, monkeypatch
):
    def program(fit, crash_at=None):
        monkeypatch.setattr(earlier_calls, "_finished", {})
        keras.utils.set_random_seed(3)
        model, options = noisy(), {"shuffle": False, "validation_data": (X[:8], Y[:8])}
        first = fit(model, X[:16], Y[:16], 8, verbose=0, **options)
        second = fit(model, X[:16], Y[:16], 8, 3, 0, [Freeze(), Crash(crash_at)], **options)
        return model, second, first.history

    assert_a_crash_changes_nothing(program, tmp_path, step=8)


class Counted(keras.layers.Layer):
    def call(self, x):
        return x * float(x.shape[0])

    def compute_output_shape(self, shape):
        return shape


def test_a_step_that_needs_its_rows_is_traced_again_and_an_error_is_the_callers(make_trainer):
    def program(fit):
        model = keras.Sequential([keras.Input((3,)), Counted(), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(1e-4), "mse")
        return model, fit(model, X[:20], Y[:20], 10, verbose=0, shuffle=False)

    unchanged.compare(program, 2)
    with pytest.raises(ValueError, match="incompatible") as caught:
        options = {"validation_data": (X[:, :2], Y), "scaling": scaling_of(2)}
        raydist.fit(network(), X, Y, verbose=0, **options)
    assert not isinstance(caught.value, raydist.WorkerError)


def test_a_python_function_that_cannot_be_pickled_is_named(make_trainer):
    with pytest.raises(raydist.ModelError, match=r"<lambda>.*test_sent_graphs.py, line.*lock"):
        raydist.fit(interpreted(threading.Lock()), X, Y, verbose=0, scaling=scaling_of(2))


class Weighted(keras.layers.Layer):
    """Its graph bakes in `baked`, and its Python function reads the others at each call."""

    def __init__(self):
        super().__init__()
        self.baked, self.factor, self.offsets = np.ones(3, "f4"), 1.0, np.zeros(3, "f4")

    def moved(self, x):
        return x * np.float32(self.factor) + self.offsets

    def call(self, x):
        return tf.ensure_shape(tf.numpy_function(self.moved, [x], x.dtype), x.shape) * self.baked

    def compute_output_shape(self, shape):
        return shape


class Replace(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        weighted = self.model.layers[0]
        weighted.factor, weighted.baked = 0.5 + epoch, weighted.baked * 2
        weighted.offsets += 0.25
        if not epoch:
            self.model.make_train_function(force=True)


def test_arrays_and_what_python_functions_read_follow_callbacks(
    make_trainer, tmp_path, monkeypatch
):
    def program(fit, crash_at=None):
        monkeypatch.setattr(earlier_calls, "_finished", {})
        keras.utils.set_random_seed(3)
        model = keras.Sequential([keras.Input((3,)), Weighted(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        callbacks = [Replace(), Crash(crash_at)]
        return model, fit(model, X[:16], Y[:16], 8, 4, 0, callbacks, shuffle=False)

    assert_a_crash_changes_nothing(program, tmp_path, step=6)


def test_a_callback_replaces_a_schedule_and_a_constraint(make_trainer):
    decay = keras.optimizers.schedules.ExponentialDecay

    def replace(epoch, logs):
        model.optimizer.learning_rate = decay(0.2, 2, 0.5)
        model.layers[0].kernel.constraint = keras.constraints.MaxNorm(0.3)
        model.make_train_function(force=True)

    def program(fit):
        nonlocal model
        model = network(keras.optimizers.SGD(decay(0.01, 9, 0.9)))
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=replace)]
        return model, fit(model, X, Y, 12, 2, 0, callbacks, shuffle=False)

    model = None
    unchanged.compare(program, 2)


class Summarized(keras.Sequential):
    def train_step(self, data):
        tf.summary.scalar("total", tf.reduce_sum(data[0]))
        return super().train_step(data)


def test_a_steps_summaries_go_to_the_callers_writer(make_trainer, tmp_path):
    def program(fit):
        model = Summarized([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
            writer = tf.summary.create_file_writer(folder)
            with writer.as_default(step=7):
                history = fit(model, X, Y, 12, verbose=0, shuffle=False)
            writer.close()
            (file,) = os.scandir(folder)
            events = list(tf.compat.v1.train.summary_iterator(file.path))[1:]
        totals = [tf.make_ndarray(each.summary.value[0].tensor) for each in events]
        return model, history, totals

    assert len(unchanged.compare(program, 2)["observed"]) == 2


def test_a_step_that_reads_an_iterator_is_refused_with_the_fix(make_trainer):
    shifts = iter(tf.data.Dataset.range(9, output_type=tf.float32))
    layer = keras.layers.Lambda(lambda x: x + next(shifts), output_shape=(3,))
    model = keras.Sequential([keras.Input((3,)), layer, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    with pytest.raises(raydist.ModelError, match=r"IteratorGetNext.*Dataset\.zip"):
        raydist.fit(model, X, Y, verbose=0, scaling=scaling_of(2))
