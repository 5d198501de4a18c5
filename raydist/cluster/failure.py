"""Carries an exception from a worker to the caller."""

import contextlib
import traceback
from dataclasses import dataclass
from typing import Any

from ray import cloudpickle

from raydist.errors import RaydistError, WorkerError, WorkerLostError
from raydist.messages import RING_BROKEN
from raydist.redact import redacted

OUT_OF_MEMORY = (
    "ran out of memory. Compute each batch in parts with Config(accumulate=2) or more, which keeps "
    "the result, or use more workers."
)

# What TensorFlow raises in a healthy worker when a peer has failed.
_ECHO_CLASSES = ("AbortedError", "CancelledError", "UnavailableError")
_ECHO_TEXTS = ("collective ops is aborted", "coordination service", "coordinationservice")


@dataclass(frozen=True)
class Failure:
    """An exception as plain data, since the real one may not survive pickling."""

    rank: int
    text: str
    pickled: bytes | None = None
    is_echo: bool = False
    is_lost: bool = False
    of_input: bool = False

    def to_error(self) -> WorkerError:
        # An echo with no cause beside it is the network's doing.
        if self.is_lost or self.is_echo:
            return WorkerLostError(self.text, self.rank, of_input=self.of_input)
        original = None
        with contextlib.suppress(Exception):
            original = cloudpickle.loads(self.pickled) if self.pickled else None
        error = _both(original) if original is not None else WorkerError()
        error.args = (redacted(self.text),)
        error.rank = self.rank
        return error


def capture(rank: int, error: Exception) -> Failure:
    if isinstance(error, WorkerLostError):
        return Failure(rank, f"worker {rank}: {error}", is_lost=True, of_input=error.of_input)
    from_tensorflow = type(error).__module__.startswith("tensorflow")
    pickled = None
    # Unpickling one of TensorFlow's errors would make the driver import it.
    if not from_tensorflow:
        with contextlib.suppress(Exception):
            pickled = cloudpickle.dumps(error)
    if RING_BROKEN in str(error):
        return Failure(rank, f"worker {rank} lost its connection to a neighbour", is_echo=True)
    is_echo = from_tensorflow and (
        type(error).__name__ in _ECHO_CLASSES
        or any(text in str(error).lower() for text in _ECHO_TEXTS)
    )
    if isinstance(error, RaydistError):
        return Failure(rank, f"{error} (on worker {rank})", pickled)
    trace = "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError":
        return Failure(rank, f"{trace}\n\nworker {rank} {OUT_OF_MEMORY}", pickled)
    return Failure(
        rank, f"worker {rank} raised {type(error).__name__}.\n\n{trace}", pickled, is_echo
    )


def _both(original: BaseException) -> WorkerError:
    """An instance of both `WorkerError` and the class of `original`, with its attributes."""
    kind = type(original)
    members: dict[str, Any] = {
        "__module__": "raydist",
        "__str__": lambda self: self.args[0],
        # The class can't be found by name, so it travels on as a plain WorkerError.
        "__reduce__": lambda self: (WorkerError, self.args, {"rank": self.rank}),
    }
    try:
        name = kind.__name__ if issubclass(kind, RaydistError) else f"WorkerError({kind.__name__})"
        both: Any = type(name, (WorkerError, kind), members)
        error: WorkerError = both.__new__(both)
    except TypeError:
        return WorkerError()
    vars(error).update(vars(original))
    return error
