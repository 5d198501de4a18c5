"""Replaces `Model.fit`, `evaluate` and `predict` in Keras 3 and Keras 2, now or on their import.

It is apart from the engine's patches, since loading the engine loads TensorFlow. That would come
before the environment variables that a script sets for it.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import wrapt

LIBRARIES = ("keras", "tf_keras")
METHODS = ("fit", "evaluate", "predict")


class ModelPatches:
    """Sends each call of those methods to `route(name, original, model, args, kwargs)`."""

    def __init__(self, route: Callable[..., Any]) -> None:
        self._route = route
        self._lock = threading.RLock()
        self._users = 0
        self._has_hooks = False
        self._classes: list[type] = []
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Keeps the methods replaced until the last such block has ended."""
        with self._lock:
            if not self._has_hooks:
                self._has_hooks = True
                for library in LIBRARIES:
                    wrapt.register_post_import_hook(self._note_import, library)
            if not self._users:
                for owner in self._classes:
                    self._replace(owner)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _note_import(self, library: Any) -> None:
        with self._lock:
            self._classes.append(library.Model)
            if self._users:
                self._replace(library.Model)

    def _replace(self, owner: type) -> None:
        for name in METHODS:
            original = getattr(owner, name)
            if name in vars(owner):
                self._undo.callback(setattr, owner, name, original)
            else:
                self._undo.callback(delattr, owner, name)
            setattr(owner, name, self._replacement(name, original))

    def _replacement(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def replacement(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._route(name, original, model, args, kwargs)

        return replacement
