"""What an `input_fn`'s `cache` stages hold, kept from one call of the function to the next."""

import contextlib
import fcntl
import itertools
import os
from collections.abc import Iterator

import tensorflow as tf

from raydist.engine.compat import tf_data_compat
from raydist.engine.types import Dataset, Function, Tensor


class Caches:
    """One worker's caches for one `input_fn`.

    TensorFlow lets only one process write a file cache, so each worker has files of its own.
    It reads one of so many `parts` of the rows.
    """

    def __init__(self, rank: int, parts: int) -> None:
        self._is_whole = parts == 1
        own = f".worker{rank}" if rank else ""
        self._suffix = own if self._is_whole else f".part{rank}-of-{parts}"
        self._memory: dict[tuple[int, str], object] = {}
        self._files: dict[str, str] = {}
        self._held = contextlib.ExitStack()

    @property
    def are_used(self) -> bool:
        return bool(self._memory or self._files)

    @property
    def has_files(self) -> bool:
        return bool(self._files)

    @contextlib.contextmanager
    def attached(self, *, in_memory: bool = True) -> Iterator[None]:
        """Around a call of the function. Without `in_memory`, only files are taken over."""
        places = itertools.count()

        def cache(make: Function, rows: Dataset, filename: str | Tensor) -> Dataset:
            if not isinstance(filename, str):
                return make(tf.where(filename == "", filename, filename + self._suffix))
            if filename:
                return make(self._file(filename))
            if tf.inside_function() or not in_memory:
                return make("")
            key = next(places), repr(rows.element_spec)
            if key not in self._memory:
                self._memory[key] = tf_data_compat.new_memory()
            with tf_data_compat.caching_in(self._memory[key]):
                return make("")

        with tf_data_compat.making_caches(cache):
            yield

    def forget_memory(self) -> None:
        self._memory.clear()

    def close(self) -> None:
        self._memory.clear()
        self._files.clear()
        self._held.close()

    def _file(self, given: str) -> str:
        if given not in self._files:
            is_ready = self._is_whole and _is_complete(given)
            self._files[given] = own = given if is_ready else given + self._suffix
            if not _is_complete(own):
                self._take_over(own)
        return self._files[given]

    def _take_over(self, prefix: str) -> None:
        """TensorFlow's lock outlives a killed worker. The system's doesn't, and so tells if it's stale."""
        # If another job holds it or the path is not local, TensorFlow's lock stands.
        with contextlib.suppress(OSError):
            held = os.open(f"{prefix}.held", os.O_CREAT | os.O_RDWR, 0o666)
            self._held.callback(os.close, held)
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.remove(f"{prefix}_0.lockfile")


class ProbeCaches(Caches):
    """For a look at rows that may not be this worker's, of which nothing may be kept."""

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
