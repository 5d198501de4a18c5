"""Recovers from a lost worker: ends the group, goes back to a safe step, and tries again."""

from collections.abc import Callable
from typing import TypeVar

from raydist.driver.executor import Executor
from raydist.driver.health import FailureCounter
from raydist.errors import WorkerLostError
from raydist.util.log import logger

T = TypeVar("T")


def with_recovery(
    executor: Executor, attempt: Callable[[], T], roll_back: Callable[[WorkerLostError], int]
) -> T:
    """Returns `attempt()`, and calls it again after each lost worker, up to `max_failures`.

    In between, it ends the group and calls `roll_back`, which returns the step to go on from.
    """
    failures = FailureCounter(executor.recovery.max_failures)
    while True:
        try:
            return attempt()
        except WorkerLostError as error:
            executor.replace(error)
            step = roll_back(error)
            failures.add(error, step)
            logger.warning("%s\nThe workers are replaced, and go on from step %d.", error, step)
