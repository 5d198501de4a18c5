"""What a process sets before TensorFlow starts there, so that the workers get the accelerators."""

import importlib.util
import os
import sys

_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
_LOADS_TPU = "TPU_LOAD_LIBRARY"

_came_late = False


def share_gpus() -> None:
    """Otherwise the first model that a process makes takes all the memory of each GPU."""
    global _came_late
    context = sys.modules.get("tensorflow.python.eager.context")
    _came_late = _GROWTH not in os.environ and bool(context and context.context_safe())
    os.environ.setdefault(_GROWTH, "true")


def are_gpus_shared() -> bool:
    """Whether TensorFlow was told so before it started."""
    return os.environ.get(_GROWTH) == "true" and not _came_late


def leave_tpu() -> None:
    """The TPU build locks the TPU as it is imported, and one process can hold that lock."""
    os.environ.setdefault(_LOADS_TPU, "0")


def hidden(*, gpus: bool = True) -> dict[str, str]:
    """The variables that hide the TPU, and the GPUs. Ray hides none from a task that asks for none."""
    return {_LOADS_TPU: "0"} | ({"CUDA_VISIBLE_DEVICES": ""} if gpus else {})


def leave_all() -> None:
    os.environ |= hidden()


def take_tpu() -> None:
    """Newer TPUs are reached only as a pluggable device."""
    os.environ.pop(_LOADS_TPU, None)  # "1" would skip the lock.
    if (package := importlib.util.find_spec("libtpu")) and package.submodule_search_locations:
        library = os.path.join(package.submodule_search_locations[0], "libtpu.so")
        os.environ.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")
        os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", library)
