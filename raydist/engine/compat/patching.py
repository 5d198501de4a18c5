"""The one way to patch a library. A name that the library has dropped raises `AttributeError`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


def patch(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, `owner.name(...)` is `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    put(owner, name, replacement)


@contextlib.contextmanager
def patched(
    owner: object, name: str, wrapper: Callable[..., Any], *, this_thread: bool = False
) -> Iterator[None]:
    """`patch` for a while. With `this_thread`, other threads still get the original."""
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
        if before is None:
            delattr(owner, name) if isinstance(owner, type) else vars(owner).pop(name)
        else:
            put(owner, name, before)


def put(owner: object, name: str, value: object) -> None:
    # Not through an instance's `__setattr__`, with which Keras tracks state.
    setattr(owner, name, value) if isinstance(owner, type) else vars(owner).update({name: value})
