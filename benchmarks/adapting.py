"""Times `raydist.adapt` against Keras's `adapt` on a `FeatureSpace`, at a small and a large size.

    python benchmarks/adapting.py [--rows 2000 2000000] [--workers 2] [--turns 3]

Both start from the same Parquet file, and take turns. Keras gets the rows as a `tf.data.Dataset`.
Ray is warm, and so are its tasks' processes. A ratio above 1 means that raydist is faster.
"""

import argparse
import contextlib
import functools
import io
import logging
import statistics
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
from ray.train import ScalingConfig

import raydist

# Keras takes 32 rows at a time by default, which is far slower than either of these.
KERAS_BATCHES = (1024, 16384)
FEATURES = {
    **dict.fromkeys(["age", "income", "score"], "float_normalized"),
    "price": "float_discretized",
    **dict.fromkeys(["country", "town"], "string_categorical"),
    **dict.fromkeys(["hour", "item"], "integer_categorical"),
}


def write(path, rows):
    rng = np.random.default_rng(0)
    columns = {name: rng.lognormal(size=rows).astype("float32") for name in list(FEATURES)[:4]}
    for name, count in ("country", 50), ("town", 20_000):
        words = pa.array([f"{name} {each}" for each in range(count)])
        columns[name] = words.take(rng.zipf(1.2, rows) % count)
    columns |= {"hour": rng.integers(0, 24, rows), "item": rng.zipf(1.2, rows) % 50_000}
    pq.write_table(pa.table(columns), path, row_group_size=250_000)


def with_keras(batch_size, space, path):
    table = pq.read_table(path)
    columns = {name: table[name].to_numpy() for name in FEATURES}
    # The usual `from_tensor_slices(columns).batch(...)` is many times slower.
    dataset = tf.data.Dataset.from_tensors(columns).rebatch(batch_size).prefetch(2)
    with contextlib.redirect_stdout(io.StringIO()):
        space.adapt(dataset)


def with_raydist(scaling, space, path):
    raydist.adapt(space, raydist.Input(path), scaling=scaling)


def check_same(ours, theirs):
    for name, layer in ours.preprocessors.items():
        other = theirs.preprocessors[name]
        if hasattr(layer, "get_vocabulary"):
            assert layer.get_vocabulary() == other.get_vocabulary(), name
        elif isinstance(layer, keras.layers.Normalization):
            np.testing.assert_allclose(layer.get_weights()[:2], other.get_weights()[:2], rtol=1e-3)


def measure(ways, path, turns):
    """Returns each way's median seconds, after a first turn that only warms it up."""
    seconds = {name: [] for name in ways}
    for _ in range(1 + turns):
        spaces = []
        for name, adapt in ways.items():
            spaces.append(keras.utils.FeatureSpace(FEATURES))
            started = time.perf_counter()
            adapt(spaces[-1], path)
            seconds[name].append(time.perf_counter() - started)
    for space in spaces[1:]:
        check_same(space, spaces[0])
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[2000, 2_000_000])
    parser.add_argument("--workers", type=int, default=2, help="0 leaves the cluster out")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    logging.getLogger("raydist").setLevel(logging.WARNING)
    theirs = {f"Keras in batches of {n}": functools.partial(with_keras, n) for n in KERAS_BATCHES}
    ours = {"raydist in this process": functools.partial(with_raydist, None)}
    if args.workers:
        scaling = ScalingConfig(num_workers=args.workers)
        ours[f"raydist on {args.workers} workers"] = functools.partial(with_raydist, scaling)
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder) / "rows.parquet", rows)
            seconds = measure(theirs | ours, path, args.turns)
        print(f"{rows:,} rows")
        for name in theirs:
            print(f"  {name}: {seconds[name]:.2f} s")
        for name in ours:
            ratios = ", ".join(f"{seconds[each] / seconds[name]:.1f}x {each}" for each in theirs)
            print(f"  {name}: {seconds[name]:.2f} s, which is {ratios}")


if __name__ == "__main__":
    main()
