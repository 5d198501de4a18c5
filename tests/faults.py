"""A layer and a hook through which a test does something to a job."""

import functools
import os
import signal

import keras
import tensorflow as tf

import raydist
from raydist import hooks
from raydist.engine.compat.patching import patch
from raydist.engine.step.loop import CheckedStep


class Trap(keras.layers.Identity):
    """Has every worker call a Python function as each step begins, and changes nothing.

    One in the step itself would run on the chief alone.
    """

    def __init__(self, fn):
        super().__init__()
        self.fn = fn
        _spring_traps()


@functools.cache
def _spring_traps():
    def step(original, self, rows, number):
        traps = [each for each in self.built.resolved.layers if isinstance(each, Trap)]
        sprung = [tf.numpy_function(each.fn, [self._training], tf.bool) for each in traps]
        with tf.control_dependencies(sprung):
            return original(self, rows, number)

    patch(CheckedStep, "__call__", step)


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
