"""Ray Train's `TensorflowTrainer`, tuned: materialized data, fetched and shuffled in bulk."""

import os

import fashion
import numpy as np
import peer
import work

# Helper actors take most of a small read's time.
os.environ["RAY_DATA_PARQUET_FOOTER_NUM_ACTORS"] = "1"

import ray
from ray.train import RunConfig, ScalingConfig
from ray.train.tensorflow import TensorflowTrainer

BATCHES_IN_FETCH = 117  # A quarter of a worker's rows.


def streamed(tf):
    shard = ray.train.get_dataset_shard("train")
    batch = work.BATCH // work.workers()
    rng = np.random.default_rng(work.SEED)

    def stacks():
        while True:
            for table in shard.iter_batches(
                batch_size=batch * BATCHES_IN_FETCH,
                batch_format="pyarrow",
                drop_last=True,
                prefetch_batches=2,
            ):
                images, labels = fashion.as_arrays(table)
                order = rng.permutation(len(labels)).reshape(-1, batch)
                yield images[order], labels[order]

    signature = tf.TensorSpec((None, batch, 784), tf.uint8), tf.TensorSpec((None, batch), tf.int64)
    return (
        tf.data.Dataset.from_generator(stacks, output_signature=signature)
        .prefetch(2)
        .unbatch()
        .prefetch(4)
    )


def train_loop(config):
    is_chief = ray.train.get_context().get_world_rank() == 0
    peer.fit(
        *peer.mirrored(config["model"], streamed), config["model"], config["scratch"], is_chief
    )


def start_ray():
    # Without spare logical CPUs, the workers starve Ray Data.
    ray.init(address="local", num_cpus=os.cpu_count() + 2, include_dashboard=False)
    ray.data.DataContext.get_current().enable_progress_bars = False


def main():
    args = work.arguments()
    start_ray()
    TensorflowTrainer(
        train_loop,
        train_loop_config={"model": args.model, "scratch": args.scratch},
        datasets={"train": ray.data.read_parquet(args.data).materialize()},
        scaling_config=ScalingConfig(num_workers=work.workers(), use_gpu=work.on_gpus()),
        run_config=RunConfig(storage_path=str(args.scratch / "job")),
    ).fit()


if __name__ == "__main__":
    main()
