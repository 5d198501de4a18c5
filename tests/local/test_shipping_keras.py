"""Users' Keras code in a process that doesn't have its files."""

import subprocess
import sys

import keras
import models
import numpy as np
import pytest
import tensorflow as tf
from test_shipping import call_elsewhere

import raydist
from raydist.engine.compat import tf_compat

MODULE = """
import keras, tensorflow as tf

@keras.saving.register_keras_serializable("mine")
def clipped(x):
    if x < 0:
        x = tf.zeros_like(x)
    return x

def run():
    return int(tf.function(keras.saving.get_registered_object("mine>clipped"))(tf.constant(-4)))
"""


@pytest.mark.slow
def test_objects_are_registered_and_autograph_finds_their_source(tmp_path, monkeypatch):
    assert call_elsewhere(tmp_path, monkeypatch, {"mine.py": MODULE}, lambda mine: mine.run) == "0"


SETTINGS = """
import keras, tensorflow as tf

WEIGHT = tf.Variable(0.0)
LOADED = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])

class Scaled(keras.Loss):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def call(self, true, predicted):
        return self.scale * predicted

LOSS, POOLING = Scaled(1.0), keras.layers.MaxPooling2D(2)

def settings():
    return keras.config.epsilon(), keras.config.floatx(), POOLING.data_format

@tf.function
def state():
    return WEIGHT.read_value(), LOADED(tf.ones((1, 1), "float32"))[0, 0], LOSS(0.0, 4.0)

def read():
    tripled = keras.saving.get_registered_object("tripled")
    return settings(), [float(each) for each in state()], tripled(2)
"""


@pytest.mark.slow
def test_global_settings_custom_objects_and_weights_arrive(tmp_path, monkeypatch):
    monkeypatch.setitem(keras.saving.get_custom_objects(), "tripled", lambda x: 3 * x)
    monkeypatch.setattr(keras.src.backend.config, "_EPSILON", 0.25)
    monkeypatch.setattr(keras.src.backend.config, "_IMAGE_DATA_FORMAT", "channels_first")

    def make_fn(mine):
        mine.WEIGHT.assign(5.0)
        mine.LOADED.set_weights([np.float32([[7]])])
        mine.LOSS = mine.Scaled(1.5)
        return mine.read

    expected = (0.25, "float32", "channels_first"), [5.0, 7.0, 6.0], 6
    assert call_elsewhere(tmp_path, monkeypatch, {"mine.py": SETTINGS}, make_fn) == str(expected)


@pytest.mark.slow
def test_numpy_behavior_arrives():
    """It can't be switched off again, so the driver is a process of its own too."""
    driver = """if True:
    import pickle, tensorflow as tf
    from elsewhere import Elsewhere
    from raydist import serialization
    with Elsewhere() as worker:
        tf.experimental.numpy.experimental_enable_numpy_behavior(prefer_float32=True)
        fn = lambda: tf.experimental.numpy.asarray(0.5).dtype.name * len(tf.ones((2, 1)).T)
        print(fn(), worker.call(pickle.dumps(serialization.serialize(fn, "fn"))))
    """
    done = subprocess.run([sys.executable, "-c", driver], capture_output=True, text=True)
    assert done.stdout.split() == ["float32", "float32"], done.stderr


def test_a_trainer_takes_over_the_scripts_op_determinism(tmp_path):
    with tf_compat.IsolatedSettings():
        tf.config.experimental.enable_op_determinism()
        assert raydist.Trainer(models.regressor, tmp_path)._executor.factory.config.deterministic
    assert not raydist.Trainer(models.regressor, tmp_path)._executor.factory.config.deterministic
