"""Fine-tunes a pretrained ResNet from Hugging Face on Fashion-MNIST: first its head, then all of it.

It needs raydist's `hub` extra. Each worker downloads the model, unless it is in its node's cache.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from ray.train import ScalingConfig

import raydist


def model_fn(params):
    import keras
    import keras_hub
    from keras import layers

    backbone = keras_hub.models.Backbone.from_preset(params["preset"])
    backbone.trainable = params["phase"] == "all"
    for layer in backbone.layers:
        # Small batches would spoil the statistics that it was trained with.
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = False
    image = keras.Input((28, 28, 1))
    # Any smaller, and the last feature maps are smaller than their kernels, which is slow on CPUs.
    scaled = layers.Rescaling(1 / 58, offset=-2)(layers.Resizing(96, 96)(image))
    features = layers.GlobalAveragePooling2D()(backbone(layers.Concatenate()([scaled] * 3)))
    model = keras.Model(image, layers.Dense(10, "softmax", name="head")(features))
    rate = 1e-4 if params["phase"] == "all" else 3e-3
    model.compile(
        keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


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
    parser.add_argument("--model-dir", default="runs/finetune", help="a folder or a URI")
    parser.add_argument("--preset", default="hf://timm/resnet18.a1_in1k")
    parser.add_argument("--steps", type=int, default=20, help="in each phase")
    args = parser.parse_args()
    uses = {"use_gpu": args.accelerator == "gpu", "use_tpu": args.accelerator == "tpu"}
    if not args.workers and any(uses.values()):
        parser.error("--accelerator needs --workers 1 or more")
    scaling = ScalingConfig(num_workers=args.workers, **uses) if args.workers else None

    train = raydist.Input(load(args.data, "train"), label="label", batch_size=64, shuffle=True)
    test = raydist.Input(load(args.data, "t10k"), label="label", batch_size=200)
    before = None
    for phase in ("head", "all"):
        options = {"params": {"preset": args.preset, "phase": phase}, "warm_start": before}
        with raydist.Trainer(
            model_fn, f"{args.model_dir}/{phase}", scaling=scaling, **options
        ) as trainer:
            before = trainer.train(train, max_steps=args.steps).checkpoint
            scores = trainer.evaluate(test, steps=5)
        print(f"{phase}: test accuracy {scores['accuracy']:.1%} on {scores['rows']} rows")


if __name__ == "__main__":
    main()
