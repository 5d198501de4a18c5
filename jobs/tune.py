"""Searches for a learning rate with Ray Tune. ASHA stops the trials that fall behind."""

import argparse
import os

import numpy as np
from ray import tune
from ray.train import ScalingConfig
from sklearn.datasets import load_digits

import raydist


def model_fn(params):
    import keras

    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), keras.layers.Rescaling(1 / 16), *layers])
    model.compile(
        keras.optimizers.SGD(params["rate"]),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    return model


def trial(config, table, folder, scaling, epochs):
    def rows_of(rows, **options):
        return raydist.Input(
            {"x": rows[:, :-1], "y": rows[:, -1]}, label="y", batch_size=64, **options
        )

    cut = len(table) // 4
    valid = rows_of(table[:cut])
    train = rows_of(table[cut:], shuffle=True, drop_remainder=True)
    model_dir = f"{folder}/{tune.get_context().get_trial_id()}"
    with raydist.Trainer(model_fn, model_dir, params=config, scaling=scaling) as trainer:
        trainer.train_and_evaluate(train, valid, epochs=epochs, hooks=[raydist.hooks.Tune()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="0 trains in this process")
    parser.add_argument("--accelerator", choices=("cpu", "gpu", "tpu"), default="cpu")
    parser.add_argument(
        "--data", help="a CSV file with no header: 64 pixels from 0 to 16, then the digit"
    )
    parser.add_argument(
        "--model-dir", default="~/raydist/runs/tune", help="on several nodes, a URI"
    )
    parser.add_argument("--epochs", type=int, default=9)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.3, 0.03, 0.003, 3.0])
    args = parser.parse_args()
    uses = {"use_gpu": args.accelerator == "gpu", "use_tpu": args.accelerator == "tpu"}
    if not args.workers and any(uses.values()):
        parser.error("--accelerator needs --workers 1 or more")
    scaling = ScalingConfig(num_workers=args.workers, **uses) if args.workers else None

    table = (
        np.loadtxt(args.data, delimiter=",")
        if args.data
        else np.column_stack(load_digits(return_X_y=True))
    )
    folder = (
        args.model_dir
        if "://" in args.model_dir
        else os.path.abspath(os.path.expanduser(args.model_dir))
    )
    trainable = tune.with_parameters(
        trial, table=table, folder=folder, scaling=scaling, epochs=args.epochs
    )
    # A trial reserves its workers' resources all at once, so that trials can't block each other.
    bundles = [{}, *[{args.accelerator.upper(): 1}] * args.workers] if scaling else [{"CPU": 1}]
    results = tune.Tuner(
        tune.with_resources(trainable, tune.PlacementGroupFactory(bundles)),
        param_space={"rate": tune.grid_search(args.rates)},
        tune_config=tune.TuneConfig(
            metric="val_accuracy",
            mode="max",
            scheduler=tune.schedulers.ASHAScheduler("epoch", max_t=args.epochs, reduction_factor=3),
        ),
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    ).fit()
    if results.errors:
        raise results.errors[0]
    for each in results:
        scores = each.metrics
        print(
            f"rate {each.config['rate']:g}: {scores['val_accuracy']:.1%} after epoch {scores['epoch']}"
        )


if __name__ == "__main__":
    main()
