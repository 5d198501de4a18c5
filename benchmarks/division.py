"""How well a step is divided: two workers' speed over one's, and the time to a deep model's first steps.

Each worker is held to one core, so that one worker doesn't have both of a small machine's.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import report
from ray.train import ScalingConfig

import raydist

TESTS = str(Path(__file__).absolute().parents[1] / "tests")
# Each model of `tests/zoo.py`, and its steps in one turn.
STEPS = {"contrastive": 3, "gan": 2, "lstm": 6}


def model_fn(params):
    sys.path.append(TESTS)
    import zoo

    return zoo.MODELS[params]()[0]


def rows_for(name):
    def input_fn():
        sys.path.append(TESTS)
        import tensorflow as tf
        import zoo

        _, x, y = zoo.MODELS[name]()
        data = (
            x
            if isinstance(x, tf.data.Dataset)
            else tf.data.Dataset.from_tensors(x if y is None else (x, y))
        )
        return data.take(1).repeat(1000)

    return raydist.Input(input_fn)


class Pin(raydist.Hook):
    """Holds all threads of each worker to a core of its own."""

    every_steps = 1

    def after_run(self, context):
        for worker, core in zip(context.workers, sorted(os.sched_getaffinity(0)), strict=False):
            for thread in os.listdir(f"/proc/{worker.pid}/task"):
                os.sched_setaffinity(int(thread), [core])


def two_over_one(name, turns):
    def trainer(workers):
        scaling = ScalingConfig(num_workers=workers, resources_per_worker={"CPU": 0.5})
        return raydist.Trainer(model_fn, Path(folder, str(workers)), params=name, scaling=scaling)

    rows, ratios = rows_for(name), []
    with tempfile.TemporaryDirectory() as folder, trainer(1) as one, trainer(2) as two:
        for each in one, two:
            each.train(rows, steps=2, hooks=[Pin()])
        for turn in range(turns):
            secs = {}
            for each in (one, two) if turn % 2 else (two, one):
                times = each.train(rows, steps=STEPS[name]).times
                secs[each] = times["compute"] + times["communication"]
            ratios.append(secs[one] / secs[two])
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def first_steps():
    """In a new process: prints the seconds that ResNet-50's first two steps take in each way."""
    import keras

    def secs(fit, model):
        model.compile("adam", "sparse_categorical_crossentropy")
        began = time.perf_counter()
        fit(model, np.zeros((16, 96, 96, 3), "float32"), np.zeros(16), batch_size=8, verbose=0)
        return time.perf_counter() - began

    def on_workers(*args, **options):
        return raydist.fit(*args, scaling=ScalingConfig(num_workers=2), **options)

    for fit in keras.Model.fit, on_workers:
        secs(fit, keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(2)]))
        print("@", secs(fit, keras.applications.ResNet50(weights=None, input_shape=(96, 96, 3))))


def first_steps_ratio():
    said = subprocess.check_output([sys.executable, __file__, "--first-steps"], text=True)
    alone, ours = (float(line[2:]) for line in said.splitlines() if line.startswith("@ "))
    return [f"{alone:.1f}", f"{ours:.1f}", f"{ours / alone:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=STEPS, default=list(STEPS))
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3, help="of ResNet-50's first steps")
    parser.add_argument("--first-steps", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.first_steps:
        return first_steps()
    firsts = [first_steps_ratio() for _ in range(args.rounds)]
    speeds = [[name, two_over_one(name, args.turns)] for name in args.models]
    for heading, rows in (
        (["model", "2 workers over 1 (quartiles)"], speeds),
        (["ResNet-50 in Keras, s", "through fit, s", "ratio"], firsts),
    ):
        if rows:
            print(report.markdown([heading, *rows]), end="\n\n")
    return None


if __name__ == "__main__":
    main()
