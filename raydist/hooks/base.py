"""The `Hook` base class, and what a hook is given."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from raydist.data.options import InputOptions
from raydist.errors import ConfigError
from raydist.messages import WorkerInfo
from raydist.util import checks

T = TypeVar("T")
SignatureFn = Callable[[Any], Any]
Signatures = str | Mapping[str, SignatureFn | None] | None

_DRIVER_ONLY = (
    *("before_job", "has_stopped_job", "next_due_step"),
    *("before_evaluation", "after_evaluation", "before_last_save", "after_job"),
)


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
    def workers(self) -> Sequence[WorkerInfo]:
        """Each worker's `rank`, `pid` and `node`."""

    def stop(self) -> None:
        """Ends training before another step is taken."""

    def save(self) -> None:
        """Saves a checkpoint of this step, once the other hooks have been called too."""

    def get(self, name: str) -> Any:
        """The value of "learning_rate", or of a variable in the `ModelSpec`'s `state`."""

    def set(self, name: str, value: Any) -> None:
        """Sets it, on all replicas."""

    def evaluate(self, input: InputOptions) -> dict[str, Any]:
        """Evaluates the weights as they are now. Training goes on as if nothing had happened."""

    # The rest is only for hooks on the driver.

    @property
    def logs(self) -> Mapping[str, Any]:
        """What Keras's `fit` would show: each figure over the epoch, and the last `val_` scores."""

    @property
    def scores(self) -> Mapping[str, Any] | None:
        """`val_loss` and so on, if this step has been evaluated."""

    @property
    def ends_epoch(self) -> bool:
        """Whether this step is the last of its epoch."""

    @property
    def step_values(self) -> tuple[Mapping[str, NDArray[Any]], NDArray[Any]]:
        """By name what each step of the last run gave, and its rows. Skipped steps are left out."""

    @property
    def learning_rates(self) -> Mapping[str, float]:
        """As the last run left them. Unlike `get`, this asks no worker."""

    @property
    def rows(self) -> int:
        """How many this call of `train` has computed."""

    @property
    def times(self) -> Mapping[str, float]:
        """As `Result.times`, so far."""

    @property
    def failures(self) -> Sequence[tuple[int, str]]:
        """The step and the cause of each failure in this call."""

    @property
    def model_dir(self) -> str:
        """As an absolute path or a URI."""

    @property
    def total_epochs(self) -> int | None:
        """The `epochs` that `train` was given."""

    @property
    def total_steps(self) -> int | None:
        """The step at which the job reaches its limit, if that can be known."""

    @property
    def steps_per_epoch(self) -> int | None:
        """If that can be known."""

    @property
    def has_validation(self) -> bool:
        """Whether this is a call of `train_and_evaluate`."""

    @property
    def is_finished(self) -> bool:
        """In `end`: whether the job has ended by itself, with no error or signal."""

    def weights(self) -> Mapping[str, NDArray[Any]]:
        """The live weights by name, and then the `state`."""

    def model(self, *, read_only: bool = False) -> AbstractContextManager[Any]:
        """A Keras model on the driver that has the live state during a `with` block.

        A variable is fetched when it is used. Changes reach the workers when the block ends.
        """

    def once(self, key: Hashable, fn: Callable[[Any], T]) -> T:
        """`fn(model)` in such a block, once for this step and key.

        When a failure has the step taken again, only its changes are made again.
        """

    def export(self, path: str | os.PathLike[str], signatures: Signatures = None) -> None:
        """As `Trainer.export`, with the live weights."""

    def snapshot(self) -> None:
        """In `after_run`: makes this the step that a failure goes back to."""

    def wait_for_saves(self) -> None:
        """Returns when the saves that have begun are whole."""

    def keep_checkpoint(self, name: str) -> None:
        """As `save`. The checkpoint stays until another is kept under this name."""

    def load_checkpoint(self, name: str) -> bool:
        """Puts back the weights that were kept under this name. Returns whether there are any."""

    def start_profile(self) -> Callable[[], list[bytes]]:
        """Starts TensorFlow's profiler. The result stops it, and gives each worker's XSpace."""


class EvaluationHook:
    """Code that is called within one evaluation. `Hook.before_evaluation` returns one.

    Attributes:
        every_steps: End a run at each multiple of so many batches.
        uses_averages: Whether an optimizer's moving averages take the place of the weights.
    """

    every_steps: int | None = None
    uses_averages = True

    def before_run(self, done: int) -> None:
        """Called with the number of batches done."""

    def after_run(self, done: int, scores: Mapping[str, Any]) -> bool | None:
        """Called with the scores so far. Return True to end the evaluation."""

    def end(self, scores: Mapping[str, Any]) -> None:
        """Called with the final scores."""


class Hook:
    """Code that is called between runs of steps. Override the methods that you need.

    Attributes:
        every_steps: Call `after_run` at exactly the multiples of this step, not after every run.
        every_secs: Call `after_run` once this long has passed, not after every run.
        shows_progress: Whether it takes the place of the progress bar that `train` would add.
    """

    every_steps: int | None = None
    every_secs: float | None = None
    shows_progress = False

    def __init__(self, *, every_steps: int | None = None, every_secs: float | None = None) -> None:
        # A subclass may have set either as a class attribute.
        if every_steps is not None or every_secs is not None:
            self.every_steps = every_steps
            self.every_secs = every_secs

    def begin(self, context: Context) -> None:
        """Called once the workers are ready."""

    def before_run(self, context: Context) -> None:
        """Called before every run."""

    def after_run(self, context: Context) -> None:
        """Called after a run."""

    def end(self, context: Context) -> None:
        """Called when training ends, also after an error, if `begin` was."""

    def get_state(self) -> Any:
        """What checkpoints hold for this hook: numbers, text, NumPy arrays, lists, dicts by text."""

    def set_state(self, state: Any) -> None:
        """Called with what `get_state` gave, before `begin` and when a failure undoes steps."""

    # The rest is only for hooks on the driver.

    def before_job(self, context: Context) -> None:
        """Called first in each call of `train`, before `set_state`. There are no workers yet."""

    def has_stopped_job(self) -> bool:
        """Whether the state from `set_state` says that the job is over, so no worker need start."""
        return False

    def next_due_step(self, step: int) -> int | None:
        """A step after `step` at which a run must end and `after_run` be called. It only answers."""
        return None

    def before_evaluation(self, context: Context) -> EvaluationHook | None:
        """Called before `train_and_evaluate` scores each of its inputs."""

    def after_evaluation(self, context: Context) -> None:
        """Called after each evaluation of `train_and_evaluate`, before `after_run`."""

    def before_last_save(self, context: Context) -> None:
        """Called when training ends by itself. A job that is cut off first calls it when rerun."""

    def has_last_work(self) -> bool:
        """Whether `before_last_save` is worth starting workers for, in such a job."""
        return overrides(self, "before_last_save")

    def after_job(self, context: Context) -> None:
        """Called last, if training has ended with no error and the last save is whole."""


class SaveListener:
    """Code that is called around each save. With one, training waits for each save to be whole."""

    def begin(self, context: Context) -> None:
        """Called once the workers are ready."""

    def before_save(self, context: Context) -> None:
        """Called before the state is taken."""

    def after_save(self, context: Context, checkpoint: Any) -> bool | None:
        """Called with the whole `ray.train.Checkpoint`. Return True to stop the job."""

    def end(self, context: Context) -> None:
        """Called when training ends, also after an error, if `begin` was."""


def overrides(hook: Hook, method: str) -> bool:
    return getattr(type(hook), method) is not getattr(Hook, method)


def checked_hooks(name: str, hooks: Iterable[Hook], *, on_workers: bool = False) -> list[Hook]:
    checked = checks.each_a(name, hooks, Hook, "raydist.Hook instance")
    for hook in checked:
        kind = type(hook).__name__
        checks.optional_whole(f"{kind}.every_steps", hook.every_steps)
        checks.optional_seconds(f"{kind}.every_secs", hook.every_secs)
        if hook.every_steps and hook.every_secs:
            raise ConfigError(f"{kind} sets both every_steps and every_secs. Choose one.")
        if on_workers and any(overrides(hook, method) for method in _DRIVER_ONLY):
            raise ConfigError(
                f"{kind} runs on the driver. Pass it to train(hooks=...), not as {name}."
            )
    return checked
