"""Runs reading and splitting as stateless Ray tasks."""

import collections
import contextlib
import itertools
import os
import pickle
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray

from raydist.data.columns import Array
from raydist.data.tasks import Compute, Handle, Produce
from raydist.errors import InputError, RaydistError, WorkerLostError
from raydist.log import Waiting

# Ray sends a result of up to 100 KiB to the task's owner, which is the driver.
_INLINE_BYTES = 102 << 10


@dataclass(frozen=True)
class Stored:
    """An object in Ray's store. `token` is a tiny sibling that tells how its task ended."""

    ref: Any
    token: Any = None

    def __reduce__(self) -> tuple[object, ...]:
        # Each reference that another process borrows costs the driver messages.
        return Stored, (self.ref,)

    def get(self) -> Any:
        with _plain_errors():
            return _checked(ray.get(self.ref))

    def wait(self, seconds: float) -> bool:
        try:
            with _plain_errors():
                if self.token is not None:
                    _checked(ray.get(self.token, timeout=seconds))
        except ray.exceptions.GetTimeoutError:
            return False
        return True


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Raises raydist's own error from inside Ray's wrappers, or else one that quotes Ray's."""
    try:
        yield
    except ray.exceptions.GetTimeoutError:
        raise
    except ray.exceptions.RayError as error:
        cause: BaseException = error
        while isinstance(cause, ray.exceptions.RayTaskError):
            cause = cause.cause
        if isinstance(cause, ray.exceptions.RayError):
            raise WorkerLostError(f"rows were lost: {str(cause).strip()}", of_input=True) from None
        known = isinstance(cause, RaydistError)
        raise (cause if known else InputError(f"Reading the input failed: {error}")) from None


class _Packed:
    """A wrapper that unpickles as its value, and is always large enough to stay in the store.

    Plain pickling also keeps Ray from loading all of Ray Data to serialize an Arrow table.
    """

    def __init__(self, value: object) -> None:
        self._buffers: list[pickle.PickleBuffer] = []
        self._head = pickle.dumps(value, 5, buffer_callback=self._buffers.append)

    def __reduce__(self) -> tuple[object, ...]:
        raw = [memoryview(self._head), *(buffer.raw() for buffer in self._buffers)]
        head, *buffers = (np.frombuffer(buffer, np.uint8) for buffer in raw)
        size = sum(buffer.nbytes for buffer in raw)
        return _unpack, (head, buffers, np.zeros(max(_INLINE_BYTES - size, 0), np.uint8))


def _unpack(head: Array, buffers: Sequence[Array], _ballast: Array) -> object:
    return pickle.loads(head.data, buffers=buffers)


def _run(fn: Compute, returns: int, _after: object, *inputs: object) -> tuple[Any, ...]:
    """An error is returned, since Ray would log a raised one for each result that nobody fetches."""
    try:
        return (None, *map(_Packed, fn(*map(_checked, inputs))))
    except ray.exceptions.RayError:
        raise
    except RaydistError as error:
        return (error,) * (1 + returns)
    except Exception:
        return (InputError(f"Reading the input failed:\n{traceback.format_exc()}"),) * (1 + returns)


def _checked(result: object) -> object:
    if isinstance(result, RaydistError):
        raise result
    return result


def _produce(producer: Produce) -> Iterator[object]:
    # TensorFlow, which parses TFRecords, would complain of each GPU that it doesn't find.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Nor need Keras, which comes with it, load what it only plots with.
    os.environ["RAYDIST_LAZY_IMPORTS"] = "1"
    for value, summary in producer():
        yield _Packed(value)
        yield summary


class RayTasks:
    """`Tasks` on Ray. They take no CPU and join no placement group, so workers never starve them.

    Ray starts any number of such tasks at once, so each queued one waits for an earlier one.
    """

    def __init__(self) -> None:
        options: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": "DEFAULT"}
        self._run = ray.remote(**options)(_run)
        self._produce = ray.remote(**options)(_produce)
        resources = ray.cluster_resources()
        self.parallelism = min(max(int(resources.get("CPU", 0)) // 3, 1), 64)
        self.memory = int(resources.get("object_store_memory", 0))
        self._last_queued: collections.deque[Any] = collections.deque([None] * self.parallelism)
        self._recent: collections.deque[Any] = collections.deque(maxlen=256)

    def cancel(self) -> None:
        if ray.is_initialized() and self._recent:
            for token in ray.wait(list(self._recent), num_returns=len(self._recent), timeout=0)[1]:
                ray.cancel(token, force=True)

    def put(self, value: object) -> Handle:
        return Stored(ray.put(value))

    def submit(
        self, fn: Compute, inputs: Sequence[Any], *, returns: int, queued: bool = False
    ) -> list[Handle]:
        after = self._last_queued.popleft() if queued else None
        task = self._run.options(num_returns=1 + returns)
        token, *refs = task.remote(fn, returns, after, *(handle.ref for handle in inputs))
        self._recent.append(token)
        if queued:
            self._last_queued.append(token)
        return [Stored(ref, token) for ref in refs]

    def produce(self, producers: Sequence[Produce]) -> Iterator[tuple[Handle, Any]]:
        starting = (self._produce.remote(producer) for producer in producers)
        running: collections.deque[Any] = collections.deque(
            itertools.islice(starting, self.parallelism)
        )
        waiting = Waiting()
        for done in range(len(producers)):
            generator = running.popleft()
            while True:
                while not ray.wait([generator], timeout=1)[0]:
                    waiting.tick(lambda: f"the input to be read: {done} of {len(producers)} parts")  # noqa: B023
                refs = list(itertools.islice(generator, 2))
                if not refs:
                    break
                # A generator that fails gives one last reference, which holds the error.
                with _plain_errors():
                    summary = ray.get(refs[-1])
                yield Stored(refs[0]), summary
            running.extend(itertools.islice(starting, 1))
