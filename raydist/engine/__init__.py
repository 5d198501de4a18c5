"""Holds all the TensorFlow and Keras code, and no Ray. Other packages load it only on demand.

Imports point one way: `shipping`, `state` and `step`, then `model`, `sharding`, `partition`,
`inputs`, `comm` and `compat`.
"""

import contextlib
import gc
import os

from raydist.engine.compat import lazy_imports
from raydist.util.log import quiet_start

# These are read when TensorFlow loads. A user's own setting wins.
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# It is set only in processes that Ray starts for raydist, never in the user's.
_is_lazy = os.environ.pop("RAYDIST_LAZY_IMPORTS", None)

# The import makes a million objects that all stay. Looking for garbage among them adds a second.
_collecting = gc.isenabled()
gc.disable()
try:
    with quiet_start(), lazy_imports.deferred() if _is_lazy else contextlib.nullcontext():
        import keras  # noqa: F401
        import tensorflow  # noqa: F401
finally:
    if _collecting:
        gc.enable()
