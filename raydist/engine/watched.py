"""Keeps the driver's variables in line with the workers', by watching each read and write."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from raydist.checkpoint.state import Arrays
from raydist.engine.comm import copies
from raydist.engine.compat import tf_compat
from raydist.engine.types import Array, Variable

_is_unwatched = contextvars.ContextVar("is_unwatched", default=False)
# More variables than this are a checkpoint or the like, which a loop takes only now and then.
_MOST_HABITUAL = 32


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Turns off the fetching of variables for this thread, during the block.

    Tracing a step uses every variable, but needs none of their values.
    """
    token = _is_unwatched.set(True)
    try:
        yield
    finally:
        _is_unwatched.reset(token)


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """Leaves any graph that is being built. `init_scope` alone stays in that of a SavedModel."""
    with unwatched(), tf.init_scope(), tf_compat.eager_mode():
        yield


class WatchedVariables:
    """Fetches an outdated variable just before it is used, and finds those that were then changed.

    Args:
        by_key: The driver's variables, by their keys on the workers. All are up to date at first.
        fetch: Returns the workers' values of variables, by key.
        lock: Is held while a use is handled. By default it is one of its own.
    """

    def __init__(
        self,
        by_key: Mapping[str, Variable],
        fetch: Callable[[Sequence[str]], Arrays],
        lock: "threading.RLock | None" = None,
    ) -> None:
        self._by_key = {key: copies.of(variable, 0) for key, variable in by_key.items()}
        self._keys = list(self._by_key)
        self._fetch = fetch
        self._lock = lock or threading.RLock()
        self._outdated: set[str] = set()
        # The workers' values of the variables that were fetched or used, to compare with.
        self._known: Arrays = {}
        self._used: set[str] = set()
        self._misses = 0
        # The variables that were used since `forget`, and the last time that any were.
        self._lately: list[str] = []
        self._habit: list[str] = []
        self._watching = contextlib.ExitStack()

    def watch(self) -> None:
        """Starts to watch the variables, until `close`."""
        variables = list(self._by_key.values())
        self._watching.enter_context(tf_compat.watching(variables, self._notice))

    def close(self) -> None:
        """Stops watching, which leaves ordinary variables."""
        self._watching.close()

    def forget(self, keys: Iterable[str] | None = None) -> None:
        """Notes that the workers have changed these variables, or by default any."""
        self._outdated.update(self._keys if keys is None else keys)
        self._known = {key: x for key, x in self._known.items() if key not in self._outdated}
        self._habit = self._lately or self._habit
        self._lately = []
        self._misses = 0

    def fetch(self, keys: Iterable[str]) -> None:
        """Fetches those of the variables that are out of date."""
        with self._lock:
            if not (outdated := [key for key in keys if key in self._outdated]):
                return
            with _eagerly():
                for key, value in self._fetch(outdated).items():
                    self._by_key[key].assign(value)
                    self._known[key] = value
            self._outdated.difference_update(outdated)

    def fetch_all(self) -> None:
        self.fetch(self._keys)

    def take_changes(self) -> Arrays:
        """Returns the variables that were changed here since the last call, for the workers."""
        changes = {}
        with self._lock:
            for key in sorted(self._used):
                value = self._value(key)
                known = self._known[key]
                if value.shape != known.shape or value.tobytes() != known.tobytes():
                    changes[key] = value
                    self._known[key] = value
            self._used.clear()
        return changes

    def _value(self, key: str) -> Array:
        with _eagerly():
            return np.asarray(self._by_key[key].numpy())

    def _notice(self, index: int) -> None:
        if not _is_unwatched.get():
            with self._lock:
                self._on_use(self._keys[index])

    def _on_use(self, key: str) -> None:
        """Fetches a variable if need be, just before it is read or written."""
        if key in self._outdated:
            self.fetch(dict.fromkeys([key, *self._keys_to_prefetch(key)]))
        elif key not in self._known:
            self._known[key] = self._value(key)
        if key not in self._used:
            self._lately.append(key)
        self._used.add(key)

    def _keys_to_prefetch(self, key: str) -> list[str]:
        """Returns the keys of the variables that are likely to be used after this one.

        A loop that begins as it did last time tends to go on so. And code that uses several
        variables of a group tends to use the next ones too, so their number doubles with each miss.
        """
        if self._habit[:1] == [key] and len(self._habit) <= _MOST_HABITUAL:
            return self._habit
        self._misses += 1
        group = key.partition(":")[0]
        later = self._keys[self._keys.index(key) + 1 :]
        outdated = [each for each in later if each.startswith(group) and each in self._outdated]
        return outdated[: 2**self._misses // 8]
