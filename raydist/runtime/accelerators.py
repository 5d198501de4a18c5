"""Sets a process's environment before TensorFlow starts, so that workers get the accelerators."""

import importlib.util
import os
import sys

_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
_LOADS_TPU = "TPU_LOAD_LIBRARY"

_came_late = False


def share_gpus() -> None:
    """Makes TensorFlow take GPU memory as it needs it, and not all of it for the first model."""
    global _came_late
    context = sys.modules.get("tensorflow.python.eager.context")
    _came_late = _GROWTH not in os.environ and bool(context and context.context_safe())
    os.environ.setdefault(_GROWTH, "true")


def are_gpus_shared() -> bool:
    """Returns whether TensorFlow was told to take GPU memory as needed before it started."""
    return os.environ.get(_GROWTH) == "true" and not _came_late


def leave_tpu() -> None:
    """Keeps this process from taking the TPU.

    The TPU build locks the TPU as it is imported, and only one process can hold that lock.
    """
    os.environ.setdefault(_LOADS_TPU, "0")


def hiding_environment(*, gpus: bool = True) -> dict[str, str]:
    """Returns the environment variables that hide the TPU, and with `gpus` the GPUs too.

    Ray itself hides none from a task that asks for none.
    """
    return {_LOADS_TPU: "0"} | ({"CUDA_VISIBLE_DEVICES": ""} if gpus else {})


def hide_all() -> None:
    """Hides the TPU and the GPUs from this process."""
    os.environ |= hiding_environment()


def take_tpu() -> None:
    """Lets this process load the TPU. Newer TPUs are reached only as a pluggable device."""
    os.environ.pop(_LOADS_TPU, None)  # "1" would skip the lock.
    if (package := importlib.util.find_spec("libtpu")) and package.submodule_search_locations:
        library = os.path.join(package.submodule_search_locations[0], "libtpu.so")
        os.environ.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")
        os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", library)
