"""A job in a process of its own, which waits after each step until it is told to go on."""

import hashlib
import json
import subprocess
import sys

import numpy as np

import raydist

ROWS, BATCH, SAVE_STEPS = 96, 12, 5
# Of a large table, only one row in so many is used.
SPACING = 1000


def rows():
    x = np.random.default_rng(0).normal(size=(ROWS, 6)).astype("float32")
    return {"x": x, "y": np.sin(x[:, :1]) + x[:, 1:2]}


def model_fn(params):
    import keras

    layers, ops = keras.layers, keras.ops
    x = features = keras.Input((6,))
    if params.get("large"):  # 38 MB with its slots, and a frozen layer.
        ids = ops.cast(ops.abs(x[:, :2]) * 40, "int32") % 100 * SPACING
        table = raydist.layers.ShardedEmbedding(100 * SPACING, 32)
        frozen = layers.Dense(6, trainable=False)(layers.Dense(512, trainable=False)(x))
        features = layers.Concatenate()([frozen, layers.Flatten()(table(ids))])
    hidden = layers.Dropout(params["dropout"])(layers.Dense(8, "tanh")(features))
    model = keras.Model(x, layers.Dense(1)(hidden))
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 400)), "mse")
    return model


class Pause(raydist.Hook):
    every_steps = 1

    def after_run(self, context):
        workers = [[each.node, each.pid] for each in context.workers]
        print("@", json.dumps({"step": context.step, "workers": workers}), flush=True)
        if sys.stdin.readline() == "stop\n":
            context.stop()


def make_trainer(model_dir, workers, dropout=0.0, large=False, stall_secs=None, cpus=1):
    from ray.train import ScalingConfig

    count = workers if isinstance(workers, int) else tuple(workers)
    return raydist.Trainer(
        model_fn,
        model_dir,
        params={"dropout": dropout, "large": large},
        scaling=ScalingConfig(num_workers=count, resources_per_worker={"CPU": cpus}),
        config=raydist.Config(shard_optimizer=large),
        checkpoints=raydist.Checkpoints(every_steps=SAVE_STEPS),
        recovery=raydist.Recovery(max_failures=9, stall_secs=stall_secs),
    )


def data(dropout):
    """With dropout the rows are shuffled too."""
    return raydist.Input(rows(), label="y", batch_size=BATCH, shuffle=bool(dropout))


def used(weights):
    return [each[::SPACING] if len(each) > SPACING else each for each in weights]


def digest(weights):
    return hashlib.sha256(b"".join(each.tobytes() for each in weights)).hexdigest()


def main(**options):
    with make_trainer(**options) as trainer:
        trainer.train(data(options.get("dropout")), hooks=[Pause()])
    weights = trainer.variables().values()
    ended = {"weights": [each.tolist() for each in used(weights)], "digest": digest(weights)}
    print("@", json.dumps(ended), flush=True)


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
        self._is_waiting = False

    def release(self):
        """It goes on to its next step meanwhile."""
        if self._is_waiting:
            self.process.stdin.write("\n")
        self._is_waiting = False

    def advance(self, count=1):
        for _ in range(count):
            self.release()
            said, self._is_waiting = self._hear(), True
            self.steps.append(said["step"])
            self.workers = said["workers"]

    def finish(self):
        """Returns the weights that are used, and a digest of all."""
        if self.steps:
            self.process.stdin.write("stop\n")
        ended = self._hear()
        assert self.process.wait() == 0
        return ended

    def _hear(self):
        for line in self.process.stdout:
            if line.startswith("@ "):
                return json.loads(line[2:])
        raise AssertionError(f"The job has ended:\n{self.log.read_text()[-4000:]}")
