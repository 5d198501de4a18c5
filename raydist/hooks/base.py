"""The `Hook` base class, and what a hook is given."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from raydist.data.input import Input


class _Worker(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def pid(self) -> int: ...
    @property
    def node(self) -> str: ...


class Context(Protocol):
    """A hook's view of the job."""

    @property
    def step(self) -> int:
        """The global batches done, over the whole job."""

    @property
    def epoch(self) -> int:
        """The epochs done, over the whole job."""

    @property
    def metrics(self) -> Mapping[str, Any]:
        """`loss` over the last run, `last_loss` of its last step, and each metric over the epoch.

        It is empty before the first run.
        """

    @property
    def workers(self) -> Sequence[_Worker]:
        """Each worker's `rank`, `pid` and `node`."""

    def stop(self) -> None:
        """Ends training before another step is taken."""

    def save(self) -> None:
        """Saves a checkpoint of this step."""

    def evaluate(self, input: Input) -> dict[str, Any]:
        """Evaluates the weights as they are now. Training goes on as if nothing had happened."""


class Hook:
    """Subclass it, and override the methods that you need.

    Attributes:
        every_steps: Call `after_run` at exactly the multiples of this step, not after every run.
        every_secs: Call `after_run` once this long has passed, not after every run.
    """

    every_steps: int | None = None
    every_secs: float | None = None

    def __init__(self, *, every_steps: int | None = None, every_secs: float | None = None) -> None:
        # A subclass may have set either as a class attribute.
        if every_steps is not None or every_secs is not None:
            self.every_steps, self.every_secs = every_steps, every_secs

    def begin(self, context: Context) -> None:
        """Called once the workers are ready."""

    def before_run(self, context: Context) -> None:
        """Called before every run."""

    def after_run(self, context: Context) -> None:
        """Called after a run."""

    def end(self, context: Context) -> None:
        """Called when training ends, also after an error, if `begin` was."""
