"""Today's speed as a ratio to an earlier commit's, in training and in reading input.

A shared machine's swings are far larger than the gaps of interest. So each version keeps a process
with its own Ray and warm workers, and the two take short turns. See docs/performance.md.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fashion
import inputs
import numpy as np
import pandas as pd
import report
import work
from ray.train import ScalingConfig
from run import ENVIRONMENT, RELEASE, release_in

import raydist

TODAY = Path(__file__).absolute().parents[1]
SCALING = ScalingConfig(num_workers=work.WORKERS)
# With a single layer and large batches, the time goes into the input.
INPUT_BATCH = 1024
TABLE_ROWS, TABLE_COLUMNS = 200_000, 12


class Clock(raydist.Hook):
    """Times a call's steps, from the end of its first run."""

    def __init__(self):
        self._marks = []

    def after_run(self, context):
        self._marks.append((time.perf_counter(), context.step))

    def step_secs(self):
        seconds, steps = np.subtract(self._marks[-1], self._marks[0])
        return seconds / steps


def model_fn(params):
    import keras

    name, code = params
    assert Path(raydist.__file__).is_relative_to(code), f"{raydist.__file__} is not from {code}"
    model = work.build(keras, name) if name else keras.Sequential([keras.layers.Dense(10)])
    return work.compile_model(keras, model, work.optimizer(keras.optimizers, name))


def make_trainer(model, code):
    return raydist.Trainer(
        model_fn, tempfile.mkdtemp(dir="."), params=(model, code), scaling=SCALING
    )


def training(model, steps):
    """Returns a case: a context that gives a function, which takes one turn with some hooks."""

    @contextlib.contextmanager
    def case(data, code):
        clicks = dict(zip(("x", "label"), work.clicks(), strict=True))
        rows = inputs.rows_of(clicks if model == "recommender" else data / "parquet")
        with make_trainer(model, code) as trainer:
            yield lambda hooks: trainer.train(rows, steps=steps, hooks=hooks)

    return case


def fitting(name, steps, *, is_stored=False):
    """Returns the case of `fit` on arrays, whose workers stay warm from call to call."""

    @contextlib.contextmanager
    def case(data, code):
        model = model_fn((name, code))
        x, y = (each[: steps * work.BATCH] for each in np.load(data / "arrays.npz").values())
        options = {"batch_size": work.BATCH, "verbose": 0, "scaling": SCALING}
        options["model_dir"] = tempfile.mkdtemp(dir=".") if is_stored else None
        yield lambda hooks: raydist.fit(model, x, y, hooks=hooks, **options)

    return case


def reading(make_input, model=""):
    """Returns a case whose turns each open the input anew, and train one more epoch on it."""

    @contextlib.contextmanager
    def case(data, code):
        epochs = iter(range(1, sys.maxsize))
        with make_trainer(model, code) as trainer:
            yield lambda hooks: trainer.train(make_input(data), epochs=next(epochs), hooks=hooks)

    return case


def first_epoch(name):
    """Returns a case whose turns each are a new job's first epoch, which also sums up the rows."""

    @contextlib.contextmanager
    def case(data, code):
        model = model_fn(("", code))

        def turn(hooks):
            options = {"verbose": 0, "scaling": SCALING, "model_dir": tempfile.mkdtemp(dir=".")}
            raydist.fit(model, inputs.rows_of(data / name, INPUT_BATCH), hooks=hooks, **options)

        yield turn

    return case


@contextlib.contextmanager
def arrays(data, code):
    """Each turn trains one more epoch on the same `Input` of arrays."""
    x, y = np.load(data / "arrays.npz").values()
    rows, epochs = inputs.rows_of({"x": x, "label": y}, work.BATCH), iter(range(1, sys.maxsize))
    with make_trainer("mlp", code) as trainer:
        yield lambda hooks: trainer.train(rows, epochs=next(epochs), hooks=hooks)


def files(name, **options):
    return reading(lambda data: inputs.rows_of(data / name, INPUT_BATCH, **options))


def stream(data):
    def rows():
        import ray.data

        return ray.data.read_parquet(data / "parquet")

    return inputs.rows_of(rows, INPUT_BATCH, stream=True)


def pipeline(data, batch_size=INPUT_BATCH):
    def input_fn():
        import tensorflow as tf

        x, y = np.load(data / "arrays.npz").values()
        return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(10_000).batch(batch_size)

    return raydist.Input(input_fn)


def own_pipelines(data):
    def input_fn(context):
        import tensorflow as tf

        own = slice(context.input_pipeline_id, None, context.num_input_pipelines)
        x, y = (each[own] for each in np.load(data / "arrays.npz").values())
        rows = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(10_000)
        return rows.batch(context.get_per_replica_batch_size(work.BATCH))

    return raydist.Input(input_fn)


CASES = {
    "trainer": training("mlp", 469),
    "trainer_wide": training("wide", 30),
    "trainer_cnn": training("cnn", 50),
    "trainer_deep": training("deep", 150),
    "trainer_transformer": training("transformer", 50),
    "trainer_recommender": training("recommender", 400),
    "fit": fitting("mlp", 468),
    "fit_stored": fitting("mlp", 468, is_stored=True),
    "fit_normed": fitting("normed", 50),
    "parquet": files("parquet"),
    "csv": files("table.csv"),
    "jsonl": files("table.jsonl"),
    "tfrecord": files("records", transform=inputs.from_bytes),
    "new_parquet": first_epoch("parquet"),
    "new_csv": first_epoch("table.csv"),
    "arrays": arrays,
    "stream": reading(stream),
    "input_fn": reading(pipeline),
    "trainer_input_fn": reading(lambda data: pipeline(data, work.BATCH), "mlp"),
    "context": reading(own_pipelines),
}


def write_data(source, folder):
    images, labels = fashion.load(source)
    fashion.write_parquet(images, labels, folder / "parquet")
    np.savez(folder / "arrays", images, labels)
    inputs.write_records(images, labels, folder / "records")
    rng = np.random.default_rng(work.SEED)
    table = pd.DataFrame(rng.normal(size=(TABLE_ROWS, TABLE_COLUMNS)).round(4)).add_prefix("x")
    table["label"] = rng.choice([f"class {each}" for each in range(10)], TABLE_ROWS)
    table.to_csv(folder / "table.csv", index=False)
    table.to_json(folder / "table.jsonl", orient="records", lines=True)


def take_turns(data, code, answers):
    """In one version's process: takes a turn for each case's name that arrives on stdin."""
    with contextlib.ExitStack() as stack, open(int(answers), "w", buffering=1) as pipe:
        current = None
        for name in map(str.strip, sys.stdin):
            if name != current:
                stack.close()
                current, turn = name, stack.enter_context(CASES[name](Path(data), code))
            clock, began = Clock(), time.perf_counter()
            turn([clock])
            print(json.dumps([clock.step_secs(), time.perf_counter() - began]), file=pipe)


@contextlib.contextmanager
def version(code, data):
    """Starts a process on the raydist in `code`, and gives a function that has it take a turn."""
    ours, theirs = os.pipe()
    # Ray's workers import from the driver's folder first, so that must not be a checkout.
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        process = subprocess.Popen(
            [sys.executable, Path(__file__).absolute(), "--one", data, code, str(theirs)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            text=True,
            cwd=folder,
            env={**ENVIRONMENT, **os.environ, "PYTHONPATH": str(code)},
            pass_fds=[theirs],
        )
        os.close(theirs)

        def turn(name):
            print(name, file=process.stdin, flush=True)
            if not (answer := answers.readline()):
                raise SystemExit(f"{name} failed on {code}:\n{Path(log.name).read_text()[-4000:]}")
            return json.loads(answer)

        with open(ours) as answers, process:
            yield turn


def compare(name, today, earlier, turns):
    """Returns today's and the earlier times, by turn. The first two turns only warm up."""
    times = {today: [], earlier: []}
    for number in range(turns + 2):
        for turn in (today, earlier) if number % 2 else (earlier, today):
            times[turn].append(turn(name))
    return times[today][2:], times[earlier][2:]


def summary(name, today, earlier):
    cells = []
    for ratios in np.transpose(np.divide(earlier, today)):
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        cells.append(f"{middle:.3f} ({low:.3f} to {high:.3f})")
    return [name, *cells, f"{np.median(today, axis=0)[1]:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default=RELEASE, help="the earlier commit")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--turns", type=int, default=10, help="for each case, in each round")
    parser.add_argument("--rounds", type=int, default=2, help="each has new processes")
    parser.add_argument(
        "--data", default=fashion.DEBIAN, help="a folder with Fashion-MNIST's .gz files"
    )
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        return take_turns(*args.one)
    if args.turns < 2 or args.rounds < 1:
        parser.error("Quartiles need a round of 2 turns or more.")
    times = {name: ([], []) for name in args.cases}
    with tempfile.TemporaryDirectory() as folder:
        release = release_in(folder, args.against)
        write_data(args.data, Path(folder))
        for number in range(1, args.rounds + 1):
            with version(TODAY, folder) as today, version(release, folder) as earlier:
                for name in args.cases:
                    found = compare(name, today, earlier, args.turns)
                    print(f"round {number}:", *summary(name, *found), sep="  ", file=sys.stderr)
                    for all_rounds, this_round in zip(times[name], found, strict=True):
                        all_rounds += this_round
    heading = [f"speed against {args.against}", "steps (quartiles)", "whole call", "a call, s"]
    print(report.markdown([heading, *(summary(name, *times[name]) for name in args.cases)]))
    return None


if __name__ == "__main__":
    main()
