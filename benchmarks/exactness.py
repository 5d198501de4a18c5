"""What global batch norm costs, against `batch_norm="local"`.

The gap is far smaller than a shared machine's swings. So two jobs stay warm, and take short turns.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import fashion
import links
import work

import raydist

STEPS = 20


def model_fn():
    import keras

    return work.compile_model(keras, work.build(keras, "resnet"), keras.optimizers.Adam())


def make_trainer(batch_norm, folder):
    from ray.train import ScalingConfig

    scaling = ScalingConfig(
        num_workers=work.WORKERS, resources_per_worker={"CPU": 0.5}, placement_strategy="SPREAD"
    )
    config = raydist.Config(batch_norm=batch_norm)
    return raydist.Trainer(model_fn, Path(folder, batch_norm), scaling=scaling, config=config)


def speed_ratio(data, turns):
    x, y = fashion.load(data)
    rows = raydist.Input(
        {"x": x, "label": y}, label="label", batch_size=work.BATCH, drop_remainder=True
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        make_trainer("global", folder) as exact,
        make_trainer("local", folder) as inexact,
    ):
        ratios = []
        for turn in range(turns + 1):
            secs = {}
            for trainer in (exact, inexact) if turn % 2 else (inexact, exact):
                times = trainer.train(rows, steps=STEPS).times
                secs[trainer] = times["compute"] + times["communication"]
            ratios += [secs[inexact] / secs[exact]] if turn else []
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:.2f} of the speed of local batch norm ({low:.2f} to {high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=fashion.DEBIAN)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--link", choices=links.LINKS, help="between two hosts; needs root")
    args = parser.parse_args()
    if args.link:
        flags = ["--data", args.data, "--turns", str(args.turns)]
        with links.linked(args.link) as cluster:
            print(cluster.head.run(sys.executable, Path(__file__).absolute(), *flags))
    else:
        print(speed_ratio(args.data, args.turns))


if __name__ == "__main__":
    main()
