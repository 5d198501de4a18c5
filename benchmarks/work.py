"""The work that every contender does, and how each reports its figures."""

import argparse
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

WORKERS = 2
BATCH = 128
SEED = 0
TABLE_ROWS = 1_000_000
WIDTHS = {"mlp": (256, 128), "wide": (2048, 2048)}


@dataclass(frozen=True)
class Plan:
    """Steps before the clock starts, steps timed, and the peers' `steps_per_execution`."""

    warm: int
    timed: int
    per_execution: int


PLANS = {
    "mlp": Plan(100, 900, 50),
    "wide": Plan(10, 50, 10),
    "cnn": Plan(20, 100, 20),
    "deep": Plan(50, 350, 50),
    "transformer": Plan(20, 120, 20),
    "recommender": Plan(100, 500, 50),
    "normed": Plan(20, 100, 20),
}


def build(keras, name):
    """The same layers and first weights for Keras 3 and for Keras 2."""
    layers = keras.layers
    if name == "recommender":
        inputs = keras.Input((8,), dtype="int32")
        x = layers.Flatten()(layers.Embedding(TABLE_ROWS, 16)(inputs))
        x = layers.Dense(64, activation="relu")(x)
    else:
        inputs = keras.Input((784,))
        x = _BODIES[name](layers, layers.Rescaling(1 / 255)(inputs))
    model = keras.Model(inputs, layers.Dense(10)(x))
    rng = np.random.default_rng(SEED)
    for weight in model.weights:
        if "embeddings" in weight.name:
            weight.assign(np.resize(rng.uniform(-0.5, 0.5, 99991).astype("float32"), weight.shape))
        elif "kernel" in weight.name:
            weight.assign(first_kernel(rng, tuple(weight.shape)))
    return model


def first_kernel(rng, shape):
    limit = (3 / np.prod(shape[:-1])) ** 0.5
    return rng.uniform(-limit, limit, shape).astype("float32")


def _dense(*widths):
    def body(layers, x):
        for width in widths:
            x = layers.Dense(width, activation="relu")(x)
        return x

    return body


def _cnn(layers, x):
    x = layers.Reshape((28, 28, 1))(x)
    for filters in (32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(x))
    return layers.Dense(128, activation="relu")(layers.Flatten()(x))


def _deep(layers, x):
    """With the output layer it has 100 variables."""
    x = layers.Dense(32)(x)
    for _ in range(48):
        x = x + 0.1 * layers.Dense(32, activation="tanh")(x)
    return x


def _transformer(layers, x):
    x = layers.Dense(64)(layers.Reshape((14, 56))(x))
    for _ in range(2):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 16)(normed, normed)
        x = x + layers.Dense(64)(
            layers.Dense(128, activation="relu")(layers.LayerNormalization()(x))
        )
    return layers.Flatten()(x)


def _normed(layers, x):
    x = layers.Reshape((28, 28, 1))(x)
    for filters in (32, 64):
        x = layers.BatchNormalization()(layers.Conv2D(filters, 3, 2, use_bias=False)(x))
        x = layers.Dropout(0.2)(layers.ReLU()(x))
    return layers.Dense(128, activation="relu")(layers.Flatten()(x))


def _resnet(layers, x):
    """It has nine batch norms."""

    def normed(x, filters, size=3, strides=1):
        convolved = layers.Conv2D(filters, size, strides, "same", use_bias=False)(x)
        return layers.BatchNormalization()(convolved)

    x = layers.ReLU()(normed(layers.Reshape((28, 28, 1))(x), 16, strides=2))
    for filters, strides in ((16, 1), (32, 2), (64, 2)):
        branch = normed(layers.ReLU()(normed(x, filters, strides=strides)), filters)
        x = layers.ReLU()(branch + (x if strides == 1 else normed(x, filters, 1, strides)))
    return layers.GlobalAveragePooling2D()(x)


_BODIES = {
    "resnet": _resnet,
    **{name: _dense(*widths) for name, widths in WIDTHS.items()},
    "normed": _normed,
    "cnn": _cnn,
    "deep": _deep,
    "transformer": _transformer,
}


def optimizer(optimizers, name):
    return optimizers.SGD(0.1) if name == "recommender" else optimizers.Adam()


def clicks(rows=60_000):
    """Made-up rows for the recommender: 8 ids, of which the first is common and tells the label."""
    rng = np.random.default_rng(SEED)
    ids = rng.integers(0, TABLE_ROWS, (rows, 8), dtype="int32")
    ids[:, 0] = rng.zipf(1.3, rows) % TABLE_ROWS
    return ids, ids[:, 0].astype("int64") % 10


def compile_model(keras, model, optimizer, **options):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], **options)
    return model


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=PLANS)
    parser.add_argument("data")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--variant", default="")
    parser.add_argument("--rank", type=int)
    parser.add_argument("--ports", type=int, nargs="*")
    return parser.parse_args()


def on_gpus():
    return bool(os.environ.get("BENCHMARK_GPUS"))


def workers():
    return int(os.environ.get("BENCHMARK_GPUS") or WORKERS)


def memory_mb(pid="self"):
    """What a process holds, without shared memory such as Ray's object store."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return (
        sum(int(each.split()[1]) for each in lines if each.startswith(("RssAnon", "RssFile")))
        / 1024
    )


class Clock:
    """Notes the wall time at which each call of the compiled loop ends."""

    def __init__(self, plan):
        self._plan = plan
        self._marks = {}

    def mark(self, step):
        self._marks[step] = time.time()

    def write(self, scratch, loss, **others):
        plan, marks = self._plan, self._marks
        step_secs = (marks[plan.warm + plan.timed] - marks[plan.warm]) / plan.timed
        # A contender whose first call takes many steps is credited with all but one of them.
        first = min(marks)
        figures = {
            "rows_per_sec": BATCH / step_secs,
            "first_step_at": marks[first] - (first - 1) * step_secs,
            "loss": float(loss),
            **others,
        }
        (scratch / "figures.json").write_text(json.dumps(figures))
