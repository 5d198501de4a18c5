"""Programs written against a release, and the script with which that release writes their fixtures.

    PYTHONPATH=<checkout of the release> python tests/released.py tests/fixtures/<its commit>

Each job is stored as it stood after `stop` steps, with the weights on which the release ends
it when nothing stops it.
Released fixtures, and the programs here, are never changed.
"""

import argparse
import dataclasses
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import raydist

ROWS, BATCH = 40, 8


def columns():
    at = np.arange(ROWS)
    a, b = (at * 7 % 11 - 5) / 4, (at * 5 % 13 - 6) / 8
    return {"a": a, "b": b, "y": a * b + a}


def write_data(folder):
    """Two files of each kind. Some hold what a later release may read otherwise."""
    table = pa.table(columns())
    for part, half in enumerate([table.slice(0, 24), table.slice(24)]):
        for kind in ("parquet", "csv", "jsonl", "tfrecord"):
            (folder / kind).mkdir(parents=True, exist_ok=True)
        rows = half.to_pylist()
        pq.write_table(half, folder / f"parquet/{part}.parquet")
        lines = [
            f"{row['a']},0{at % 3},{'low' if row['y'] < 0 else 'high'}"
            for at, row in enumerate(rows)
        ]
        (folder / f"csv/{part}.csv").write_text("\n".join(["a,code,level", *lines, ""]))
        (folder / f"jsonl/{part}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        with tf.io.TFRecordWriter(str(folder / f"tfrecord/{part}.tfrecord")) as writer:
            for row in rows:
                record = tf.train.SequenceExample()
                for name, value in row.items():
                    record.context.feature[name].float_list.value.append(value)
                record.feature_lists.feature_list["seen"].feature.add().float_list.value.append(1)
                writer.write(record.SerializeToString())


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

    from raydist import runtime

    runtime.connect()
    return rows_of(ray.data.from_arrow(pa.table(columns())))


@dataclasses.dataclass(frozen=True)
class Program:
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


def arguments(function):
    """Each one's name, kind and default."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def public_names():
    """By name: the arguments of what can be called, and a class's public bases."""
    found = {}
    for module in (raydist, raydist.hooks):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = {"arguments": arguments(value) if inspect.isfunction(value) else []}
            if not inspect.isclass(value):
                continue
            exported = {*raydist.__all__, *raydist.hooks.__all__}
            found[path]["bases"] = [
                each.__name__
                for each in value.__mro__
                if each.__name__ in exported or each.__module__ == "builtins"
            ]
            if not (issubclass(value, Exception) or name == "Context"):
                found[path]["arguments"] = arguments(value)
            for member in {*dir(value), *getattr(value, "__annotations__", ())}:
                if member in ("__enter__", "__exit__") or not member.startswith("_"):
                    own = getattr(value, member, None)
                    listed = arguments(own) if inspect.isfunction(own) else []
                    found[f"{path}.{member}"] = {"arguments": listed}
    return found


def commands():
    """By command, each flag or positional argument: whether it is required, and its choices."""
    from raydist import cli

    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.return_value.run.return_value = 0
        cli.main([])
    (parsers,) = (each.choices for each in parse.call_args.args[0]._actions if each.choices)
    return {
        command: {
            name: {"required": action.required, "choices": list(action.choices or ())}
            for action in parser._actions
            for name in action.option_strings or [action.dest]
        }
        for command, parser in parsers.items()
    }


def write_fixtures(folder):
    from ray.train import ScalingConfig

    write_data(data := folder / "data")
    ends = {}
    for name, program in PROGRAMS.items():
        scaling = ScalingConfig(num_workers=program.workers) if program.workers else None
        with raydist.Trainer(program.model_fn, folder / "jobs" / name, scaling=scaling) as trainer:
            program.train(trainer, data, max_steps=program.stop)
        with (
            tempfile.TemporaryDirectory() as scratch,
            raydist.Trainer(program.model_fn, scratch, scaling=scaling) as trainer,
        ):
            result = program.train(trainer, data)
            weights = [each.tolist() for each in trainer.variables().values()]
            ends[name] = {"step": result.step, "metrics": result.metrics, "weights": weights}
            if name == "finished":
                trainer.export(folder / "exports/saved_model")
                trainer.export(folder / "exports/model.keras")
    for name, content in {"ends": ends, "names": public_names(), "commands": commands()}.items():
        lines = (f"{json.dumps(key)}: {json.dumps(each)}" for key, each in sorted(content.items()))
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write_fixtures(Path(os.path.abspath(sys.argv[1])))
