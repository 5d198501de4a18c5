"""The errors that raydist raises."""

from typing import Any, TypeVar

from raydist.util.redact import redacted

E = TypeVar("E", bound="RaydistError")


class RaydistError(Exception):
    """The base of every error that raydist raises."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(each) if isinstance(each, str) else each for each in args))


class ConfigError(RaydistError, ValueError):
    """An argument or option that can't be honoured."""


class InputError(RaydistError, ValueError):
    """Data that can't be read, or that doesn't fit the model."""


class ModelError(RaydistError, ValueError):
    """A model that raydist can't train as it is written."""


class CheckpointError(RaydistError):
    """A checkpoint that is missing, damaged, unwritable or made for another model."""


class ClusterError(RaydistError, RuntimeError):
    """A cluster that can't provide what was asked of it."""


class NonFiniteError(RaydistError, FloatingPointError):
    """A loss or a gradient that is NaN or infinite."""


class WorkerError(RaydistError):
    """A worker raised an exception or died.

    The error is also an instance of the class that the worker raised, where Python allows that,
    so `except ValueError` works as it would in one process.

    Attributes:
        rank: The worker that failed, or -1 if it was the input.
    """

    rank: int
    is_out_of_memory = False


class WorkerLostError(WorkerError):
    """A death or a stall that is not the fault of users' code, so that trying again may help."""

    def __init__(self, text: str, rank: int = -1, *, of_input: bool = False) -> None:
        super().__init__(text)
        self.rank = rank
        self.of_input = of_input


def is_out_of_memory(error: BaseException) -> bool:
    """By its name, since this module doesn't import TensorFlow."""
    return isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError"


def also_a(base: type[E], original: BaseException | None) -> E:
    """An instance of both `base` and the class of `original`, with its attributes and no text."""
    if original is None:
        return base()
    kind = type(original)
    members: dict[str, Any] = {
        "__module__": "raydist",
        "__str__": lambda self: self.args[0],
        # The class can't be found by name, so it travels on as a plain `base`.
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
