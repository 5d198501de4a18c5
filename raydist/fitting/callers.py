"""Reads the call stack, which alone tells on whose behalf one of Keras's methods is called."""

import inspect
import types
from collections.abc import Iterator


def frames() -> Iterator[types.FrameType]:
    """Yields this thread's frames, from the innermost outwards."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
