"""`raydist.fit` on arrays, with its default settings. "own_step" gives the model a `train_step`."""

import keras
import numpy as np
import tensorflow as tf
import work
from ray.train import ScalingConfig
from with_raydist import Marks, StopOnceAt

import raydist


class OwnStep(keras.Model):
    """The work of Keras's step, as its guide writes it."""

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            predicted = self(x, training=True)
            loss = self.compute_loss(y=y, y_pred=predicted)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        for metric in self.metrics:
            metric.update_state(*[loss] if metric.name == "loss" else [y, predicted])
        return self.get_metrics_result()


def main():
    args = work.arguments()
    plan, model = work.PLANS[args.model], work.build(keras, args.model)
    if args.variant == "own_step":
        model = OwnStep(model.input, model.output)
    work.compile_model(keras, model, work.optimizer(keras.optimizers, args.model))
    x, y = np.load(f"{args.data}.npz").values()
    marks, losses, steps = Marks(plan), Losses(), plan.warm + plan.timed
    raydist.fit(
        model,
        x,
        y,
        batch_size=work.BATCH,
        epochs=-(-steps * work.BATCH // len(x)),
        scaling=ScalingConfig(num_workers=work.workers(), use_gpu=work.on_gpus()),
        hooks=[marks, StopOnceAt(step=plan.warm), raydist.hooks.StopAt(step=steps), losses],
    )
    marks.clock.write(args.scratch, losses.total / steps, **marks.figures())


class Losses(raydist.Hook):
    """The sum of all steps' losses, from the mean over each epoch."""

    ended = total = first = 0

    def after_run(self, context):
        self.total = self.ended + context.logs["loss"] * (context.step - self.first)
        if context.ends_epoch:
            self.ended, self.first = self.total, context.step


if __name__ == "__main__":
    main()
