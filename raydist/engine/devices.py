"""Counts the accelerators that TensorFlow sees on this machine."""

import functools

import tensorflow as tf

from raydist.util.log import quiet_start


@functools.cache
def accelerators() -> dict[str, int]:
    """Returns the number of GPUs and of TPUs. It hides the error that CUDA prints with no GPU."""
    with quiet_start():
        return {kind: len(tf.config.list_physical_devices(kind)) for kind in ("GPU", "TPU")}
