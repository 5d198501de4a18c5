"""TensorFlow may take a minute to end an iterator, and the next epoch waits only if it has to."""

import threading

import pytest
import tensorflow as tf
from probes import eight, labelled

from raydist.engine.inputs.passes import DatasetPass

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
    current, ended = DatasetPass(PIPELINES[name]().batch(2).map(labelled)), threading.Event()
    current.read(batches)
    current._held[0].tuner = SlowToEnd(ended)
    closing = threading.Thread(target=current.close)
    closing.start()
    closing.join(1 if waits else 30)
    has_waited = closing.is_alive()
    ended.set()
    closing.join()
    assert has_waited == waits
