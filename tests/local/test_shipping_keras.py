"""Users' Keras code in a process that doesn't have its files."""

import pytest
from test_shipping import call_elsewhere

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
