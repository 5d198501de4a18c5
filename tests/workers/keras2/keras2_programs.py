"""Keras 2 programs, each of which is run as it is and with raydist's functions."""

import contextlib
import functools
import pathlib
import tempfile
import types

import numpy as np
import tensorflow as tf
import tf_keras
import unchanged
from tf_keras import callbacks, layers, optimizers

import raydist

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(23, 3)), RNG.normal(size=(23, 1))
CLASSES = RNG.integers(0, 3, 23)
WEIGHTS = RNG.uniform(0.5, 2, 23)
PLAIN = types.SimpleNamespace(
    **{
        name: lambda model, *args, _name=name, **kwargs: getattr(model, _name)(*args, **kwargs)
        for name in ("fit", "evaluate", "predict")
    }
)
PROGRAMS = {}


def with_raydist(scaling=None, **of_fit):
    return types.SimpleNamespace(
        fit=functools.partial(raydist.fit, scaling=scaling, **of_fit),
        evaluate=lambda *args, **kwargs: raydist.evaluate(*args, scaling=scaling, **kwargs),
        predict=lambda *args, **kwargs: raydist.predict(*args, scaling=scaling, **kwargs),
    )


def outcome(program, calls):
    tf_keras.backend.clear_session()
    tf_keras.utils.set_random_seed(3)
    return program(calls)


def compare(program, calls):
    unchanged.assert_same(outcome(program, calls), outcome(program, PLAIN))


def state_of(model, history, *observed):
    slots = model.optimizer.variables() if model.optimizer else []
    return {
        "weights": [each.numpy() for each in model.weights if isinstance(each, tf.Variable)],
        "optimizer": [each.numpy() for each in slots],
        "metrics": [each.result().numpy() for each in model.metrics],
        "history": [history.epoch, history.params, list(history.history), history.history],
        "kind": [type(history) is callbacks.History, history is model.history],
        "observed": observed,
    }


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def network(optimizer="adam", *middle, **options):
    model = tf_keras.Sequential(
        [layers.Dense(4, "tanh", input_shape=[3]), *middle, layers.Dense(1)]
    )
    model.compile(optimizer, "mse", **{"metrics": ["mae"]} | options)
    return model


def noisy(optimizer="adam"):
    middle = layers.Dropout(0.3), layers.BatchNormalization(), layers.Dropout(0.2, seed=5)
    return network(optimizer, *middle)


def without_half_steps(calls):
    """When Keras 2's graph finds the data at its end, its ops that need no batch may still run."""
    return {"run_eagerly": calls is PLAIN}


class Recorder(callbacks.Callback):
    """Notes each event with its arguments, and the step that the optimizer is at."""

    def __init__(self):
        super().__init__()
        self.events = []

    def note(self, event, *args):
        *numbers, logs = args
        step = int(self.model.optimizer.iterations)
        self.events.append([event, *numbers, step, list(logs), list(logs.values())])


for part in "train", "epoch", "train_batch", "test", "test_batch", "predict", "predict_batch":
    for event in f"on_{part}_begin", f"on_{part}_end":
        setattr(Recorder, event, functools.partialmethod(Recorder.note, event))


class Batches(tf_keras.utils.Sequence):
    def __init__(self, events):
        self.order, self.events = np.arange(20), events

    def __len__(self):
        return 4

    def __getitem__(self, index):
        rows = self.order[5 * index : 5 * index + 5]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        self.order = np.roll(self.order, 3)
        self.events.append(["the data's end"])


@program
def dropout_and_batch_norm_in_two_calls(calls):
    model = noisy()
    calls.fit(model, X, Y, 8, 2, 0, validation_split=0.2, sample_weight=WEIGHTS)
    return state_of(model, calls.fit(model, X, Y, 8, 4, 0, initial_epoch=2))


@program
def keras_callbacks(calls):
    model = noisy(optimizers.legacy.SGD(0.03, momentum=0.9))
    stop = callbacks.EarlyStopping(patience=2, min_delta=10, restore_best_weights=True)
    with tempfile.TemporaryDirectory() as folder:
        given = [
            callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            callbacks.ReduceLROnPlateau(patience=1, min_delta=10, factor=0.5),
            callbacks.ModelCheckpoint(folder + "/{epoch}.h5", save_weights_only=True),
            callbacks.CSVLogger(f"{folder}/log.csv"),
            stop,
        ]
        history = calls.fit(model, X, Y, 8, 9, 0, given, validation_data=(X[:9], Y[:9]))
        saved = noisy()
        saved.load_weights(f"{folder}/2.h5")
        header, *rows = pathlib.Path(folder, "log.csv").read_text().split()
    logged = [list(map(float, row.split(","))) for row in rows]
    stopped = stop.stopped_epoch, model.stop_training
    return state_of(model, history, stopped, saved.get_weights(), header, logged)


@program
def tensorboard_and_a_backup(calls):
    def fail(epoch, logs):
        if epoch == 1:
            raise KeyError

    with tempfile.TemporaryDirectory() as folder:
        given = [
            callbacks.BackupAndRestore(f"{folder}/backup"),
            callbacks.LambdaCallback(on_epoch_begin=fail),
        ]
        with contextlib.suppress(KeyError):
            calls.fit(network("sgd"), X, Y, 8, 2, 0, given)
        model, logs = network("sgd"), pathlib.Path(folder, "logs")
        given[1:] = callbacks.TensorBoard(logs, update_freq=2), callbacks.TerminateOnNaN()
        history = calls.fit(model, X, Y, 8, 2, 0, given)
        files = map(str, logs.glob("train/events*"))
        events = [each for file in files for each in tf.compat.v1.train.summary_iterator(file)]
    written = sorted([value.tag, each.step] for each in events for value in each.summary.value)
    assert history.epoch == [1]
    assert ["batch_loss", 4] in written
    return state_of(model, history, written)


@program
def events_of_a_sequence(calls):
    model, recorder = network(steps_per_execution=3), Recorder()
    data = Batches(recorder.events)
    validation = {"validation_data": (X, Y), "validation_batch_size": 5, "validation_freq": [2]}
    history = calls.fit(model, data, epochs=3, verbose=0, callbacks=[recorder], **validation)
    return state_of(model, history, recorder.events)


@program
def events_of_a_dataset_of_unknown_length(calls):
    optimizer = optimizers.AdamW(0.01, clipnorm=0.1, use_ema=True)
    model, recorder = network(optimizer, **without_half_steps(calls)), Recorder()
    data = tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda *_: True).shuffle(9).batch(9)
    validation = data.take(2)
    history = calls.fit(model, data, None, None, 2, 0, [recorder], validation_data=validation)
    return state_of(model, history, recorder.events)


@program
def a_generator_that_runs_out(calls):
    schedule = optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    model = network(optimizers.SGD(schedule), **without_half_steps(calls))
    data = ((X[at : at + 4], Y[at : at + 4]) for at in range(7))
    history = calls.fit(model, data, epochs=5, steps_per_epoch=3, verbose=0, max_queue_size=2)
    return state_of(model, history, model.stop_training)


@program
def class_weights_and_a_convolution(calls):
    model = tf_keras.Sequential(
        [
            layers.Conv2D(
                2, 2, use_bias=False, kernel_regularizer="l2", kernel_constraint="unit_norm"
            ),
            layers.BatchNormalization(),
            layers.Flatten(),
            layers.Dense(3, "softmax"),
        ]
    )
    scores = {"metrics": ["accuracy"], "weighted_metrics": ["accuracy"]}
    model.compile(optimizers.legacy.Adam(), "sparse_categorical_crossentropy", **scores)
    images = X[:, :, None, None] * X[:, None, :, None]
    weights = {0: 1.0, 1: 2.0, 2: 0.5}
    history = calls.fit(model, images, CLASSES, 6, 2, 0, class_weight=weights, steps_per_epoch=3)
    return state_of(model, history)


def two_heads():
    words, numbers = layers.Input([3], dtype="string", name="words"), layers.Input([3], name="x")
    ids = layers.StringLookup(vocabulary=["0", "1"])(words)
    joined = layers.concatenate(
        [layers.GlobalAveragePooling1D()(layers.Embedding(3, 2, mask_zero=True)(ids)), numbers]
    )
    outputs = layers.Dense(1, name="size")(joined), layers.Dense(1, "sigmoid", name="flag")(joined)
    model = tf_keras.Model({"words": words, "x": numbers}, list(outputs))
    model.add_loss(0.1 * tf.reduce_mean(joined**2))
    model.add_metric(tf.reduce_mean(joined), "level")
    losses = {"size": "mse", "flag": "binary_crossentropy"}
    model.compile("rmsprop", losses, {"flag": tf_keras.metrics.AUC(9)}, {"size": 0.5})
    return model, {"words": (X > 0).astype(int).astype(str), "x": X}, {"size": Y, "flag": Y > 0}


@program
def words_and_two_outputs(calls):
    model, inputs, labels = two_heads()
    return state_of(model, calls.fit(model, inputs, labels, 8, 2, 0))


class Gan(tf_keras.Model):
    """Has its own steps, two optimizers, and a `fit` and an `evaluate` with arguments of their own."""

    def __init__(self):
        super().__init__()
        self.maker, self.judge = layers.Dense(3), layers.Dense(1)
        self.both = optimizers.Adam(0.01), optimizers.legacy.SGD(0.1)
        self.mean, self.scale = tf_keras.metrics.Mean("judged"), 1.0

    def train_step(self, rows):
        with tf.GradientTape(persistent=True) as tape:
            fake = tf.reduce_mean(self.judge(self.maker(tf.random.normal(tf.shape(rows)))))
            judged = self.scale * (fake - tf.reduce_mean(tf.tanh(self.judge(rows))))
            made = -fake
        self.both[0].minimize(made, self.maker.trainable_weights, tape=tape)
        self.both[1].minimize(judged, self.judge.trainable_weights, tape=tape)
        self.mean.update_state(judged)
        return {"made": made, "judged": self.mean.result()}

    def test_step(self, rows):
        self.mean.update_state(self.judge(rows))
        return {"judged": self.mean.result()}

    def fit(self, x, shift, **options):
        return super().fit(x + shift, **options)

    def evaluate(self, *args, **kwargs):
        return super().evaluate(*args, **kwargs) | {"extra": 1.0}


class Rescale(callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        self.model.scale /= 2
        self.model.make_train_function(force=True)


@program
def own_steps_and_methods(calls):
    model = Gan()
    model.compile()
    options = {"batch_size": 8, "epochs": 2, "verbose": 0, "validation_data": (X[:9],)}
    history = calls.fit(model, X, shift=1.0, callbacks=[Rescale()], **options)
    return state_of(model, history, [[v.numpy() for v in each.variables()] for each in model.both])


@program
def frozen_after_compiling(calls):
    model = network()
    model.layers[0].trainable = False  # Keras 2 ignores this until the next `compile`.
    calls.fit(model, X, Y, 12, verbose=0, shuffle="batch")
    model.compile("sgd", "mae")
    return state_of(model, calls.fit(model, X, Y, 12, verbose=0))


@program
def loss_scaling(calls):
    tf_keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = tf_keras.Sequential([layers.Dense(1, kernel_initializer="ones", input_shape=[3])])
    finally:
        tf_keras.mixed_precision.set_global_policy("float32")
    model.compile(tf_keras.mixed_precision.LossScaleOptimizer(optimizers.SGD(0.25)), "mae")
    # With these numbers 16 bits round nothing, so the order of a sum doesn't matter.
    history = calls.fit(model, np.sign(X[:16]), np.sign(Y[:16]) * 9, 4, 2, 0)
    return state_of(model, history, model.optimizer.loss_scale.numpy())


@program
def eager(calls):
    model = network("adam", layers.Dropout(0.2, seed=5), run_eagerly=True)
    history = calls.fit(model, X, Y, 8, 2, 0, validation_split=0.2)
    return state_of(
        model, history, calls.evaluate(model, X, Y, 8, 0), calls.predict(model, X, 8, 0)
    )


@program
def scores_and_predictions(calls):
    model, recorder = noisy(), Recorder()
    model.compile("sgd", "mse", ["mae"], weighted_metrics=["mae"], steps_per_execution=2)
    scores = calls.evaluate(model, X, Y, 5, 0, WEIGHTS, callbacks=[recorder])
    metrics = [each.result().numpy() for each in model.metrics]
    model.set_weights([2 * each for each in model.get_weights()])
    named = calls.evaluate(
        model, Batches(recorder.events), None, None, 0, None, 3, return_dict=True
    )
    predictions = calls.predict(model, X, 5, 0, callbacks=[recorder], max_queue_size=1)
    return scores, metrics, list(named), named, predictions, predictions.dtype.name, recorder.events


@program
def predictions_of_a_model_that_is_not_compiled(calls):
    rows = layers.Input([3])
    noise = layers.Dropout(0.5, seed=1)(layers.Dense(2)(rows), training=True)
    model = tf_keras.Model(rows, {"noise": noise, "both": [rows, tf.argmax(rows, 1)]})
    return calls.predict(model, X, 8, 0), calls.predict(model, X, 8, 0)
