"""A job in a process of its own, which waits after each step until it is told to go on."""

import json
import subprocess
import sys

import numpy as np

import raydist

ROWS, BATCH = 96, 12


def rows():
    x = np.random.default_rng(0).normal(size=(ROWS, 6)).astype("float32")
    return {"x": x, "y": np.sin(x[:, :1]) + x[:, 1:2]}


def model_fn(params):
    import keras

    hidden = [keras.layers.Dense(8, "tanh"), keras.layers.Dropout(params["dropout"])]
    model = keras.Sequential([keras.Input((6,)), *hidden, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 400)), "mse")
    return model


class Pause(raydist.Hook):
    every_steps = 1

    def after_run(self, context):
        workers = [[each.node, each.pid] for each in context.workers]
        print("@", json.dumps({"step": context.step, "workers": workers}), flush=True)
        if sys.stdin.readline() == "stop\n":
            context.stop()


def main(model_dir, workers, dropout=0.0, stall_secs=None, max_steps=None, paused=True):
    """With dropout the rows are shuffled too."""
    from ray.train import ScalingConfig

    count = workers if isinstance(workers, int) else tuple(workers)
    with raydist.Trainer(
        model_fn,
        model_dir,
        params={"dropout": dropout},
        scaling=ScalingConfig(num_workers=count, resources_per_worker={"CPU": 1}),
        checkpoints=raydist.Checkpoints(every_steps=5),
        recovery=raydist.Recovery(max_failures=9, stall_secs=stall_secs),
    ) as trainer:
        data = raydist.Input(rows(), label="y", batch_size=BATCH, shuffle=bool(dropout))
        trainer.train(data, max_steps=max_steps, hooks=[Pause()] if paused else [])
    weights = [each.tolist() for each in trainer.variables().values()]
    print("@", json.dumps({"weights": weights}), flush=True)


class Job:
    """Drives `main`. `popen(command, **options)` decides where that runs."""

    def __init__(self, popen, log, **options):
        code = "import json, sys, stepped; stepped.main(**json.loads(sys.argv[1]))"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with log.open("a") as errors:
            self.process = popen(
                [sys.executable, "-c", code, json.dumps(options)], stderr=errors, **pipes
            )
        self.log, self.steps, self.workers = log, [], []

    def advance(self, count=1):
        for _ in range(count):
            if self.steps:
                self.process.stdin.write("\n")
            said = self._hear()
            self.steps.append(said["step"])
            self.workers = said["workers"]

    def finish(self):
        """Returns the weights."""
        if self.steps:
            self.process.stdin.write("stop\n")
        weights = self._hear()["weights"]
        assert self.process.wait() == 0
        return weights

    def _hear(self):
        for line in self.process.stdout:
            if line.startswith("@ "):
                return json.loads(line[2:])
        raise AssertionError(f"The job has ended:\n{self.log.read_text()[-4000:]}")
