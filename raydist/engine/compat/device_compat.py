"""Has Keras trace a step for devices that this process may not have."""

import contextlib
import importlib
from collections.abc import Iterator

from keras.src.backend import tensorflow as backend

from raydist.engine.compat.patching import patched


@contextlib.contextmanager
def tracing_for(accelerator: str | None, *, uses_xla: bool) -> Iterator[None]:
    """Has Keras trace for the workers' `accelerator`, or with `None` for this process's devices.

    Keras chooses cuDNN's recurrent ops, and a convolution's layout, by the devices that it sees.
    """
    if accelerator is None:
        yield
        return
    # XLA has no kernels for cuDNN's ops.
    is_gpu = accelerator == "GPU" and not uses_xla
    is_cpu = accelerator not in ("GPU", "TPU")
    recurrent = importlib.import_module("keras.src.backend.tensorflow.rnn")
    # Keras 3.16 has moved it.
    convolutions = getattr(backend, "ops", backend).nn
    with (
        patched(recurrent, "_is_gpu_available", lambda _: is_gpu, this_thread=True),
        patched(convolutions, "_cpu_only", lambda _: is_cpu, this_thread=True),
    ):
        yield
