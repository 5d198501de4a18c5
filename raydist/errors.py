"""The errors that raydist raises."""

from raydist.redact import redacted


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


class WorkerLostError(WorkerError):
    """A death or a stall that is not the fault of users' code, so that trying again may help."""

    def __init__(self, text: str, rank: int = -1, *, of_input: bool = False) -> None:
        super().__init__(text)
        self.rank, self.of_input = rank, of_input
