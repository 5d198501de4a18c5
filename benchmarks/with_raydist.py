"""raydist with its default settings, from Parquet."""

import work
from ray.train import ScalingConfig

import raydist


def model_fn(params):
    import keras

    return work.compile_model(keras, work.build(keras, params), "adam")


class Marks(raydist.Hook):
    def __init__(self, clock):
        self._clock = clock

    def after_run(self, context):
        self._clock.mark(context.step)


def main():
    args = work.arguments()
    plan = work.PLANS[args.model]
    clock = work.Clock(plan)
    data = raydist.Input(args.data, label="label", batch_size=work.BATCH, shuffle=True)
    scaling = ScalingConfig(num_workers=work.WORKERS)
    with raydist.Trainer(
        model_fn, args.scratch / "job", params=args.model, scaling=scaling
    ) as trainer:
        # The second hook does nothing but end a run where the clock starts.
        hooks = [Marks(clock), raydist.Hook(every_steps=plan.warm)]
        result = trainer.train(data, max_steps=plan.warm + plan.timed, hooks=hooks)
    clock.write(args.scratch, result.history["loss"].to_numpy().mean())


if __name__ == "__main__":
    main()
