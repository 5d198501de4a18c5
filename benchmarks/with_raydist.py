"""raydist from Parquet, with its default settings, logging and TensorBoard.

Variants: "one" has one worker, "limit" leaves out the all-reduce, and "bfloat16", "float16" and
"xla" switch on that option.
"""

import os

import ray
import work

import raydist


def model_fn(params):
    import keras

    name, variant = params
    if variant == "limit":
        from raydist.engine.comm import gradients

        gradients.all_reduce = lambda comm, values, *_, **__: list(values)
    optimizer = work.optimizer(keras.optimizers, name)
    return work.compile_model(
        keras, work.build(keras, name), optimizer, jit_compile=variant == "xla"
    )


class Marks(raydist.Hook):
    def __init__(self, plan):
        self._plan, self.clock, self._times = plan, work.Clock(plan), []

    def after_run(self, context):
        self.clock.mark(context.step)
        if context.step in (self._plan.warm, self._plan.warm + self._plan.timed):
            self._times.append(context.times)
            chief = context.workers[0]
            is_here = chief.node == ray.util.get_node_ip_address()
            self._memory = work.memory_mb(chief.pid) if is_here else None

    def figures(self):
        first, last = self._times
        spent = {kind: last[kind] - first[kind] for kind in last}
        shares = {f"{kind}_share": each / sum(spent.values()) for kind, each in spent.items()}
        return {"memory_mb": self._memory, **shares}


class StopOnceAt(raydist.hooks.StopAt):
    """Ends a run where the clock starts, and does nothing else."""

    def before_run(self, context):
        pass


def make_trainer(model, variant, folder, workers=None):
    from ray.train import ScalingConfig

    config = raydist.Config(
        gradient_dtype=variant if variant.endswith("16") else None,
        **{"shard_optimizer": False} if variant == "limit" else {},
    )
    count = workers or (1 if variant == "one" else work.workers())
    scaling = ScalingConfig(num_workers=count, use_gpu=work.on_gpus())
    return raydist.Trainer(
        model_fn, folder, params=(model, variant), scaling=scaling, config=config
    )


def main():
    args = work.arguments()
    plan = work.PLANS[args.model]
    marks = Marks(plan)
    data = raydist.Input(args.data, label="label", batch_size=work.BATCH, shuffle=True)
    with make_trainer(args.model, args.variant, args.scratch / "job") as trainer:
        hooks = [marks, StopOnceAt(step=plan.warm), raydist.hooks.TensorBoard()]
        result = trainer.train(data, max_steps=plan.warm + plan.timed, hooks=hooks)
        figures = marks.figures()
        if os.path.isdir(held_out := f"{args.data}-test"):
            scores = trainer.evaluate(raydist.Input(held_out, label="label", batch_size=1000))
            figures["accuracy"] = scores["accuracy"]
    marks.clock.write(args.scratch, result.history["loss"].to_numpy().mean(), **figures)


if __name__ == "__main__":
    main()
