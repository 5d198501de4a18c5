"""Measures raydist's input: against the release, at 10 times the size, from many files, on resume.

See docs/performance.md. Each part runs in new processes, and prints its ratios.
"""

import statistics
import time
from unittest import mock

import inputs
import work
from inputs import Meter, from_bytes, rows_of, trainer_in
from with_raydist import model_fn

import raydist


def size(data, job, name, epochs):
    inputs.start_ray()
    meter = Meter()
    trainer_in(job).train(rows_of(data / name), epochs=int(epochs), hooks=[meter])
    return meter.figures()


def start(data, job, name):
    started, meter = time.monotonic(), Meter()
    rows = rows_of(data / name, transform=from_bytes if name == "records" else None)
    trainer_in(job).train(rows, epochs=4, hooks=[meter])
    return {"first_step_secs": meter.first[0] - started, **meter.figures()}


def resume(data, job):
    """The share of rows that is decoded to finish the last tenth of an epoch."""
    from raydist.data.block_cache import BlockCache

    figures = {}
    for shuffle in (False, True):
        rows = rows_of(data / "large", 6000, shuffle=shuffle)
        with raydist.Trainer(model_fn, job / str(shuffle), params=("mlp", "")) as trainer:
            trainer.train(rows, steps=270)
        with mock.patch.object(
            BlockCache, "_read", autospec=True, side_effect=BlockCache._read
        ) as read:
            trainer.train(rows, epochs=1)
        decoded = sum(
            blocks._pieces[at].rows
            for (blocks, indices, _), _ in read.call_args_list
            for at in indices
        )
        figures["shuffled" if shuffle else "in_order"] = decoded / (300 * 6000)
    return figures


def tfrecord(data, job):
    """Microseconds for each row, over epochs that each open the input anew, after a warm-up."""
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


PARTS = {
    "parquet_release": [("release", "start", "few"), ("start", "few")],
    "tfrecord_release": [("release", "start", "records"), ("start", "records")],
    "large_release": [("release", "size", "large", "1"), ("size", "large", "1")],
    "size": [("size", "small", "3"), ("size", "large", "1")],
    "files": [("start", "few"), ("start", "many")],
    "resume": [("resume",)],
    "tfrecord": [("tfrecord",)],
}


if __name__ == "__main__":
    inputs.main(globals())
