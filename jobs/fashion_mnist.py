"""Trains a CNN with augmentation on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence).

On Debian, `apt-get install dataset-fashion-mnist` puts the data where this looks for it.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from ray.train import ScalingConfig

import raydist

BATCH = 128


def model_fn(params):
    import keras
    from keras import layers

    model = keras.Sequential([keras.Input((28, 28, 1)), layers.Rescaling(1 / 64, offset=-1)])
    for filters in (32, 64):
        model.add(layers.Conv2D(filters, 3, activation="relu"))
        model.add(layers.MaxPooling2D())
    for layer in (layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(10, "softmax")):
        model.add(layer)
    rate = keras.optimizers.schedules.CosineDecay(3e-3, params["steps"])
    model.compile(
        keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


def augment(batch, rng):
    """Mirrors half the images, and moves each by up to a pixel."""
    images, rows = batch["image"], np.arange(len(batch["image"]))
    images = np.where(rng.random((len(rows), 1, 1, 1)) < 0.5, images[:, :, ::-1], images)
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    views = np.lib.stride_tricks.sliding_window_view(padded, (28, 28), axis=(1, 2))
    down, right = rng.integers(0, 3, (2, len(rows)))
    return {"image": views[rows, down, right, 0, ..., None], "label": batch["label"]}


def load(folder, split):
    def read(name, header):
        data = gzip.decompress(Path(folder, f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    return {
        "image": read("images-idx3", 16).reshape(-1, 28, 28, 1),
        "label": read("labels-idx1", 8),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="0 trains in this process")
    parser.add_argument("--accelerator", choices=("cpu", "gpu", "tpu"), default="cpu")
    parser.add_argument(
        "--data",
        default="/usr/share/datasets/fashion-mnist",
        help="a folder with Fashion-MNIST's .gz files",
    )
    parser.add_argument("--model-dir", default="runs/fashion_mnist", help="a folder or a URI")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    uses = {"use_gpu": args.accelerator == "gpu", "use_tpu": args.accelerator == "tpu"}
    if not args.workers and any(uses.values()):
        parser.error("--accelerator needs --workers 1 or more")
    scaling = ScalingConfig(num_workers=args.workers, **uses) if args.workers else None

    rows = load(args.data, "train")
    train = raydist.Input(rows, label="label", batch_size=BATCH, shuffle=True, transform=augment)
    test = raydist.Input(load(args.data, "t10k"), label="label", batch_size=500)
    params = {"steps": args.epochs * -(-len(rows["label"]) // BATCH)}
    with raydist.Trainer(model_fn, args.model_dir, params=params, scaling=scaling) as trainer:
        hooks = [raydist.hooks.TensorBoard()]
        result = trainer.train_and_evaluate(train, test, epochs=args.epochs, hooks=hooks)
    print(f"test accuracy: {result.metrics['val_accuracy']:.1%}")


if __name__ == "__main__":
    main()
