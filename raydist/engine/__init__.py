"""All the TensorFlow and Keras code, and no Ray. Other packages load it only when they need it."""

import os

from raydist.log import quiet_start

# These are read when TensorFlow loads. A user's own setting wins.
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

with quiet_start():
    import keras  # noqa: F401
    import tensorflow  # noqa: F401
