"""Defines the errors that raydist raises."""

from typing import Any, TypeVar

from raydist.util.redact import redacted

E = TypeVar("E", bound="RaydistError")


class RaydistError(Exception):
    """This is the base class of raydist's errors. It redacts credentials in a message's URIs."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(each) if isinstance(each, str) else each for each in args))


class ConfigError(RaydistError, ValueError):
    """Reports an argument or option that can't be honoured."""


class InputError(RaydistError, ValueError):
    """Reports data that can't be read, or that doesn't fit the model."""


class ModelError(RaydistError, ValueError):
    """Reports a model that raydist can't train as it is written."""


class CheckpointError(RaydistError):
    """Reports a checkpoint that is missing, damaged, unwritable or made for another model."""


class ClusterError(RaydistError, RuntimeError):
    """Reports a cluster that can't provide what was asked of it."""


class NonFiniteError(RaydistError, FloatingPointError):
    """Reports a loss or a gradient that is NaN or infinite."""


class WorkerError(RaydistError):
    """Reports that a worker raised an exception or died.

    The error is also an instance of the class that the worker raised, where Python allows that,
    so `except ValueError` works as it would in one process.

    Attributes:
        rank: The worker that failed, or -1 if it was the input.
    """

    rank: int
    is_out_of_memory = False


class WorkerLostError(WorkerError):
    """Reports a death or a stall that users' code didn't cause, so that trying again may help.

    `of_input` says that the input failed, which must then be opened anew.
    """

    def __init__(self, text: str, rank: int = -1, *, of_input: bool = False) -> None:
        super().__init__(text)
        self.rank = rank
        self.of_input = of_input


def is_out_of_memory(error: BaseException) -> bool:
    """Tells whether Python or TensorFlow ran out of memory, without importing TensorFlow."""
    return isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError"


def original_of(error: BaseException) -> BaseException:
    """Returns the error that `also_a` has made this one from, or else the error itself."""
    return getattr(error, "_original", error)


def also_a(base: type[E], original: BaseException | None) -> E:
    """Returns an error that is an instance of both `base` and the class of `original`.

    It has the attributes of `original`, and no message yet. If the two classes can't be combined,
    it is a plain `base`.
    """
    if original is None:
        return base()
    kind = type(original)
    members: dict[str, Any] = {
        "__module__": "raydist",
        "_original": original,
        "__str__": lambda self: self.args[0],
        # The class can't be found by name, so it is pickled as a plain `base`.
        "__reduce__": lambda self: (base, self.args, {"rank": getattr(self, "rank", -1)}),
    }
    name = kind.__name__ if issubclass(kind, RaydistError) else f"{base.__name__}({kind.__name__})"
    try:
        both: Any = type(name, (base, kind), members)
        error: E = both.__new__(both)
    except TypeError:
        return base()
    vars(error).update(vars(original))
    return error
