"""Plain Keras 3 in one process, with all cores and the data in memory."""

import keras
import peer
import tensorflow as tf
import work


def main():
    args = work.arguments()
    peer.share_cores(tf, 1)
    model, optimizer = work.build(keras, args.model), work.optimizer(keras.optimizers, args.model)
    work.compile_model(
        keras, model, optimizer, steps_per_execution=work.PLANS[args.model].per_execution
    )
    peer.fit(keras, model, peer.in_memory(tf, args.data, 0, 1), args.model, args.scratch, True)


if __name__ == "__main__":
    main()
