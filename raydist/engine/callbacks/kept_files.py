"""Keeps in a job's checkpoints the files that one of its callbacks writes."""

import os
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.types import Array


class KeptFiles(keras.callbacks.Callback):  # type: ignore[misc]
    """Has as its state the files whose paths begin with `prefix`, so a job restores them."""

    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        super().__init__()
        self.prefix = os.fspath(prefix)

    def get_state(self) -> dict[str, Array]:
        folder, start = os.path.split(self.prefix)
        names = tf.io.gfile.listdir(folder) if tf.io.gfile.isdir(folder) else []
        ends = [name.removeprefix(start) for name in sorted(names) if name.startswith(start)]
        return {end: _read(self.prefix + end) for end in ends}

    def set_state(self, state: Mapping[str, Array]) -> None:
        tf.io.gfile.makedirs(os.path.dirname(self.prefix))
        for end, content in state.items():
            with tf.io.gfile.GFile(self.prefix + os.path.basename(end), "wb") as file:
                file.write(content.tobytes())


def _read(path: str) -> Array:
    with tf.io.gfile.GFile(path, "rb") as file:
        return np.frombuffer(file.read(), np.uint8)
