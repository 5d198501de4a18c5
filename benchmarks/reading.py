"""Measures raydist's input: at 10 times the size, from many files, on resume, and from TFRecord.

See docs/performance.md. Each part runs in new processes, and prints its ratios.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import fashion
import numpy as np
import psutil
import ray
import work
from ray.train import ScalingConfig
from with_raydist import model_fn

import raydist
from raydist import ray_compat, runtime
from raydist.data.blocks import Blocks

COPIES = 3
STORE_BYTES = 1 << 30


class Meter(raydist.Hook):
    """Times the runs after the first, and notes the most private memory that each process had."""

    def begin(self, context):
        self._processes = {
            "driver": [psutil.Process()],
            "worker": [psutil.Process(each.pid) for each in context.workers],
        }
        self.peaks = dict.fromkeys(self._processes, 0)
        self.first = None

    def after_run(self, context):
        self.last = np.array([time.monotonic(), context.rows, context.times["input"]])
        self.first = self.last if self.first is None else self.first
        for role, processes in self._processes.items():
            # Pages of the object store count as shared, and its size is fixed.
            used = [each.memory_info() for each in processes]
            self.peaks[role] = max(self.peaks[role], *(each.rss - each.shared for each in used))

    def figures(self):
        seconds, rows, waited = self.last - self.first
        megabytes = {f"{role}_mb": peak / 2**20 for role, peak in self.peaks.items()}
        return {"rows_per_sec": rows / seconds, "input_wait": waited / seconds, **megabytes}


def trainer_in(folder):
    return raydist.Trainer(
        model_fn, folder, params=("mlp", ""), scaling=ScalingConfig(num_workers=work.WORKERS)
    )


def rows_of(path, batch_size=work.BATCH, **options):
    return raydist.Input(path, label="label", batch_size=batch_size, **{"shuffle": True, **options})


def size(data, job, name, epochs):
    with ray_compat.private_node():
        cpus = ray_compat.cores() + runtime.SPARE_CPUS
        ray.init("local", num_cpus=cpus, object_store_memory=STORE_BYTES, include_dashboard=False)
    meter = Meter()
    trainer_in(job).train(rows_of(data / name), epochs=int(epochs), hooks=[meter])
    return meter.figures()


def start(data, job, name):
    started, meter = time.monotonic(), Meter()
    trainer_in(job).train(rows_of(data / name), epochs=3, hooks=[meter])
    return {"first_step_secs": meter.first[0] - started, **meter.figures()}


def resume(data, job):
    """The share of rows that is decoded to finish the last tenth of an epoch."""
    figures = {}
    for shuffle in (False, True):
        rows = rows_of(data / "large", 6000, shuffle=shuffle)
        with raydist.Trainer(model_fn, job / str(shuffle), params=("mlp", "")) as trainer:
            trainer.train(rows, steps=270)
        with mock.patch.object(Blocks, "_read", autospec=True, side_effect=Blocks._read) as read:
            trainer.train(rows, epochs=1)
        decoded = sum(
            blocks._pieces[at].rows
            for (blocks, indices, _), _ in read.call_args_list
            for at in indices
        )
        figures["shuffled" if shuffle else "in_order"] = decoded / (300 * 6000)
    return figures


def from_bytes(batch, rng):
    return {**batch, "image": np.frombuffer(b"".join(batch["image"]), np.uint8).reshape(-1, 784)}


def tfrecord(data, job):
    """Microseconds for each row of a first epoch, once TensorFlow is loaded on both sides."""
    import tensorflow as tf

    spec = {
        "image": tf.io.FixedLenFeature((), tf.string),
        "label": tf.io.FixedLenFeature((), tf.int64),
    }

    def parse(records):
        batch = tf.io.parse_example(records, spec)
        return tf.io.decode_raw(batch["image"], tf.uint8), batch["label"]

    class Opened(Meter):
        def begin(self, context):
            super().begin(context)
            self.ready = time.monotonic()

    files = sorted(map(str, (data / "records").iterdir()))
    records = tf.data.TFRecordDataset(files, buffer_size=1 << 20).shuffle(60_000).batch(work.BATCH)
    dataset = records.map(parse, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    trainer, ours, theirs = trainer_in(job), [], []
    for epoch in range(1, 9):
        started, meter = time.monotonic(), Opened()
        trainer.train(rows_of(data / "records", transform=from_bytes), epochs=epoch, hooks=[meter])
        ours.append((meter.ready - started + meter.last[2]) / meter.last[1] * 1e6)
        started = time.monotonic()
        rows = int(dataset.reduce(0, lambda count, batch: count + tf.size(batch[1])))
        theirs.append((time.monotonic() - started) / rows * 1e6)
    return {"raydist_us": statistics.median(ours[1:]), "tf_data_us": statistics.median(theirs[1:])}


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


PARTS = {
    "size": [("size", "small", "3"), ("size", "large", "1")],
    "files": [("start", "few"), ("start", "many")],
    "resume": [("resume",)],
    "tfrecord": [("tfrecord",)],
}


def measure(data, call):
    with tempfile.TemporaryDirectory() as job:
        done = subprocess.run(
            [sys.executable, __file__, "--one", data, job, *call], capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(f"{' '.join(call)} failed:\n{done.stderr[-4000:]}")
        return json.loads((Path(job) / "figures.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", default=fashion.DEBIAN, help="a folder with Fashion-MNIST's .gz files"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        data, job, name, *rest = args.one
        figures = globals()[name](Path(data), Path(job), *rest)
        (Path(job) / "figures.json").write_text(json.dumps(figures))
        return
    with tempfile.TemporaryDirectory() as folder:
        write_data(args.data, Path(folder))
        for part in args.parts:
            rounds = [[measure(folder, call) for call in PARTS[part]] for _ in range(args.rounds)]
            print(part, *(" ".join(call) for call in PARTS[part]), sep=" | ")
            for name in rounds[0][0]:
                values = [
                    statistics.median(each[name] for each in side)
                    for side in zip(*rounds, strict=True)
                ]
                ratio = [f"ratio {values[1] / values[0]:.2f}"] if values[1:] else []
                print(
                    f"  {name}", *(f"{each:,.3f}" for each in values), *ratio, sep=" | ", flush=True
                )


if __name__ == "__main__":
    main()
