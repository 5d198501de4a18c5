"""Sets a worker's environment variables, before it loads TensorFlow.

Ray's `runtime_env` could do that, but it would take each process a second longer to start.
"""

import contextlib
import ctypes
import os
from collections.abc import Mapping

from raydist.runtime import accelerators

_DEFAULTS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GRPC_VERBOSITY": "ERROR",
    # TensorFlow leaves oneDNN off on some AMD processors, where it is just as much faster.
    "TF_ENABLE_ONEDNN_OPTS": "1",
    # Otherwise glibc hands each step's buffers back to the kernel, and faults them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
# TensorFlow reads these itself, and they change what it computes.
_PASSED_ON = ("NCCL_", "TF_DETERMINISTIC_OPS", "TF_CUDNN_", "TF_XLA_FLAGS", "NVIDIA_TF32_OVERRIDE")
_MALLOPT = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}


def chosen() -> dict[str, str]:
    """Returns the workers' environment variables. The driver's own values win over the defaults.

    It is called on the driver, since Ray passes on none of the driver's environment.
    """
    own = {name: os.environ.get(name, value) for name, value in _DEFAULTS.items()}
    passed = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    return {**own, **passed, "KERAS_BACKEND": "tensorflow"}


def apply(environment: Mapping[str, str], accelerator: str) -> None:
    """Sets up this worker's process with the variables that the driver has chosen."""
    os.environ.update(environment)
    os.environ.setdefault("NCCL_DEBUG", "WARN")  # Otherwise its errors give no cause.
    if accelerator == "TPU":
        accelerators.take_tpu()
    else:
        accelerators.leave_tpu()
    # glibc has read its variables already, and other C libraries have no such call.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        for name, option in _MALLOPT.items():
            ctypes.CDLL(None).mallopt(option, min(int(environment[name]), 2**31 - 1))
