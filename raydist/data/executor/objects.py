"""Refers to values in Ray's object store, and unwraps Ray's errors.

Workers import this, so it must not load Ray Data, which takes 50 MB and half a second.
"""

import dataclasses
import traceback
from typing import Any

import ray

from raydist.errors import InputError, RaydistError, WorkerLostError


@dataclasses.dataclass(frozen=True)
class ObjectHandle:
    """Serves as the `Handle` of an object that is in the store already.

    Attributes:
        roots: The references that Ray needs to make the object again if its node is lost.
    """

    ref: Any
    roots: frozenset[Any] = frozenset()
    seconds: float = 0.0

    def __reduce__(self) -> tuple[object, ...]:
        # Each reference that another process borrows costs the driver messages.
        return ObjectHandle, (self.ref,)

    def get(self) -> Any:
        try:
            return checked(ray.get(self.ref))
        except ray.exceptions.RayError as error:
            raise plain_error(error) from None

    def wait(self, seconds: float) -> bool:
        return True

    def if_ready(self) -> "ObjectHandle":
        return self


def checked(value: Any) -> Any:
    """Returns a task's result, or raises the error that a failed task has left in its place."""
    if isinstance(value, RaydistError):
        raise value
    return value


def plain_error(error: BaseException) -> RaydistError:
    """Unwraps Ray's error: a `WorkerLostError` for a loss, which alone is worth a retry.

    One of raydist's own errors is returned as it is, and any other becomes an `InputError`.
    """
    cause = error
    while isinstance(cause, ray.exceptions.RayTaskError):
        cause = cause.cause
    # Settings are refused while Ray unpickles a task's arguments.
    if isinstance(inner := getattr(cause, "client_exc", None), RaydistError):
        return inner
    if isinstance(cause, RaydistError):
        return cause
    is_users = isinstance(cause, ray.exceptions.UserCodeException)
    is_users |= "error raised in its creation task" in str(cause)
    if isinstance(cause, ray.exceptions.RayError) and not is_users:
        return WorkerLostError(f"rows were lost: {str(cause).strip()}", of_input=True)
    is_remote = isinstance(error, ray.exceptions.RayError)
    trace = str(error) if is_remote else "".join(traceback.format_exception(error))
    return InputError(f"Reading the input failed:\n{trace.strip()}")
