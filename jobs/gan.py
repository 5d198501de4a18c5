"""Trains a GAN on scikit-learn's handwritten digits, with two optimizers in a custom step."""

import argparse

import numpy as np
from ray.train import ScalingConfig
from sklearn.datasets import load_digits

import raydist

NOISE = 16


def model_fn():
    import keras
    import tensorflow as tf

    def network(name, inputs, outputs, activation):
        hidden = keras.layers.Dense(128, "leaky_relu")
        return keras.Sequential(
            [keras.Input((inputs,)), hidden, keras.layers.Dense(outputs, activation)], name=name
        )

    generator, critic = network("generator", NOISE, 64, "sigmoid"), network("critic", 64, 1, None)
    optimizers = {name: keras.optimizers.Adam(1e-3, beta_1=0.5) for name in ("generator", "critic")}
    seeds = keras.random.SeedGenerator(0)

    def train_step(batch):
        def mean(values):
            """This replica's term of the mean over the global batch."""
            return tf.reduce_sum(values[:, 0] * batch.weights) / batch.global_size

        real = batch.features["pixels"]
        noise = keras.random.normal((keras.ops.shape(real)[0], NOISE), seed=seeds)
        with tf.GradientTape(persistent=True) as tape:
            on_fake, on_real = critic(generator(noise)), critic(real)
            losses = {
                generator: mean(tf.nn.softplus(-on_fake)),
                critic: mean(tf.nn.softplus(on_fake) + tf.nn.softplus(-on_real)),
            }
        grads = {net: tape.gradient(loss, net.trainable_weights) for net, loss in losses.items()}
        for net in losses:
            raydist.apply_gradients(optimizers[net.name], grads[net], net.trainable_weights)
        return {f"{net.name}_loss": loss for net, loss in losses.items()}

    state = {"critic": critic, "seeds": seeds}
    return raydist.ModelSpec(generator, optimizer=optimizers, train_step=train_step, state=state)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2, help="0 trains in this process")
    parser.add_argument("--accelerator", choices=("cpu", "gpu", "tpu"), default="cpu")
    parser.add_argument(
        "--data", help="a CSV file with no header, whose rows start with 64 pixels from 0 to 16"
    )
    parser.add_argument("--model-dir", default="runs/gan", help="a folder or a URI")
    parser.add_argument("--epochs", type=int, default=100)
    args = parser.parse_args()
    uses = {"use_gpu": args.accelerator == "gpu", "use_tpu": args.accelerator == "tpu"}
    if not args.workers and any(uses.values()):
        parser.error("--accelerator needs --workers 1 or more")
    scaling = ScalingConfig(num_workers=args.workers, **uses) if args.workers else None

    real = (np.loadtxt(args.data, delimiter=",")[:, :64] if args.data else load_digits().data) / 16
    with raydist.Trainer(model_fn, args.model_dir, scaling=scaling) as trainer:
        trainer.train(
            raydist.Input({"pixels": real}, batch_size=64, shuffle=True), epochs=args.epochs
        )
    noise = np.random.default_rng(0).normal(size=(1000, NOISE))
    fake = trainer.load_model()(noise).numpy()
    for row in np.hstack(fake[:8].reshape(-1, 8, 8)):
        print("".join(" .+#"[min(int(pixel * 4), 3)] for pixel in row))
    for name, of in (("mean", np.mean), ("spread", np.std)):
        gap = np.abs(of(fake, axis=0) - of(real, axis=0)).mean()
        print(f"a pixel's {name} is off by {gap:.3f}")


if __name__ == "__main__":
    main()
