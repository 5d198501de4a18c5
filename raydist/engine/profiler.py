"""Runs TensorFlow's profiler on one worker, which may share no disk with the driver."""

import pathlib
import tempfile

import tensorflow as tf

from raydist.util.log import quiet_start


class Profiler:
    """Takes a profile, from its construction until `stop`."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        with quiet_start():
            tf.profiler.experimental.start(self._folder.name)

    def stop(self) -> bytes:
        """Stops profiling, and returns the contents of the `.xplane.pb` file."""
        with self._folder, quiet_start():
            tf.profiler.experimental.stop()
            return next(pathlib.Path(self._folder.name).rglob("*.xplane.pb")).read_bytes()
