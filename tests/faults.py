"""A layer and a hook through which a test does something to a job."""

import os
import signal

import keras
import tensorflow as tf

import raydist
from raydist import hooks


class Trap(keras.layers.Layer):
    """Calls a Python function in every step, and changes nothing."""

    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def call(self, x, training=False):
        with tf.control_dependencies([tf.numpy_function(self.fn, [training], tf.bool)]):
            return tf.identity(x)

    def compute_output_shape(self, shape):
        return shape


class Faults(raydist.Hook, hooks.SaveListener):
    """Does each thing once, at its step. Its state is the steps that it has seen."""

    every_steps = 1

    def __init__(self, by_step, in_save=None):
        self.by_step, self.in_save, self.seen = by_step, in_save, []

    def after_run(self, context):
        self.seen.append(context.step)
        self.by_step.pop(context.step, lambda _: None)(context)

    def before_save(self, context):
        if context.step == self.in_save:
            self.in_save = os.kill(context.workers[0].pid, signal.SIGKILL)

    def get_state(self):
        return self.seen

    def set_state(self, state):
        self.seen = state
