"""Flags anomalies with an autoencoder and a threshold that is found in one distributed pass.

By default it learns the benign tumours of the Wisconsin breast cancer data that scikit-learn has.
"""

import argparse

import numpy as np
from ray.train import ScalingConfig
from sklearn.datasets import load_breast_cancer

import raydist


def autoencoder(params):
    import keras

    width = params["width"]
    model = keras.Sequential(
        [keras.Input((width,)), keras.layers.Dense(12, "tanh"), keras.layers.Dense(width)]
    )
    model.compile(keras.optimizers.Adam(0.01), "mse")
    return model


def thresholder(params):
    """Its step has no gradient: it adds to sums that each replica keeps for itself."""
    import tensorflow as tf

    model = autoencoder(params)
    # The count of errors, their sum, and the sum of their squares.
    moments = tf.Variable(
        np.zeros(3),
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
    )

    def errors(batch):
        squares = tf.square(model(batch.inputs) - batch.inputs)
        return tf.cast(tf.reduce_mean(squares, axis=1), tf.float64)

    def train_step(batch):
        powers = errors(batch)[:, None] ** [0, 1, 2]
        moments.assign_add(tf.reduce_sum(powers * tf.cast(batch.weights, tf.float64)[:, None], 0))

    def predict_step(batch):
        error = errors(batch)
        return {"error": error, "is_anomaly": error > threshold(moments, params["k"])}

    return raydist.ModelSpec(
        model, train_step=train_step, predict_step=predict_step, state={"moments": moments}
    )


def threshold(moments, k):
    mean = moments[1] / moments[0]
    return mean + k * (moments[2] / moments[0] - mean**2) ** 0.5


def load(path):
    """The rows, scaled by the normal ones, and which of them are normal."""
    if path:
        table = np.loadtxt(path, delimiter=",")
        rows, is_normal = table[:, :-1], table[:, -1] == 1
    else:
        rows, is_normal = load_breast_cancer(return_X_y=True)
        is_normal = is_normal == 1
    scaled = (rows - rows[is_normal].mean(0)) / (rows[is_normal].std(0) + 1e-9)
    return scaled.astype("float32"), is_normal


def fit(make_trainer, normal, k, epochs):
    """Returns the Trainer of the second phase, whose checkpoint holds the threshold."""
    params = {"width": normal.shape[1], "k": k}
    with make_trainer(autoencoder, "autoencoder", params=params) as trainer:
        data = raydist.Input({"x": normal}, features="x", label="x", batch_size=32, shuffle=True)
        trained = raydist.WarmStart(trainer.train(data, epochs=epochs).checkpoint, include="dense")
    with make_trainer(thresholder, "threshold", params=params, warm_start=trained) as trainer:
        trainer.train(raydist.Input({"x": normal}, batch_size=89), epochs=1)
    return trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="0 trains in this process")
    parser.add_argument("--accelerator", choices=("cpu", "gpu", "tpu"), default="cpu")
    parser.add_argument(
        "--data", help="a CSV file of numbers with no header, whose last is 1 if the row is normal"
    )
    parser.add_argument("--model-dir", default="runs/anomaly_threshold", help="a folder or a URI")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("-k", type=float, default=3, help="standard deviations above the mean")
    args = parser.parse_args()
    uses = {"use_gpu": args.accelerator == "gpu", "use_tpu": args.accelerator == "tpu"}
    if not args.workers and any(uses.values()):
        parser.error("--accelerator needs --workers 1 or more")
    scaling = ScalingConfig(num_workers=args.workers, **uses) if args.workers else None

    def make_trainer(model_fn, phase, **options):
        return raydist.Trainer(model_fn, f"{args.model_dir}/{phase}", scaling=scaling, **options)

    rows, is_normal = load(args.data)
    trainer = fit(make_trainer, rows[is_normal], args.k, args.epochs)
    predictions = trainer.predict(raydist.Input({"x": rows}, batch_size=256))
    flagged = predictions.take_batch(len(rows))["is_anomaly"]
    print(f"threshold: {threshold(trainer.variables()['moments'], args.k):.4f}")
    print(
        f"flagged: {flagged[~is_normal].mean():.1%} of anomalies, "
        f"{flagged[is_normal].mean():.1%} of normal rows"
    )


if __name__ == "__main__":
    main()
