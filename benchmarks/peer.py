"""What the peers have in common: data in memory and Keras's `fit`, with the fastest settings we found."""

import os
import socket
import subprocess
import sys

import numpy as np
import work


def in_memory(tf, data, rank, workers):
    """One worker's endless stream of its part of each batch."""
    # Decoding Parquet here would count against the peer's memory and start-up.
    x, y = (tf.constant(each[rank::workers]) for each in np.load(f"{data}.npz").values())
    batch = work.BATCH // workers

    def epoch(_):
        # Shuffling indices and gathering whole batches costs far less than shuffling rows.
        order = tf.reshape(
            tf.random.shuffle(tf.range(len(y)))[: len(y) // batch * batch], [-1, batch]
        )
        return tf.data.Dataset.from_tensor_slices((tf.gather(x, order), tf.gather(y, order)))

    return tf.data.Dataset.counter().flat_map(epoch).prefetch(4)


def batches(data, rank, workers):
    """Likewise, as arrays."""
    x, y = (each[rank::workers] for each in np.load(f"{data}.npz").values())
    batch, rng = work.BATCH // workers, np.random.default_rng(rank)
    while True:
        for rows in rng.permutation(len(y))[: len(y) // batch * batch].reshape(-1, batch):
            yield x[rows], y[rows]


def on_each_rank(worker):
    """Runs this script again for each rank, where it calls `worker(args)`."""
    args = work.arguments()
    if args.rank is not None:
        return worker(args)
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(work.workers())]
    ports = [str(each.getsockname()[1]) for each in sockets]
    for each in sockets:
        each.close()
    processes = [
        subprocess.Popen([sys.executable, *sys.argv, "--rank", str(rank), "--ports", *ports])
        for rank in range(work.workers())
    ]
    sys.exit(max(abs(process.wait()) for process in processes))


def threads(workers):
    return max(os.cpu_count() // workers, 1)


def share_cores(tf, workers):
    tf.config.threading.set_intra_op_parallelism_threads(threads(workers))
    tf.config.threading.set_inter_op_parallelism_threads(1 if os.cpu_count() == workers else 2)


def fit(keras, model, dataset, name, scratch, is_chief):
    plan = work.PLANS[name]
    clock, memory = work.Clock(plan), []

    class Marks(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            clock.mark(batch + 1)

        def on_epoch_end(self, epoch, logs=None):
            memory.append(work.memory_mb())

    history = model.fit(
        dataset, steps_per_epoch=plan.warm + plan.timed, callbacks=[Marks()], verbose=0
    )
    if is_chief:
        clock.write(scratch, history.history["loss"][-1], memory_mb=memory[0])


def mirrored(name, make_dataset, per_execution=None):
    """tf-keras, a model and its data under MultiWorkerMirroredStrategy, where Keras 3's `fit` fails."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow as tf
    import tf_keras

    share_cores(tf, work.workers())
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        # The legacy optimizers are one fused kernel for each variable.
        optimizer = work.optimizer(tf_keras.optimizers.legacy, name)
        model = work.build(tf_keras, name)
        steps = per_execution or work.PLANS[name].per_execution
        work.compile_model(tf_keras, model, optimizer, steps_per_execution=steps)
    return tf_keras, model, strategy.distribute_datasets_from_function(lambda _: make_dataset(tf))
