"""TensorFlow may take a minute to end an iterator, and the next epoch waits only if it has to."""

import threading

import pytest
import tensorflow as tf
from probes import eight, labelled

from raydist.engine.comm.replicas import Replicas
from raydist.engine.inputs.pipeline import Pipeline
from raydist.messages import InputFn

PIPELINES = {
    "plain": eight,
    "cached": lambda: eight().cache(),
    "cached_inside": lambda: eight().take(1).flat_map(lambda _: eight().cache()),
    "python": lambda: eight().map(lambda x: tf.reshape(tf.numpy_function(abs, [x], tf.int64), [])),
}


class SlowToEnd:
    def __init__(self, ended):
        self.ended = ended

    def __del__(self):
        self.ended.wait(60)


@pytest.mark.parametrize(
    ("name", "batches", "waits"),
    [
        ("plain", 1, False),
        ("cached", 1, True),
        ("cached_inside", 1, True),
        ("python", 1, True),
        ("python", 5, False),
    ],
)
def test_an_epoch_waits_only_for_unfinished_side_effects(name, batches, waits):
    def input_fn():
        return PIPELINES[name]().batch(2).map(labelled)

    pipeline = Pipeline(InputFn(input_fn, None, "auto", 0, False, None), Replicas())
    pipeline.start(0, 0)
    pipeline.pull(batches)
    ended = threading.Event()
    pipeline._pass.iterator.tuner = SlowToEnd(ended)
    starting = threading.Thread(target=pipeline.start, args=(1, 0))
    starting.start()
    starting.join(1 if waits else 30)
    has_waited = starting.is_alive()
    ended.set()
    starting.join()
    assert has_waited == waits
    assert pipeline.pull(5)[1].rows.tolist() == [2] * 4
