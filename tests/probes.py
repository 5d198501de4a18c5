"""Models whose results show which rows they were given."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from raydist.worker.worker import Worker


class Total(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return y_pred


def counter(ids=8):
    """Takes an id for each row. Its weights fall by one each time that their id is seen.

    Below 8 ids, a step's loss also spells its rows, for `steps_seen`.
    """
    x = keras.Input((1,), dtype="int64")
    counts = layers.Flatten()(layers.Embedding(ids, 1, embeddings_initializer="zeros")(x))
    spelled = ops.power(8.0, ops.cast(ops.minimum(x, 7), "float32"))
    model = keras.Model(x, counts - ops.stop_gradient(counts) + spelled)
    model.compile(keras.optimizers.SGD(1.0), Total(reduction="sum"))
    return model


def counts(trainer):
    return np.rint(-next(iter(trainer.variables().values())).ravel()).astype(int).tolist()


def steps_seen(result):
    digits = (f"{round(loss):o}"[::-1] for loss in result.history["loss"].to_pylist())
    return [[row for row, times in enumerate(each) for _ in range(int(times))] for each in digits]


def checksums_by_worker(trainer):
    return trainer._executor.group.call(Worker.checksums)


def arrays_by_worker(trainer, group):
    """Each worker's own values of a group of variables, such as "model", on its first replica."""
    workers = trainer._executor.group
    keys = [
        f"{group}:{name}" for name in workers.call(Worker.snapshot, False)[0].state.groups[group]
    ]
    found = workers.call(Worker.state_dict, keys)
    return [{key.partition(":")[2]: each.values[0] for key, each in own.items()} for own in found]


def events_in(folder, tag):
    """What TensorBoard shows: a restart voids what came after its step."""
    found = []
    for path in sorted(folder.iterdir()):
        for event in tf.compat.v1.train.summary_iterator(str(path)):
            if event.HasField("session_log"):
                found = [each for each in found if each[0] < event.step]
            found += [
                (event.step, each.simple_value) for each in event.summary.value if each.tag == tag
            ]
    return found


def labelled(ids):
    return tf.reshape(ids, [-1, 1]), ids


def eight():
    return tf.data.Dataset.range(8)
