"""What the benchmarks of the input share: data, a meter, and running parts in new processes."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fashion
import numpy as np
import psutil
import work
from ray.train import ScalingConfig
from run import ENVIRONMENT, RELEASE, release_in
from with_raydist import model_fn

import raydist

COPIES = 3
STORE_BYTES = 1 << 30


class Meter(raydist.Hook):
    """Times the runs after the first, and notes the most private memory that each process had."""

    def __init__(self, batch_size=work.BATCH, after_secs=0):
        self._batch_size, self._after_secs = batch_size, after_secs

    def begin(self, context):
        self._processes = {
            "driver": [psutil.Process()],
            "worker": [psutil.Process(each.pid) for each in context.workers],
        }
        self.peaks = dict.fromkeys(self._processes, 0)
        self.first = self._began = None

    def after_run(self, context):
        waited = context.times["input"]
        self.last = np.array([time.monotonic(), context.step * self._batch_size, waited])
        self._began = self._began or self.last[0]
        if self.first is None and self.last[0] >= self._began + self._after_secs:
            self.first = self.last
        for role, processes in self._processes.items():
            # Pages of the object store count as shared, and its size is fixed.
            used = [each.memory_info() for each in processes]
            self.peaks[role] = max(self.peaks[role], *(each.rss - each.shared for each in used))

    def figures(self):
        seconds, rows, waited = self.last - self.first
        megabytes = {f"{role}_mb": peak / 2**20 for role, peak in self.peaks.items()}
        return {"rows_per_sec": rows / seconds, "input_wait": waited / seconds, **megabytes}


def trainer_in(folder, **options):
    scaling = ScalingConfig(num_workers=work.WORKERS, **options)
    return raydist.Trainer(model_fn, folder, params=("mlp", ""), scaling=scaling)


def rows_of(path, batch_size=work.BATCH, **options):
    return raydist.Input(path, label="label", batch_size=batch_size, **{"shuffle": True, **options})


def start_ray():
    """With an object store of a known size."""
    import ray

    try:
        from raydist.runtime.ray_compat import private_node
    except ImportError:  # The `release` contender has it elsewhere.
        from raydist.ray_compat import private_node

    with private_node():
        ray.init(
            "local",
            num_cpus=work.WORKERS + 1,
            object_store_memory=STORE_BYTES,
            include_dashboard=False,
        )


def from_bytes(batch, rng):
    return {**batch, "image": np.frombuffer(b"".join(batch["image"]), np.uint8).reshape(-1, 784)}


def write_records(images, labels, folder):
    import tensorflow as tf

    folder.mkdir()
    for index, rows in enumerate(np.array_split(np.arange(len(labels)), 4)):
        with tf.io.TFRecordWriter(str(folder / f"{index}.tfrecord")) as writer:
            for row in rows:
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(images[row].tobytes())
                example.features.feature["label"].int64_list.value.append(labels[row])
                writer.write(example.SerializeToString())


def write_data(source, folder):
    images, labels = fashion.load(source)
    few = fashion.write_parquet(images, labels, folder / "few")
    fashion.write_parquet(images, labels, folder / "many", files=2000)
    write_records(images, labels, folder / "records")
    for name, copies in (("small", COPIES), ("large", 10 * COPIES)):
        (folder / name).mkdir()
        for copy in range(copies):
            for path in few.iterdir():
                (folder / name / f"{copy:02d}-{path.name}").hardlink_to(path)


def measure(data, call, commit):
    environment = ENVIRONMENT | dict(os.environ)
    if call[0] == "release":
        environment["PYTHONPATH"], call = release_in(data, commit), call[1:]
    with tempfile.TemporaryDirectory() as job:
        command = [sys.executable, os.path.abspath(sys.argv[0]), "--one", data, job, *call]
        # Ray's workers import from the driver's folder first, so that must not be a checkout.
        done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=job)
        if done.returncode:
            raise SystemExit(f"{' '.join(call)} failed:\n{done.stderr[-4000:]}")
        return json.loads((Path(job) / "figures.json").read_text())


def main(script):
    """`script` is a module's globals: its `PARTS`, and the functions that those name."""
    parser, parts = argparse.ArgumentParser(description=script["__doc__"]), script["PARTS"]
    parser.add_argument(
        "--data", default=fashion.DEBIAN, help="a folder with Fashion-MNIST's .gz files"
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--against", default=RELEASE, help="the commit that is `release`")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        data, job, name, *rest = args.one
        figures = script[name](Path(data), Path(job), *rest)
        (Path(job) / "figures.json").write_text(json.dumps(figures))
        return
    with tempfile.TemporaryDirectory() as folder:
        write_data(args.data, Path(folder))
        for part in args.parts:
            rounds = [
                [measure(folder, call, args.against) for call in parts[part]]
                for _ in range(args.rounds)
            ]
            print(part, *(" ".join(call) for call in parts[part]), sep=" | ")
            for name in rounds[0][0]:
                sides = [[each[name] for each in side] for side in zip(*rounds, strict=True)]
                values = list(map(statistics.median, sides))
                shown = [
                    f"{statistics.median(x):,.3f} ({min(x):,.3f} to {max(x):,.3f})" for x in sides
                ]
                ratio = [f"ratio {values[1] / values[0]:.2f}"] if values[1:] and values[0] else []
                print(f"  {name}", *shown, *ratio, sep=" | ", flush=True)
