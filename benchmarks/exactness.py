"""What the same answer costs: exact noise, global batch norm, and the check at a job's start.

The gaps are far smaller than a shared machine's swings. So two jobs stay warm, and take short turns.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import fashion
import links
import report
import work

import raydist

# Each model's steps in one turn, and the variant that it is compared with.
PAIRS = {"mlp": (150, "uncut"), "dropout": (150, "uncut"), "resnet": (20, "local")}


def model_fn(params):
    import keras

    from raydist.engine.engine import Engine
    from raydist.engine.model.built import BuiltModel

    name, variant, folder = params
    if variant == "uncut":  # Each worker acts as if its rows were the whole batch.
        BuiltModel.is_cut = property(lambda _: False, lambda *_: None)
    probe = Engine._probe

    def timed(engine):
        began = time.perf_counter()
        notes = probe(engine)
        Path(folder, f"check-{engine.built.replicas.rank}").write_text(
            str(time.perf_counter() - began)
        )
        return notes

    Engine._probe = timed
    return work.compile_model(
        keras, work.build(keras, name), work.optimizer(keras.optimizers, name)
    )


def make_trainer(name, variant, folder):
    from ray.train import ScalingConfig

    scaling = ScalingConfig(
        num_workers=work.WORKERS, resources_per_worker={"CPU": 0.5}, placement_strategy="SPREAD"
    )
    config = raydist.Config(batch_norm="local" if variant == "local" else None)
    params = name, variant, folder
    return raydist.Trainer(
        model_fn, Path(folder, variant), params=params, scaling=scaling, config=config
    )


def rows_for(name, data):
    x, y = work.clicks() if name == "recommender" else fashion.load(data)
    return raydist.Input(
        {"x": x, "label": y}, label="label", batch_size=work.BATCH, drop_remainder=True
    )


def speed_ratio(name, data, turns):
    (steps, other), rows = PAIRS[name], rows_for(name, data)
    with (
        tempfile.TemporaryDirectory() as folder,
        make_trainer(name, "exact", folder) as exact,
        make_trainer(name, other, folder) as inexact,
    ):
        ratios = []
        for turn in range(turns + 1):
            secs = {}
            for trainer in (exact, inexact) if turn % 2 else (inexact, exact):
                times = trainer.train(rows, steps=steps).times
                secs[trainer] = times["compute"] + times["communication"]
            ratios += [secs[inexact] / secs[exact]] if turn else []
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:.2f} of {other} ({low:.2f} to {high:.2f})"


def check_secs(name, data):
    with tempfile.TemporaryDirectory() as folder, make_trainer(name, "exact", folder) as trainer:
        trainer.train(rows_for(name, data), steps=1)
        return f"{max(float(each.read_text()) for each in Path(folder).glob('check-*')):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=fashion.DEBIAN)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--speed", nargs="*", choices=PAIRS, default=list(PAIRS))
    models = list(work.PLANS | PAIRS)
    parser.add_argument("--check", nargs="*", choices=models, default=models)
    parser.add_argument("--link", choices=links.LINKS, help="between two hosts; needs root")
    args = parser.parse_args()
    if args.link:
        flags = ["--data", args.data, "--turns", str(args.turns), "--check", "--speed", *args.speed]
        with links.linked(args.link) as cluster:
            print(cluster.head.run(sys.executable, Path(__file__).absolute(), *flags))
        return
    speeds = [[name, speed_ratio(name, args.data, args.turns)] for name in args.speed]
    checks = [[name, check_secs(name, args.data)] for name in args.check]
    for heading, rows in (("speed (quartiles)", speeds), ("the check, s", checks)):
        if rows:
            print(report.markdown([["model", heading], *rows]), end="\n\n")


if __name__ == "__main__":
    main()
