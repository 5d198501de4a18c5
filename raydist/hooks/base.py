"""The `Hook` base class, and what a hook is given."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from raydist import checks
from raydist.errors import ConfigError

if TYPE_CHECKING:
    from raydist.data.options import InputOptions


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

        It is empty before the first run. Right after an evaluation it also has `val_loss` and so on.
        """

    @property
    def workers(self) -> Sequence[_Worker]:
        """Each worker's `rank`, `pid` and `node`."""

    def stop(self) -> None:
        """Ends training before another step is taken."""

    def save(self) -> None:
        """Saves a checkpoint of this step, once the other hooks have been called too."""

    def get(self, name: str) -> Any:
        """The value of "learning_rate", or of a variable in the `ModelSpec`'s `state`."""

    def set(self, name: str, value: Any) -> None:
        """Sets it, on all replicas."""

    def evaluate(self, input: "InputOptions") -> dict[str, Any]:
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

    def get_state(self) -> Any:
        """What checkpoints hold for this hook: numbers, text, NumPy arrays, lists and dicts."""

    def set_state(self, state: Any) -> None:
        """Called with what `get_state` gave, before `begin` and when a failure undoes steps."""


class SaveListener:
    """Subclass it to be told of saves. With one, training waits for each save to be whole."""

    def begin(self, context: Context) -> None:
        """Called once the workers are ready."""

    def before_save(self, context: Context) -> None:
        """Called before the state is taken."""

    def after_save(self, context: Context, checkpoint: Any) -> bool | None:
        """Called with the whole `ray.train.Checkpoint`. Return True to stop the job."""

    def end(self, context: Context) -> None:
        """Called when training ends, also after an error, if `begin` was."""


class DriverHook(Hook):
    """One of raydist's own hooks, which may ask more of the driver."""

    # Whether `after_run` is also called after each evaluation, whatever the hook's cadence.
    _sees_evaluations = False
    # Whether its `_finish` must be made up for, if the job is cut off after its last step.
    _has_last_work = False

    def _reset(self) -> None:
        """Forgets its state, since it may have served another job."""

    def _next_step(self, step: int) -> int | None:
        """A later step at which a run must end."""
        return None

    def _has_stopped(self) -> bool:
        """Whether its state says that the job is over."""
        return False

    def _finish(self, context: Any) -> None:
        """Called when training ends with no error, before the last save."""

    def _after_job(self, context: Any) -> None:
        """Called when training ends with no error, after the last save and every hook's `end`."""


def checked_hooks(name: str, hooks: Any, *, on_workers: bool = False) -> list[Hook]:
    checked = checks.each_a(name, hooks, Hook, "raydist.Hook instance")
    for hook in checked:
        kind = type(hook).__name__
        checks.optional_whole(f"{kind}.every_steps", hook.every_steps)
        checks.optional_seconds(f"{kind}.every_secs", hook.every_secs)
        if hook.every_steps and hook.every_secs:
            raise ConfigError(f"{kind} sets both every_steps and every_secs. Choose one.")
        if on_workers and isinstance(hook, DriverHook):
            raise ConfigError(
                f"{kind} runs on the driver. Pass it to train(hooks=...), not as {name}."
            )
    return checked
