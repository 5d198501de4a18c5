"""Recovery: replace the workers, go back to a safe step, and try again."""

from collections.abc import Callable
from typing import TypeVar

from raydist.driver.executor import Executor
from raydist.driver.health import Failures
from raydist.errors import WorkerLostError
from raydist.util.log import logger

T = TypeVar("T")


def with_recovery(
    executor: Executor, attempt: Callable[[], T], roll_back: Callable[[WorkerLostError], int]
) -> T:
    """Calls `attempt` until no worker is lost in it. `roll_back` returns the step to go on from."""
    failures = Failures(executor.recovery.max_failures)
    while True:
        try:
            return attempt()
        except WorkerLostError as error:
            executor.replace(error)
            step = roll_back(error)
            failures.add(error, step)
            logger.warning("%s\nThe workers are replaced, and go on from step %d.", error, step)
