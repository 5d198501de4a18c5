"""What both peers do in each worker: tf-keras's `fit` under MultiWorkerMirroredStrategy.

Keras 3's `fit` fails under that strategy. The settings here are the fastest that we found.
"""

import os

import work


def fit(model_name, scratch, make_dataset):
    """`make_dataset(tf)` gives this worker's endless stream of its part of each batch."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow as tf
    import tf_keras

    tf.config.threading.set_intra_op_parallelism_threads(max(os.cpu_count() // work.WORKERS, 1))
    tf.config.threading.set_inter_op_parallelism_threads(1)
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    plan = work.PLANS[model_name]
    tf_keras.utils.set_random_seed(work.SEED)
    with strategy.scope():
        # The legacy Adam is one fused kernel for each variable.
        optimizer = tf_keras.optimizers.legacy.Adam()
        model = work.build(tf_keras, model_name)
        work.compile_model(tf_keras, model, optimizer, steps_per_execution=plan.per_execution)
    clock = work.Clock(plan)

    class Marks(tf_keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            clock.mark(batch + 1)

    history = model.fit(
        strategy.distribute_datasets_from_function(lambda _: make_dataset(tf)),
        steps_per_epoch=plan.warm + plan.timed,
        callbacks=[Marks()],
        verbose=0,
    )
    if strategy.cluster_resolver.task_id == 0:
        clock.write(scratch, history.history["loss"][-1])
