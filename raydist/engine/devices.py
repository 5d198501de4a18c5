"""What TensorFlow sees of this machine's accelerators."""

import functools

import tensorflow as tf

from raydist.util.log import quiet_start


@functools.cache
def accelerators() -> dict[str, int]:
    """The first look for GPUs prints an error of CUDA's on a machine that has none."""
    with quiet_start():
        return {kind: len(tf.config.list_physical_devices(kind)) for kind in ("GPU", "TPU")}
