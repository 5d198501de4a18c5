"""What a job does inside its task or actor of Ray Data."""

import dataclasses
import functools
import os
import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from raydist.data.executor.objects import checked
from raydist.data.tasks import Note
from raydist.errors import InputError, RaydistError
from raydist.runtime import accelerators

# Ray sends a result of up to 100 KiB to the task's owner, and rows must not pass through the driver.
_INLINE_BYTES = 102 << 10


@dataclasses.dataclass(frozen=True)
class Ending(Note):
    """A job's last output."""

    seconds: float
    summaries: list[Any]
    error: RaydistError | None


class _ValueTable(pd.DataFrame):  # type: ignore[misc]
    """Ray Data's tasks must yield tables. This one is stored as the value that it stands for.

    An `Ending` has no rows, so the driver knows it without fetching it.
    """

    value: object = None

    def __init__(self, value: object) -> None:
        super().__init__(index=range(0 if isinstance(value, Ending) else 1))
        self.value = value

    def __reduce__(self) -> tuple[object, ...]:
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(self.value, 5, buffer_callback=buffers.append)
        if not isinstance(self.value, Note | RaydistError):
            head = head.ljust(_INLINE_BYTES - sum(buffer.raw().nbytes for buffer in buffers))
        return functools.partial(pickle.loads, buffers=buffers), (head,)


def prepare(set_up: Callable[[], None] | None = None) -> None:
    """Prepares a process in which TensorFlow may parse records, or be used by a transform."""
    accelerators.leave_all()
    # It would complain of each GPU that it doesn't find.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Nor need Keras, which comes with it, load what it only plots with.
    os.environ["RAYDIST_LAZY_IMPORTS"] = "1"
    if set_up:
        set_up()


def run(arguments: Iterator[Any], number: int) -> Iterator[_ValueTable]:
    """Runs one job. An error is returned, since a raised one would end the other jobs too."""
    prepare()
    (pickled, returns), *inputs = arguments
    started = time.monotonic()
    summaries = []
    error = None
    try:
        produce = pickle.loads(pickled)
        started = time.monotonic()
        for value, summary in produce(*map(checked, inputs)):
            yield _ValueTable(value)
            summaries.append(summary)
    except RaydistError as caught:
        error = caught
    except Exception:
        error = InputError(f"Reading the input failed:\n{traceback.format_exc()}")
    # Where Ray makes lost results again, their users find the error in their place.
    for _ in range(returns - len(summaries)):
        yield _ValueTable(error)
    yield _ValueTable(Ending(time.monotonic() - started, summaries, error))
