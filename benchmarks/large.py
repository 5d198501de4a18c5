"""Large models on 2 workers: the sharded update's speed, who holds the state, and what saving costs."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import exactness
import fashion
import numpy as np
import report
import work

import raydist
from raydist.runtime import connection

WIDTH = 2048
# With Adam, each layer is 50 MB of state.
LAYERS = {"tiny": 0, "400 MB": 8, "1 GB": 20}


def stack(params):
    import keras

    layers = keras.layers
    width = WIDTH if params["layers"] else 8
    base = [
        layers.Dense(width, "tanh", trainable=not params.get("frozen"))
        for _ in range(params["layers"])
    ]
    model = keras.Sequential([keras.Input((8,)), layers.Dense(width), *base, layers.Dense(1)])
    model.compile(keras.optimizers.Adam(1e-5), "mse")
    return model


def rows():
    x = np.random.default_rng(work.SEED).normal(size=(4096, 8)).astype("float32")
    return raydist.Input({"x": x, "y": x[:, :1]}, label="y", batch_size=work.BATCH)


def make_trainer(model_fn, folder, params, **options):
    from ray.train import ScalingConfig

    scaling = ScalingConfig(num_workers=work.WORKERS, resources_per_worker={"CPU": 0.5})
    return raydist.Trainer(model_fn, folder, params=params, scaling=scaling, **options)


def on_workers(trainer, fn):
    """`fn(a worker's built model)`, by rank."""
    import ray

    actors = trainer._executor.group._actors
    return ray.get(
        [each.__ray_call__.remote(lambda x: fn(x._worker._engine.built)) for each in actors]
    )


def named(params):
    import keras

    return work.compile_model(keras, work.build(keras, params), keras.optimizers.Adam())


class Relay(raydist.Hook):
    """Times a turn of steps, and then waits for the other job to take one."""

    def __init__(self, steps, barrier, is_second):
        self.every_steps, self._barrier, self._is_second = steps, barrier, is_second
        self.secs, self._began = [], None

    def after_run(self, context):
        if self._began:
            self.secs.append(time.monotonic() - self._began)
            self._barrier.wait()
        elif self._is_second:
            self._barrier.wait()
        self._barrier.wait()
        self._began = time.monotonic()

    def end(self, context):
        if not self._is_second:
            self._barrier.wait()


def speed(args):
    """Two jobs stay warm, and take short turns."""
    for name in args.models:
        steps, barrier = 2 * work.PLANS[name].warm, threading.Barrier(2, timeout=120)

        def train(is_cut, name=name, steps=steps, barrier=barrier):
            relay, config = Relay(steps, barrier, is_cut), raydist.Config(shard_optimizer=is_cut)
            with (
                tempfile.TemporaryDirectory() as folder,
                make_trainer(named, folder, name, config=config) as trainer,
            ):
                data = exactness.rows_for(name, args.data)
                trainer.train(data, steps=steps * (args.turns + 1), hooks=[relay])
                return relay.secs, sum(on_workers(trainer, lambda x: x.replicas.comm.ring.sent))

        connection.connect()
        with ThreadPoolExecutor() as pool:
            (whole, whole_sent), (cut, cut_sent) = pool.map(train, (False, True))
        low, middle, high = statistics.quantiles(np.divide(whole, cut))
        yield f"{name}, sharded against not: rows/s", f"{middle:.2f} ({low:.2f} to {high:.2f})"
        yield f"{name}, sharded against not: bytes sent", f"{cut_sent / whole_sent:.4f}"


def recommender(params):
    import keras

    table = raydist.layers.ShardedEmbedding(params, 64)
    head = [keras.layers.Flatten(), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input((8,), dtype="int32"), table, *head])
    return work.compile_model(keras, model, keras.optimizers.Adam())


def shares(args):
    def held(built):
        from raydist.engine.comm import copies

        found = {}
        for group in ("model", "optimizer"):
            variables = built.variables.groups[group].values()
            own = sum(copies.of(each, 0).shape.num_elements() for each in variables)
            found[group] = own / sum(each.shape.num_elements() for each in variables)
        return found

    for name, model_fn, params, groups in (
        ("wide", named, "wide", ["optimizer"]),
        ("recommender", recommender, work.TABLE_ROWS, ["model", "optimizer"]),
    ):
        with (
            tempfile.TemporaryDirectory() as folder,
            make_trainer(model_fn, folder, params) as trainer,
        ):
            trainer.train(exactness.rows_for(name, args.data), steps=2)
            found = on_workers(trainer, held)
        for group in groups:
            yield (
                f"{name}: the most of its {group} on one worker",
                f"{max(x[group] for x in found):.3f}",
            )


def drive(folder, layers):
    """In a process of its own. Prints the most that it held, without and with shared memory."""
    peak = [0.0]

    def watch():
        while True:
            peak[0] = max(peak[0], work.memory_mb())
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    policy = raydist.Checkpoints(every_steps=2, keep=1)
    with make_trainer(stack, folder, {"layers": layers}, checkpoints=policy) as trainer:
        step = trainer.train(rows(), steps=4).step
    status = Path("/proc/self/status").read_text()
    print(json.dumps([step, peak[0], int(status.partition("VmHWM:")[2].split()[0]) / 1024]))


def memory(args):
    for name, layers in LAYERS.items():
        with tempfile.TemporaryDirectory() as folder:
            command = [
                sys.executable,
                "-c",
                f"import sys, large; large.drive(sys.argv[1], {layers})",
            ]
            runs = [
                subprocess.check_output([*command, folder], cwd=Path(__file__).parent)
                for _ in ("fresh", "resumed")
            ]
        steps, own, with_shared = zip(
            *(json.loads(each.splitlines()[-1]) for each in runs), strict=True
        )
        assert steps == (4, 8)
        yield (
            f"the driver's peak, {name}: MB (with shared memory)",
            f"{max(own):.0f} ({max(with_shared):.0f})",
        )


class Turns(raydist.Hook):
    """Every other turn starts with a save, and ends when that is whole."""

    every_steps = 8

    def __init__(self):
        self.marks = []

    def after_run(self, context):
        context.wait_for_saves()
        self.marks.append(time.monotonic())
        if len(self.marks) % 2 == 0:
            context.save()


def saving(args):
    turns = Turns()
    policy = raydist.Checkpoints(keep=1)
    with (
        tempfile.TemporaryDirectory() as folder,
        make_trainer(stack, folder, {"layers": LAYERS["1 GB"]}, checkpoints=policy) as trainer,
    ):
        trainer.train(rows(), steps=turns.every_steps * 11, hooks=[turns])
    secs = np.diff(turns.marks)
    lost = statistics.median(secs[1::2] - secs[::2])
    yield "1 GB: the seconds that a checkpoint costs, with what it slows", f"{lost:.1f}"
    yield "1 GB: time lost to one checkpoint in 10 minutes", f"{lost / 600:.2%}"


def frozen(args):
    policy, params = raydist.Checkpoints(every_steps=2), {"layers": 8, "frozen": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        make_trainer(stack, folder, params, checkpoints=policy) as trainer,
    ):
        trainer.train(rows(), steps=10)
        assert len(raydist.Job(folder).checkpoints) == 5
        stored = sum(each.stat().st_size for each in Path(folder).rglob("*") if each.is_file())
    base = params["layers"] * (WIDTH + 1) * WIDTH * 4
    yield "5 checkpoints with a frozen base, against that base", f"{stored / base:.3f}"


PARTS = {each.__name__: each for each in (speed, shares, memory, saving, frozen)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=fashion.DEBIAN)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", choices=work.PLANS, default=["wide", "mlp"])
    parser.add_argument("--turns", type=int, default=20)
    args = parser.parse_args()
    found = [row for part in args.parts for row in PARTS[part](args)]
    print(report.markdown([["what", "figure"], *found]))


if __name__ == "__main__":
    main()
