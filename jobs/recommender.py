"""Trains a recommender whose tables of users and items are spread over the workers, and exports it.

By default it makes up clicks from hidden tastes. Of its tables' rows, as with hashed ids, few are used.
"""

import argparse

import numpy as np
from ray.train import ScalingConfig

import raydist

FEATURES = ["user", "item"]


def model_fn(params):
    import keras
    from keras import layers

    inputs = {name: keras.Input((), dtype="int64", name=name) for name in FEATURES}
    user, item = (
        raydist.layers.ShardedEmbedding(params["rows"], 16, name=f"{name}s")(inputs[name])
        for name in FEATURES
    )
    hidden = layers.Dense(32, "relu")(layers.Concatenate()([user, item]))
    logit = layers.Dot(1)([user, item]) + layers.Dense(1)(hidden)
    model = keras.Model(inputs, layers.Activation("sigmoid")(logit))
    optimizer = keras.optimizers.Adam(0.02, global_clipnorm=1.0)
    model.compile(optimizer, "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    return model


def made_up_clicks(table_rows, count=60_000):
    """The rows for training and for validation."""
    rng = np.random.default_rng(0)
    ids, tastes = rng.choice(table_rows, (2, 500), replace=False), rng.normal(size=(2, 500, 4))
    user, item = rng.integers(0, 500, (2, count))
    liking = (tastes[0, user] * tastes[1, item]).sum(1) + rng.normal(0, 0.5, count)
    columns = {"user": ids[0, user], "item": ids[1, item], "click": (liking > 0).astype("float32")}
    parts = slice(count // 10, None), slice(count // 10)
    return [{name: values[part] for name, values in columns.items()} for part in parts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="0 trains in this process")
    parser.add_argument("--accelerator", choices=("cpu", "gpu"), default="cpu")
    parser.add_argument(
        "--data", nargs=2, metavar=("TRAIN", "VALID"), help="files with user, item and click"
    )
    parser.add_argument("--table-rows", type=int, default=200_000, help="above every id")
    parser.add_argument("--model-dir", default="runs/recommender", help="a folder or a URI")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    use_gpu = args.accelerator == "gpu"
    if use_gpu and not args.workers:
        parser.error("--accelerator needs --workers 1 or more")
    scaling = ScalingConfig(num_workers=args.workers, use_gpu=use_gpu) if args.workers else None

    train, valid = (
        raydist.Input(source, features=FEATURES, label="click", batch_size=1024, shuffle=shuffle)
        for source, shuffle in zip(
            args.data or made_up_clicks(args.table_rows), (True, False), strict=True
        )
    )
    params = {"rows": args.table_rows}
    with raydist.Trainer(model_fn, args.model_dir, params=params, scaling=scaling) as trainer:
        result = trainer.train_and_evaluate(train, valid, epochs=args.epochs)
        trainer.export(f"{args.model_dir}/export")
    print(f"validation AUC: {result.metrics['val_auc']:.3f}")


if __name__ == "__main__":
    main()
