"""Carries an exception from a worker to the caller."""

import contextlib
import traceback
from dataclasses import dataclass

from ray import cloudpickle

from raydist.errors import RaydistError, WorkerError, WorkerLostError, also_a, is_out_of_memory
from raydist.messages import NCCL_HELP, RING_BROKEN
from raydist.util.redact import redacted

# What TensorFlow raises in a healthy worker when a peer has failed.
_ECHO_CLASSES = ("AbortedError", "CancelledError", "UnavailableError")
_ECHO_TEXTS = ("collective ops is aborted", "coordination service", "coordinationservice")
# The worker whose collective has failed gets those texts too. With these, it would fail again.
_LASTING_TEXTS = ("does not support datatype", "invalid usage", "invalid argument")


@dataclass(frozen=True)
class Failure:
    """An exception as plain data, since the real one may not survive pickling."""

    rank: int
    text: str
    pickled: bytes | None = None
    is_echo: bool = False
    is_lost: bool = False
    of_input: bool = False
    is_out_of_memory: bool = False

    def to_error(self) -> WorkerError:
        # An echo with no cause beside it is the network's doing.
        if self.is_lost or self.is_echo:
            lost = WorkerLostError(self.text, self.rank, of_input=self.of_input)
            lost.is_out_of_memory = self.is_out_of_memory
            return lost
        original = None
        with contextlib.suppress(Exception):
            original = cloudpickle.loads(self.pickled) if self.pickled else None
        error = also_a(WorkerError, original)
        error.args = (redacted(self.text),)
        error.rank = self.rank
        error.is_out_of_memory = self.is_out_of_memory
        return error


@dataclass(frozen=True)
class ForCaller:
    """Carries an exception that is no failure of the worker's, and that is raised as it is."""

    error: BaseException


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
    if isinstance(error, RaydistError):
        return Failure(rank, f"{error} (on worker {rank})", pickled)
    trace = "".join(traceback.format_exception(error)).rstrip()
    said = str(error).lower()
    if is_out_of_memory(error):
        text = f"{trace}\n\nworker {rank} ran out of memory."
        return Failure(rank, text, pickled, is_out_of_memory=True)
    is_echo = from_tensorflow and (
        type(error).__name__ in _ECHO_CLASSES or any(text in said for text in _ECHO_TEXTS)
    )
    is_echo &= not any(text in said for text in _LASTING_TEXTS)
    advice = f"\n\n{NCCL_HELP}" if from_tensorflow and "nccl" in said else ""
    text = f"worker {rank} raised {type(error).__name__}.\n\n{trace}{advice}"
    return Failure(rank, text, pickled, is_echo)
