"""Patches libraries' functions. A name that a library has dropped raises `AttributeError`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


def patch(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes `owner.name(...)` call `wrapper(original, ...)` from now on."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    put(owner, name, replacement)


@contextlib.contextmanager
def patched(
    owner: object, name: str, wrapper: Callable[..., Any], *, this_thread: bool = False
) -> Iterator[None]:
    """Patches a function until the block ends.

    With `this_thread`, other threads get the original.
    """
    before = vars(owner).get(name)
    thread = threading.get_ident()

    def in_this_thread(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    patch(owner, name, in_this_thread if this_thread else wrapper)
    try:
        yield
    finally:
        if before is not None:
            put(owner, name, before)
        elif isinstance(owner, type):
            delattr(owner, name)
        else:
            del vars(owner)[name]


def put(owner: object, name: str, value: object) -> None:
    """Sets an attribute, bypassing an instance's `__setattr__`, in which Keras tracks state."""
    if isinstance(owner, type):
        setattr(owner, name, value)
    else:
        vars(owner)[name] = value
