"""The programs whose jobs and exports earlier releases stored in `fixtures/`.

`scripts/write_fixtures.py` has a release run its programs. Neither a release's fixtures nor the
programs behind them change afterwards, unless an upgrade step in the changelog asks for it.
"""

import dataclasses
import json
import re
import signal
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

import raydist

FIXTURES = Path(__file__).absolute().parent / "fixtures"
ROWS, BATCH = 40, 8


def columns():
    at = np.arange(ROWS)
    a, b = (at * 7 % 11 - 5) / 4, (at * 5 % 13 - 6) / 8
    return {"a": a, "b": b, "y": a * b + a}


def ends(release):
    """By program, the weights and figures on which the release ends when nothing stops it."""
    return json.loads((FIXTURES / release / "ends.json").read_text())


def samples(checkout):
    """The Python of each page that has some, with its samples joined into one script."""
    pages = [checkout / "README.md", *sorted((checkout / "docs").glob("*.md"))]
    found = {
        page.name: "\n".join(re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.M | re.S))
        for page in pages
    }
    return {name: code for name, code in found.items() if code}


def network(outputs=1, dropout=0.0):
    hidden = [keras.layers.Dense(4, "tanh"), keras.layers.Dropout(dropout)]
    return keras.Sequential([keras.Input((2,)), *hidden, keras.layers.Dense(outputs)])


def regressor(dropout=0.0):
    model = network(dropout=dropout)
    model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
    return model


def classifier():
    model = network(outputs=2)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), loss, metrics=["accuracy"])
    return model


def custom_step():
    model, optimizer = network(), keras.optimizers.RMSprop(0.02)
    rows = tf.Variable(0.0, trainable=False, aggregation=tf.VariableAggregation.SUM)

    def train_step(batch):
        with tf.GradientTape() as tape:
            errors = model(batch.inputs)[:, 0] - tf.reshape(batch.labels, [-1])
            loss = tf.reduce_sum(errors**2) / batch.global_size
        weights = model.trainable_weights
        raydist.apply_gradients(optimizer, tape.gradient(loss, weights), weights)
        rows.assign_add(tf.cast(tf.size(errors), tf.float32))
        return loss

    return raydist.ModelSpec(
        model, optimizer=optimizer, train_step=train_step, state={"rows": rows}
    )


def callbacks():
    return [
        raydist.hooks.KerasCallbacks(
            [
                keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
                keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=9, factor=0.5),
                keras.callbacks.EarlyStopping("loss", patience=3, min_delta=9),
            ]
        )
    ]


def shuffled_pipeline():
    table = columns()
    order = np.random.permutation(ROWS)
    x = np.stack([table["a"], table["b"]], axis=1)[order].astype("float32")
    rows = tf.data.Dataset.from_tensor_slices((x, table["y"][order].astype("float32")))
    return rows.shuffle(ROWS).batch(BATCH)


def rows_of(source, label="y", **options):
    return raydist.Input(source, label=label, batch_size=BATCH, shuffle=True, **options)


def ray_dataset(data):
    import ray.data

    from raydist.runtime import connection

    connection.connect()
    return rows_of(ray.data.from_arrow(pa.table(columns())))


@dataclasses.dataclass(frozen=True)
class Program:
    """A job that 97eee84 stored as it stood after `stop` steps."""

    model_fn: Callable
    input: Callable
    stop: int = 7
    epochs: int = 3
    hooks: Callable = list
    workers: int = 0

    def train(self, trainer, data, **limits):
        return trainer.train(self.input(data), hooks=self.hooks(), epochs=self.epochs, **limits)


PROGRAMS = {
    "finished": Program(regressor, lambda data: rows_of(data / "parquet"), stop=15),
    "parquet": Program(lambda: regressor(0.25), lambda data: rows_of(data / "parquet")),
    "csv": Program(classifier, lambda data: rows_of(data / "csv", "level")),
    "jsonl": Program(regressor, lambda data: rows_of(data / "jsonl")),
    "tfrecord": Program(regressor, lambda data: rows_of(data / "tfrecord")),
    "by-file": Program(regressor, lambda data: rows_of(data / "parquet", shard="file"), workers=2),
    "dataset": Program(regressor, ray_dataset),
    # Only the epoch that was begun is promised the release's order.
    "input-fn": Program(regressor, lambda data: raydist.Input(shuffled_pipeline), epochs=2),
    "callbacks": Program(
        regressor, lambda data: rows_of(data / "parquet"), stop=12, epochs=9, hooks=callbacks
    ),
    "custom-step": Program(custom_step, lambda data: rows_of(data / "parquet")),
}


def two_columns():
    table = columns()
    x = np.stack([table["a"], table["b"]], axis=1)
    return x.astype("float32"), table["y"].astype("float32")


def normalized():
    layers = keras.layers
    hidden = [layers.Dense(4, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.25)]
    model = keras.Sequential([keras.Input((2,)), *hidden, layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.02), "mse", metrics=["mae"])
    return model


class Cooling(keras.callbacks.Callback):
    """A user's callback whose state decides the learning rate."""

    def __init__(self):
        super().__init__()
        self.losses = []

    def on_epoch_end(self, epoch, logs):
        self.losses.append(logs["loss"])
        optimizer = self.model.optimizer
        optimizer.learning_rate = float(optimizer.learning_rate) * 0.9 ** len(self.losses)


def fit_with_callbacks(model_dir, **options):
    """The rate is lowered before the stop and after it, and patience runs out in epoch 4 of 9."""
    keras.utils.set_random_seed(3)
    model = normalized()
    callbacks = [
        Cooling(),
        keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=9, factor=0.5),
        keras.callbacks.EarlyStopping(patience=3, min_delta=9),
    ]
    options |= {"model_dir": model_dir, "verbose": 0, "callbacks": callbacks}
    history = raydist.fit(model, *two_columns(), 6, epochs=9, validation_split=0.25, **options)
    return model.get_weights(), history.history


def fit_twice(model_dir, **options):
    keras.utils.set_random_seed(4)
    model, (x, y) = regressor(0.25), two_columns()
    options |= {"model_dir": model_dir, "verbose": 0}
    first = raydist.fit(model, x, y, BATCH, **options).history
    model.layers[0].trainable = False
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mae")
    rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(ROWS).batch(BATCH)
    second = raydist.fit(model, rows, initial_epoch=1, epochs=4, **options).history
    return model.get_weights(), {"loss": first["loss"] + second["loss"]}


def train(model_fn, input, model_dir, *, epochs, hooks, **options):
    with raydist.Trainer(model_fn, model_dir, **options) as trainer:
        result = trainer.train(input, epochs=epochs, hooks=hooks)
        return list(trainer.variables().values()), result.metrics


def from_input_fn(model_dir, **options):
    """It is stopped in its last epoch, since only an epoch that was begun is promised its order."""

    def input_fn(params):
        rows = tf.data.Dataset.from_tensor_slices(two_columns())
        return rows.shuffle(ROWS).batch(params["batch_size"])

    options |= {"params": {"batch_size": BATCH}}
    return train(regressor, raydist.Input(input_fn), model_dir, epochs=2, **options)


def from_stream(model_dir, **options):
    def rows(epoch, seed):
        import ray.data

        table = pa.table(columns()).take(np.roll(np.arange(ROWS), 3 * epoch))
        return ray.data.from_arrow([table.slice(0, 24), table.slice(24)])

    return train(regressor, rows_of(rows, stream=True), model_dir, epochs=3, **options)


def sharded(model_dir, **options):
    def model_fn():
        table = raydist.layers.ShardedEmbedding(13, 2)
        head = [keras.layers.Flatten(), keras.layers.Dense(6, "tanh"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((2,), dtype="int64"), table, *head])
        model.compile(keras.optimizers.Adam(0.05), "mse")
        return model

    at = np.arange(ROWS)
    rows = rows_of({"ids": np.stack([at * 7 % 11, at * 5 % 13], axis=1), "y": columns()["y"]})
    options |= {"config": raydist.Config(shard_optimizer=True)}
    return train(model_fn, rows, model_dir, epochs=3, **options)


def places():
    size, place = keras.Input((1,), name="size"), keras.Input((1,), dtype="string", name="place")
    lookup = keras.layers.StringLookup(vocabulary=["café", "hôtel"], output_mode="one_hot")
    joined = keras.layers.Concatenate()([size, keras.ops.cast(lookup(place), "float32")])
    model = keras.Model({"size": size, "place": place}, keras.layers.Dense(3, "softmax")(joined))
    model.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    return model


def place_rows():
    """Two files in Latin-1, with semicolons, decimal commas and gaps."""
    return rows_of(FIXTURES / "27ad809/data", "level", defaults={"size": 0.5, "place": "hôtel"})


def from_csv(model_dir, **options):
    return train(places, place_rows(), model_dir, epochs=3, **options)


@dataclasses.dataclass(frozen=True)
class Script:
    """A job that 27ad809 stored twice: finished, and after Ctrl-C in the middle of an epoch.

    Attributes:
        run: Takes `model_dir`, `scaling` and `hooks`, and returns the weights and some figures.
        workers: How many wrote it.
        stop: The step of the Ctrl-C, which is in the script's last call.
    """

    run: Callable
    workers: int = 2
    stop: int = 7


SCRIPTS = {
    "fit": Script(fit_with_callbacks, stop=12),
    "fit-twice": Script(fit_twice, workers=0),
    "input-fn": Script(from_input_fn),
    "stream": Script(from_stream),
    "sharded": Script(sharded, workers=3),
    "csv": Script(from_csv),
}


class Watch(raydist.Hook):
    """Notes each step that is taken, and presses Ctrl-C after the step `stop`."""

    every_steps = 1

    def __init__(self, stop=None):
        self.stop, self.steps = stop, []

    def after_run(self, context):
        self.steps.append(context.step)
        if context.step == self.stop:
            signal.raise_signal(signal.SIGINT)
