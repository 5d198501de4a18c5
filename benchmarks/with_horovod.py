"""Horovod with Gloo and the data in memory. It runs in an environment of its own."""

import horovod.tensorflow.keras as hvd
import peer
import tensorflow as tf
import work


def main():
    args = work.arguments()
    hvd.init()
    peer.share_cores(tf, hvd.size())
    model = work.build(tf.keras, args.model)
    optimizer = hvd.DistributedOptimizer(
        work.optimizer(tf.keras.optimizers.legacy, args.model), groups=1
    )
    steps = work.PLANS[args.model].per_execution
    work.compile_model(tf.keras, model, optimizer, steps_per_execution=steps)
    dataset = peer.in_memory(tf, args.data, hvd.rank(), hvd.size())
    peer.fit(tf.keras, model, dataset, args.model, args.scratch, hvd.rank() == 0)


if __name__ == "__main__":
    main()
