"""Runs one call of a function inside a task or an actor of Ray Data."""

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
from raydist.data.tasks import SmallResult
from raydist.errors import InputError, RaydistError
from raydist.runtime import accelerators

# Ray sends a result of up to 100 KiB to the task's owner, and rows must not pass through the driver.
_INLINE_BYTES = 102 << 10


@dataclasses.dataclass(frozen=True)
class CallReport(SmallResult):
    """Tells how a call went. It is the call's last output."""

    seconds: float
    summaries: list[Any]
    error: RaydistError | None


class _ValueTable(pd.DataFrame):  # type: ignore[misc]
    """Wraps a value as a table, which Ray Data's tasks must yield. It unpickles as the value.

    The table of a `CallReport` has no rows, so the driver recognizes it without fetching it.
    """

    value: object = None

    def __init__(self, value: object) -> None:
        super().__init__(index=range(0 if isinstance(value, CallReport) else 1))
        self.value = value

    def __reduce__(self) -> tuple[object, ...]:
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(self.value, 5, buffer_callback=buffers.append)
        if not isinstance(self.value, SmallResult | RaydistError):
            head = head.ljust(_INLINE_BYTES - sum(buffer.raw().nbytes for buffer in buffers))
        return functools.partial(pickle.loads, buffers=buffers), (head,)


def prepare(set_up: Callable[[], None] | None = None) -> None:
    """Prepares a process in which TensorFlow may parse records, or be used by a transform."""
    accelerators.hide_all()
    # TensorFlow would complain of each GPU that it doesn't find.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Keras is loaded with TensorFlow, and need not import its plotting libraries here.
    os.environ["RAYDIST_LAZY_IMPORTS"] = "1"
    if set_up:
        set_up()


def run(arguments: Iterator[Any], number: int) -> Iterator[_ValueTable]:
    """Runs one call. An error is yielded, since a raised one would end the other calls too."""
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
    # If Ray is remaking lost results, whoever reads the missing ones finds the error instead.
    for _ in range(returns - len(summaries)):
        yield _ValueTable(error)
    yield _ValueTable(CallReport(time.monotonic() - started, summaries, error))
