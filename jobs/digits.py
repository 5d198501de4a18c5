"""Trains a small network on scikit-learn's handwritten digits, and prints its test accuracy."""

import argparse

import numpy as np
from ray.train import ScalingConfig
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import raydist


def model_fn():
    import keras  # Only workers need it, and the driver starts sooner without.

    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Rescaling(1 / 16),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="0 trains in this process")
    parser.add_argument("--accelerator", choices=("cpu", "gpu", "tpu"), default="cpu")
    parser.add_argument(
        "--data", help="a CSV file with no header: 64 pixels from 0 to 16, then the digit"
    )
    parser.add_argument("--model-dir", default="runs/digits", help="a folder or a URI")
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()
    uses = {"use_gpu": args.accelerator == "gpu", "use_tpu": args.accelerator == "tpu"}
    if not args.workers and any(uses.values()):
        parser.error("--accelerator needs --workers 1 or more")
    scaling = ScalingConfig(num_workers=args.workers, **uses) if args.workers else None

    if args.data:
        table = np.loadtxt(args.data, delimiter=",")
        pixels, digits = table[:, :-1], table[:, -1].astype(int)
    else:
        pixels, digits = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(pixels, digits, stratify=digits, random_state=0)
    train = raydist.Input({"pixels": x, "digit": y}, label="digit", batch_size=64, shuffle=True)
    test = raydist.Input({"pixels": test_x, "digit": test_y}, label="digit", batch_size=256)

    with raydist.Trainer(model_fn, args.model_dir, scaling=scaling) as trainer:
        trainer.train(train, epochs=args.epochs)
        scores = trainer.evaluate(test)
    print(f"test accuracy: {scores['accuracy']:.1%} on {scores['rows']} rows")


if __name__ == "__main__":
    main()
