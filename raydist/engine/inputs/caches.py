"""Keeps the contents of an `input_fn`'s `cache` stages from one call of it to the next."""

import contextlib
import fcntl
import itertools
import os
from collections.abc import Iterator

import tensorflow as tf

from raydist.engine.compat import tf_data_compat
from raydist.engine.types import Dataset, Function, Tensor


class Caches:
    """Holds one worker's caches for one `input_fn`.

    TensorFlow lets only one process write a file cache, so each worker has files of its own.

    Args:
        parts: The number of parts that the rows are sharded into, of which this worker reads one.
    """

    def __init__(self, rank: int, parts: int) -> None:
        self._is_whole = parts == 1
        own = f".worker{rank}" if rank else ""
        self._suffix = own if self._is_whole else f".part{rank}-of-{parts}"
        self._memory: dict[tuple[int, str], object] = {}
        self._files: dict[str, str] = {}
        self._locks = contextlib.ExitStack()

    @property
    def are_used(self) -> bool:
        """Returns whether the `input_fn` has made a cache."""
        return bool(self._memory or self._files)

    @property
    def has_files(self) -> bool:
        return bool(self._files)

    @contextlib.contextmanager
    def attached(self, *, in_memory: bool = True) -> Iterator[None]:
        """Makes the `cache` stages that are created in this context use these caches.

        With `in_memory=False` that holds only for files, and caches in memory start empty.
        """
        positions = itertools.count()

        def cache(make: Function, rows: Dataset, filename: str | Tensor) -> Dataset:
            if not isinstance(filename, str):
                return make(tf.where(filename == "", filename, filename + self._suffix))
            if filename:
                return make(self._file(filename))
            if tf.inside_function() or not in_memory:
                return make("")
            key = next(positions), repr(rows.element_spec)
            if key not in self._memory:
                self._memory[key] = tf_data_compat.new_memory()
            return tf_data_compat.stored_in(make(""), self._memory[key])

        with tf_data_compat.making_caches(cache):
            yield

    def forget_memory(self) -> None:
        self._memory.clear()

    def close(self) -> None:
        self._memory.clear()
        self._files.clear()
        self._locks.close()

    def _file(self, given: str) -> str:
        """Returns this worker's file prefix for the cache that the user has named `given`."""
        if given not in self._files:
            is_ready = self._is_whole and _is_complete(given)
            own = given if is_ready else given + self._suffix
            self._files[given] = own
            if not _is_complete(own):
                self._remove_stale_lock(own)
        return self._files[given]

    def _remove_stale_lock(self, prefix: str) -> None:
        """Removes TensorFlow's lock file of a cache if its writer has died.

        That file outlives a killed worker. An `flock` doesn't, and so shows whether it is stale.
        """
        # If another job has the lock or the path is not local, TensorFlow's lock stands.
        with contextlib.suppress(OSError):
            lock = os.open(f"{prefix}.held", os.O_CREAT | os.O_RDWR, 0o666)
            self._locks.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.remove(f"{prefix}_0.lockfile")


class ProbeCaches(Caches):
    """Notes whether an `input_fn` makes caches, but keeps no rows and writes no files.

    It is for sampling rows that may belong to another worker.
    """

    def __init__(self) -> None:
        super().__init__(0, 1)
        self._were_asked = False

    @property
    def are_used(self) -> bool:
        return self._were_asked

    @contextlib.contextmanager
    def attached(self, *, in_memory: bool = True) -> Iterator[None]:
        def cache(make: Function, rows: Dataset, filename: str | Tensor) -> Dataset:
            self._were_asked = True
            is_file = not isinstance(filename, str) or filename
            return tf_data_compat.bypassed(make("")) if is_file else make("")

        with tf_data_compat.making_caches(cache):
            yield


def _is_complete(prefix: str) -> bool:
    return bool(tf.io.gfile.exists(f"{prefix}.index"))
