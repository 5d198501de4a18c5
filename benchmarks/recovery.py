"""What a start, failures and snapshots cost, beside Ray Train. See docs/performance.md."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fashion
import report
import run
import work

KILL_EVERY_SECS = 60


def note(path, step, pid):
    with open(path, "a") as file:
        file.write(f"{time.time()} {step} {pid}\n")


def light_model_fn(params):
    """Its steps mostly wait, as they do for a GPU, which leaves CPU for starting spares."""
    import keras
    import tensorflow as tf

    class Wait(keras.layers.Identity):
        def call(self, x):
            with tf.control_dependencies(
                [tf.numpy_function(lambda: time.sleep(0.02) or 0.0, [], tf.float64)]
            ):
                return tf.identity(x)

    return work.compile_model(keras, keras.Sequential([work.build(keras, "mlp"), Wait()]), "adam")


def train_with_raydist(model, spares, data, folder):
    import with_raydist
    from ray.train import ScalingConfig

    import raydist

    hook = raydist.hooks.Every(
        lambda context: note(folder / "steps", context.step, context.workers[1].pid)
    )
    with raydist.Trainer(
        light_model_fn if model == "light" else with_raydist.model_fn,
        folder / "job",
        params=(model, ""),
        scaling=ScalingConfig(num_workers=2),
        recovery=raydist.Recovery(spares=spares),
    ) as trainer:
        rows = raydist.Input(data, label="label", batch_size=work.BATCH, shuffle=True)
        if model != "wide":
            trainer.train(rows, hooks=[hook])
        times = trainer.train(rows, hooks=[raydist.hooks.StopAt(secs=60)]).times
    print(times["checkpoints"] / (sum(times.values()) - times["start"]))


def train_with_ray_train(data, folder):
    """It loads no checkpoint after a failure, which favours it."""
    import peer
    import ray
    import with_ray_train
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.tensorflow import TensorflowTrainer

    def loop():
        keras, model, dataset = peer.mirrored("mlp", with_ray_train.streamed, per_execution=1)
        is_noted = ray.train.get_context().get_world_rank() == 1
        mark = keras.callbacks.LambdaCallback(
            on_batch_end=lambda step, logs: is_noted and note(folder / "steps", step, os.getpid())
        )
        model.fit(dataset, steps_per_epoch=10**9, callbacks=[mark], verbose=0)

    with_ray_train.start_ray()
    TensorflowTrainer(
        loop,
        datasets={"train": ray.data.read_parquet(data).materialize()},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(folder / "job"), failure_config=FailureConfig(20)),
    ).fit()


class Job:
    """One of the above, in a process of its own."""

    def __init__(self, data, *what):
        self._folder = tempfile.TemporaryDirectory()
        self._steps = Path(self._folder.name, "steps")
        self._steps.touch()
        command = [sys.executable, __file__, "--job", data, self._folder.name, *what]
        options = {
            "env": run.ENVIRONMENT | dict(os.environ),
            "text": True,
            "start_new_session": True,
        }
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **options
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        import psutil

        if self.process.poll() is None:
            family = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()
            for each in psutil.wait_procs(family, timeout=5)[1]:
                each.kill()
        self.process.wait()
        self._folder.cleanup()

    def marks(self):
        lines = self._steps.read_text().split("\n")[:-1]
        return [tuple(map(float, each.split())) for each in lines]

    def first_mark(self, other_than=None):
        while not (found := [each for each in self.marks()[-500:] if each[2] != other_than]):
            assert self.process.poll() is None, "the job has ended"
            time.sleep(0.5)
        return found[0]

    def kill_a_worker(self):
        """Returns the seconds until the next finished step."""
        pid, killed = self.marks()[-1][2], time.time()
        os.kill(int(pid), signal.SIGKILL)
        while self.marks()[-1][2] == pid:
            time.sleep(0.5)
        return (
            next(each[0] for each in self.marks() if each[0] > killed and each[2] != pid) - killed
        )


def launches(data, rounds):
    import ray

    def launch():
        began = time.time()
        with Job(data, "mlp", "0") as job:
            return job.first_mark()[0] - began

    found = {"that starts its own Ray": [launch() for _ in range(rounds)]}
    running = ray.init("local", include_dashboard=False)
    os.environ["RAY_ADDRESS"] = running.address_info["gcs_address"]
    found["on a running Ray"] = [time.sleep(5) or launch() for _ in range(rounds)]
    del os.environ["RAY_ADDRESS"]
    ray.shutdown()
    rows = [[name, with_range(secs)] for name, secs in found.items()]
    return report.markdown([["a script", "launch to first step, s"], *rows])


def with_range(secs):
    return f"{statistics.median(secs):.1f} ({min(secs):.1f} to {max(secs):.1f})"


def downtimes(data, rounds):
    contenders = {
        "Ray Train": ["ray_train"],
        "raydist": ["mlp", "0"],
        "raydist, 2 spares": ["mlp", "2"],
    }
    found = {}
    for name, what in contenders.items():
        with Job(data, *what) as job:
            job.first_mark()
            found[name] = []
            for _ in range(rounds):
                # Time enough for spares to have started, beside workers that take all the CPU.
                time.sleep(20 if "spares" in name else 3)
                found[name].append(job.kill_a_worker())
    peers = statistics.median(found["Ray Train"])
    rows = [
        [
            name,
            with_range(each),
            f"{statistics.median(each) / peers:.2f}",
        ]
        for name, each in found.items()
    ]
    return report.markdown([["", "kill to next step, s", "ratio"], *rows])


def throughput(data, rounds):
    def rate(since):
        marks = [each for each in job.marks() if each[0] >= since]
        return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])

    with Job(data, "light", "2") as job:
        job.first_mark()
        time.sleep(15)
        since = time.time()
        time.sleep(20)
        unbroken, since = rate(since), job.marks()[-1][0]
        for number in range(1, rounds + 1):
            job.kill_a_worker()
            time.sleep(since + number * KILL_EVERY_SECS - time.time())
        return f"with a kill every {KILL_EVERY_SECS} s: {rate(since) / unbroken:.1%} of the unbroken steps/s"


def snapshots(data, _):
    with Job(data, "wide", "0") as job:
        share = float(job.process.communicate()[0].split()[-1])
    return f"snapshots and the last checkpoint, in 60 s of the wide model: {share:.1%}"


def main():
    parts = {each.__name__: each for each in (launches, downtimes, throughput, snapshots)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=fashion.DEBIAN)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        data, folder, model, *spares = args.job
        if model == "ray_train":
            return train_with_ray_train(data, Path(folder))
        return train_with_raydist(model, int(spares[0]), data, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        data = fashion.write_parquet(*fashion.load(args.data), Path(folder, "data"))
        for name in args.parts:
            print(parts[name](data, args.rounds), flush=True)
    return None


if __name__ == "__main__":
    main()
