"""Carries an exception from a worker to the caller."""

import contextlib
import sys
import traceback
from dataclasses import dataclass

from ray import cloudpickle

from raydist.errors import (
    RaydistError,
    WorkerError,
    WorkerLostError,
    also_a,
    is_out_of_memory,
    original_of,
)
from raydist.messages import NCCL_HELP, RING_BROKEN
from raydist.util.redact import redacted

# What TensorFlow raises in a healthy worker when a peer has failed.
_SECONDARY_CLASSES = ("AbortedError", "CancelledError", "UnavailableError")
_SECONDARY_TEXTS = ("collective ops is aborted", "coordination service", "coordinationservice")
# The worker whose collective has failed gets those texts too. With these, it would fail again.
_LASTING_TEXTS = ("does not support datatype", "invalid usage", "invalid argument")


@dataclass(frozen=True)
class Failure:
    """Holds a worker's exception as plain data, since the real one may not survive pickling.

    Attributes:
        is_secondary: Whether it only follows from a peer's failure, as an aborted collective does.
        is_lost: Whether the original was a `WorkerLostError`, from which the job can recover.
        of_input: Whether that loss was in reading the input.
    """

    rank: int
    text: str
    pickled: bytes | None = None
    is_secondary: bool = False
    is_lost: bool = False
    of_input: bool = False
    is_out_of_memory: bool = False

    def to_error(self) -> WorkerError:
        """Returns the error for the driver to raise.

        If the original can be unpickled, the error is also an instance of its class.
        """
        # A secondary failure is raised only if no worker reports a cause: the network is at fault.
        if self.is_lost or self.is_secondary:
            lost = WorkerLostError(self.text, self.rank, of_input=self.of_input)
            lost.is_out_of_memory = self.is_out_of_memory
            return lost
        original = None
        # Unpickling one of TensorFlow's errors would make the driver import it.
        if self.pickled and (
            b"tensorflow.python" not in self.pickled or "tensorflow" in sys.modules
        ):
            with contextlib.suppress(Exception):
                original = cloudpickle.loads(self.pickled)
        error = also_a(WorkerError, original)
        error.args = (redacted(self.text),)
        error.rank = self.rank
        error.is_out_of_memory = self.is_out_of_memory
        return error


@dataclass(frozen=True)
class CallerError:
    """Carries an exception that is no failure of the worker, for the driver to raise as it is."""

    error: BaseException


def for_another_process(error: Exception) -> Failure:
    """Returns one of the driver's exceptions as a `Failure`, with its message as it is."""
    pickled = None
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(original_of(error))
    return Failure(getattr(error, "rank", None) or 0, str(error), pickled)


def capture(rank: int, error: Exception) -> Failure:
    """Returns a worker's exception as a `Failure`, with its message and its kind."""
    if isinstance(error, WorkerLostError):
        return Failure(rank, f"worker {rank}: {error}", is_lost=True, of_input=error.of_input)
    from_tensorflow = type(error).__module__.startswith("tensorflow")
    pickled = None
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(error)
    if RING_BROKEN in str(error):
        return Failure(rank, f"worker {rank} lost its connection to a neighbour", is_secondary=True)
    if isinstance(error, RaydistError):
        return Failure(rank, f"{error} (on worker {rank})", pickled)
    trace = "".join(traceback.format_exception(error)).rstrip()
    message = str(error).lower()
    if is_out_of_memory(error):
        text = f"{trace}\n\nworker {rank} ran out of memory."
        return Failure(rank, text, pickled, is_out_of_memory=True)
    is_secondary = from_tensorflow and (
        type(error).__name__ in _SECONDARY_CLASSES
        or any(text in message for text in _SECONDARY_TEXTS)
    )
    is_secondary &= not any(text in message for text in _LASTING_TEXTS)
    advice = f"\n\n{NCCL_HELP}" if from_tensorflow and "nccl" in message else ""
    text = f"worker {rank} raised {type(error).__name__}.\n\n{trace}{advice}"
    return Failure(rank, text, pickled, is_secondary)
