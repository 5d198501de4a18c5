"""Times `evaluate`, `predict`, `function` and a second `fit` on two warm workers.

Each is timed in turns with what it is compared to, and the ratio of the medians is printed.
"""

import argparse
import functools
import itertools
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
import work
from ray.train import ScalingConfig

import raydist

SCALING = ScalingConfig(num_workers=work.WORKERS)
ROWS = {"mlp": (2_000, 300_000), "cnn": (2_000, 60_000)}
FILE_ROWS = 20_000


def images(rows):
    rng = np.random.default_rng(work.SEED)
    return rng.integers(0, 256, (rows, 784), "uint8"), rng.integers(0, 10, rows)


def compiled(name):
    return work.compile_model(keras, work.build(keras, name), keras.optimizers.Adam())


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def compare(label, ours, theirs, turns, *, is_repeated=True):
    """Prints our speed as a share of theirs. A repeated call is timed right after another."""
    times = {ours: [], theirs: []}
    for _, call in itertools.product(range(turns), times):
        if is_repeated:
            call()
        times[call].append(seconds(call))
    our_secs, their_secs = map(statistics.median, times.values())
    ratio = their_secs / our_secs
    print(f"{label:<52}{ratio:5.2f}x  ({our_secs:.3f} s against {their_secs:.3f} s)", flush=True)


def passes(turns):
    """Keras keeps its trace from one call to the next, so a new model's first call is timed too."""
    for name, method in itertools.product(ROWS, ("evaluate", "predict")):
        for rows in ROWS[name]:
            data = images(rows)[: 2 if method == "evaluate" else 1]
            options = {"batch_size": work.BATCH, "verbose": 0}
            ours = functools.partial(getattr(raydist, method), **options, scaling=SCALING)
            theirs = functools.partial(getattr(keras.Model, method), **options)
            label = f"{method}, {name}, {rows:,} rows"
            again = [functools.partial(call, compiled(name), *data) for call in (ours, theirs)]
            compare(f"{label}, again", *again, turns)
            first = [on_new_models(call, name, data, turns) for call in (ours, theirs)]
            compare(f"{label}, first call", *first, turns, is_repeated=False)


def on_new_models(call, name, data, count):
    models = [compiled(name) for _ in range(count)]
    return lambda: call(models.pop(), *data)


def second_fit(turns):
    data, options = images(2_000), {"batch_size": work.BATCH, "verbose": 0}
    ours = functools.partial(raydist.fit, **options, scaling=SCALING)
    theirs = functools.partial(keras.Model.fit, **options)
    again = [functools.partial(call, compiled("mlp"), *data) for call in (ours, theirs)]
    compare("a second fit of one mlp, 2,000 rows", *again, turns)
    first = [on_new_models(call, "mlp", data, turns) for call in (ours, theirs)]
    compare("a second fit, of another mlp", *first, turns, is_repeated=False)


def own_loop(name, x, y, batch_size):
    """Returns an epoch of a loop that does the work of `fit`, and reads the loss at each step."""
    model, optimizer = work.build(keras, name), keras.optimizers.Adam()
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    accuracy = keras.metrics.SparseCategoricalAccuracy()

    @raydist.function(scaling=SCALING)
    def step(x, y):
        with tf.GradientTape() as tape:
            logits = model(x, training=True)
            loss = loss_of(y, logits)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        accuracy.update_state(y, logits)
        return loss

    def epoch():
        for start in range(0, len(x), batch_size):
            float(step(x[start : start + batch_size], y[start : start + batch_size]))

    return epoch


def function(turns):
    for batch_size, steps in (work.BATCH, 300), (8 * work.BATCH, 40):
        x, y = images(batch_size * steps)
        fit = functools.partial(raydist.fit, compiled("cnn"), x, y, batch_size, verbose=0)
        ours = own_loop("cnn", x, y, batch_size)
        label = f"function against fit, cnn, batches of {batch_size}"
        compare(label, ours, functools.partial(fit, scaling=SCALING), turns)


def write_files(folder, count):
    pixels = pa.FixedSizeListArray.from_arrays(images(FILE_ROWS)[0].ravel(), 784)
    Path(folder).mkdir()
    for at in range(count):
        ids = np.arange(FILE_ROWS) + at * FILE_ROWS
        pq.write_table(pa.table({"x": pixels, "id": ids}), f"{folder}/{at:04d}.parquet")


def to_parquet(model, source):
    rows = raydist.Input(source, features="x", batch_size=work.BATCH)
    with tempfile.TemporaryDirectory() as out:
        raydist.predict(model, rows, verbose=0, keep="id", scaling=SCALING).write_parquet(out)


def keras_to_parquet(model, source):
    with tempfile.TemporaryDirectory() as out:
        for path in sorted(Path(source).iterdir()):
            table = pq.read_table(path)
            x = table["x"].combine_chunks().values.to_numpy().reshape(-1, 784)
            logits = model.predict(x, work.BATCH, verbose=0)
            predictions = pa.FixedSizeListArray.from_arrays(logits.ravel(), 10)
            pq.write_table(pa.table({"p": predictions, "id": table["id"]}), Path(out, path.name))


def files(turns):
    for name, count in ("mlp", 1), ("mlp", 30), ("cnn", 1), ("cnn", 15):
        with tempfile.TemporaryDirectory() as folder:
            write_files(f"{folder}/in", count)
            calls = (to_parquet, keras_to_parquet)
            both = [functools.partial(call, compiled(name), f"{folder}/in") for call in calls]
            label = f"predict from and to Parquet, {name}, {count * FILE_ROWS:,} rows"
            compare(label, *both, turns, is_repeated=False)


def memory(turns):
    """Each size gets a driver of its own, and so a Ray of its own."""
    peaks = []
    for count in (5, 50):
        with tempfile.TemporaryDirectory() as folder:
            write_files(f"{folder}/in", count)
            command = [sys.executable, __file__, "--peak-of", f"{folder}/in"]
            peaks.append(float(subprocess.check_output(command).split()[-1]))
    label = f"the driver's memory, {50 * FILE_ROWS:,} rows against a tenth"
    print(f"{label:<52}{peaks[1] / peaks[0]:5.2f}x  ({peaks[1]:.0f} MB against {peaks[0]:.0f} MB)")


def peak_of(source):
    samples, is_done = [], threading.Event()

    def sample():
        while not is_done.wait(0.05):
            samples.append(work.memory_mb())

    threading.Thread(target=sample, daemon=True).start()
    to_parquet(compiled("mlp"), source)
    is_done.set()
    return max(samples)


CASES = {each.__name__: each for each in (memory, passes, second_fit, function, files)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--peak-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peak_of:
        return print(peak_of(args.peak_of))
    for name in filter(args.cases.__contains__, CASES):
        if name != "memory":
            raydist.predict(compiled("mlp"), images(8)[0], verbose=0, scaling=SCALING)
        CASES[name](args.turns)
    return None


if __name__ == "__main__":
    main()
