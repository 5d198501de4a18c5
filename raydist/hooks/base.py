"""Defines the hook API: `Hook`, its `Context`, `EvaluationHook` and `SaveListener`."""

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
    "before_job",
    "has_stopped_job",
    "has_last_work",
    "next_due_step",
    "before_evaluation",
    "after_evaluation",
    "before_last_save",
    "after_job",
)


class Context(Protocol):
    """Lets a hook read the job's progress and act on the job.

    A hook on the driver has all members. A hook on a worker has `step`, `epoch`, `metrics`,
    `workers`, `stop`, `save`, `get` and `set`, and also its worker's `rank`.
    """

    @property
    def step(self) -> int:
        """Returns the number of global batches done, over the whole job."""

    @property
    def epoch(self) -> int:
        """Returns the number of epochs done, over the whole job."""

    @property
    def metrics(self) -> Mapping[str, Any]:
        """Returns the latest loss and metrics by name. It is empty before the first run.

        `loss` is the mean over the last run, and `last_loss` is the loss of that run's last step.
        Each metric covers the epoch so far. Right after an evaluation, `val_loss` and the other
        scores are included too.
        """

    @property
    def workers(self) -> Sequence[WorkerInfo]:
        """Returns one record for each worker, with its `rank`, `pid` and `node`."""

    def stop(self) -> None:
        """Ends training before another step is taken."""

    def save(self) -> None:
        """Saves a checkpoint of this step, after the other hooks have been called too."""

    def get(self, name: str) -> Any:
        """Returns the value of "learning_rate", or of a variable in the `ModelSpec`'s `state`.

        With several optimizers, each rate is named "<optimizer's name>/learning_rate".
        """

    def set(self, name: str, value: Any) -> None:
        """Sets a variable on all replicas. The names are those of `get`."""

    # The rest is only for hooks on the driver.

    def evaluate(self, input: InputOptions) -> dict[str, Any]:
        """Evaluates the current weights on `input`, and returns the scores.

        Training then goes on as if there had been no evaluation.
        """

    @property
    def logs(self) -> Mapping[str, Any]:
        """Returns the logs that Keras's `fit` would show.

        These are the loss and each metric over the epoch so far, and the latest `val_` scores.
        """

    @property
    def scores(self) -> Mapping[str, Any] | None:
        """Returns `val_loss` and the other scores if this step was evaluated, or else `None`."""

    @property
    def ends_epoch(self) -> bool:
        """Returns whether this step is the last of its epoch."""

    @property
    def step_values(self) -> tuple[Mapping[str, NDArray[Any]], NDArray[Any]]:
        """Returns the values of each step of the last run, and each step's number of rows.

        The values, such as the loss, are arrays by name. Skipped steps are left out.
        """

    @property
    def learning_rates(self) -> Mapping[str, float]:
        """Returns the learning rates by name, as the last run left them.

        Unlike `get`, it sends no request to a worker.
        """

    @property
    def rows(self) -> int:
        """Returns the number of rows that this call of `train` has computed."""

    @property
    def times(self) -> Mapping[str, float]:
        """Returns the seconds spent so far on each kind of work, as in `Result.times`."""

    @property
    def failures(self) -> Sequence[tuple[int, str]]:
        """Returns the step and the cause of each failure in this call of `train`."""

    @property
    def model_dir(self) -> str:
        """Returns the job's `model_dir`, as an absolute path or a URI."""

    @property
    def total_epochs(self) -> int | None:
        """Returns the `epochs` that `train` was given, or `None`."""

    @property
    def total_steps(self) -> int | None:
        """Returns the step at which the job reaches its limit, or `None` if that is unknown."""

    @property
    def steps_per_epoch(self) -> int | None:
        """Returns the number of steps in an epoch, or `None` if that is unknown."""

    @property
    def has_validation(self) -> bool:
        """Returns whether the job has validation data, as with `train_and_evaluate`."""

    @property
    def is_finished(self) -> bool:
        """Returns, in `end`, whether the job has ended by itself, with no error or signal."""

    def weights(self) -> Mapping[str, NDArray[Any]]:
        """Returns the current weights by name, followed by the variables of the `state`."""

    def model(self, *, read_only: bool = False) -> AbstractContextManager[Any]:
        """Returns a context manager that yields a Keras model with the job's current state.

        The model is on the driver, and a variable is fetched from the workers when it is used.
        Changes reach the workers when the `with` block ends, unless `read_only` is set.
        """

    def once(self, key: Hashable, fn: Callable[[Any], T]) -> T:
        """Returns `fn(model)`, which it calls in a `model()` block, once for this step and key.

        If a failure makes the job repeat the step, `fn` is not called again. Its changes to the
        model are applied again, and its first result is returned.
        """

    def export(self, path: str | os.PathLike[str], signatures: Signatures = None) -> None:
        """Exports the current weights, as `Trainer.export` does for a checkpoint."""

    def snapshot(self) -> None:
        """Makes this the step that the job goes back to after a failure. Call it in `after_run`."""

    def wait_for_saves(self) -> None:
        """Waits until every save that has begun is complete."""

    def keep_checkpoint(self, name: str) -> None:
        """Saves this step as `save` does, and keeps the checkpoint until another gets this name."""

    def load_checkpoint(self, name: str) -> bool:
        """Loads the weights that were kept under this name. Returns whether there are any."""

    def start_profile(self) -> Callable[[], list[bytes]]:
        """Starts TensorFlow's profiler on all workers, and returns a function that stops it.

        That function returns each worker's profile, as a serialized `XSpace`.
        """


class EvaluationHook:
    """Runs code during one evaluation. A hook returns one from `Hook.before_evaluation`.

    Attributes:
        every_steps: If set, a run of the evaluation ends at each multiple of this many batches.
        uses_averages: Whether an optimizer's moving averages are scored in place of the weights.
    """

    every_steps: int | None = None
    uses_averages = True

    def before_run(self, done: int) -> None:
        """Runs before each run of the evaluation. `done` is the number of batches so far."""

    def after_run(self, done: int, scores: Mapping[str, Any]) -> bool | None:
        """Runs after each run, with the scores so far. Return True to end the evaluation."""

    def end(self, scores: Mapping[str, Any]) -> None:
        """Runs when the evaluation has ended, with the final scores."""


class Hook:
    """Runs your code between runs of training steps. Override the methods that you need.

    Attributes:
        every_steps: If set, `after_run` is called at exactly the multiples of this step, and not
            after every run.
        every_secs: If set, `after_run` is called each time that this many seconds have passed, and
            not after every run.
        shows_progress: Whether this hook replaces the progress bar that `train` would add.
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
        """Runs before training, once the workers are ready."""

    def before_run(self, context: Context) -> None:
        """Runs before every run of steps."""

    def after_run(self, context: Context) -> None:
        """Runs after every run of steps, or as `every_steps` or `every_secs` says."""

    def end(self, context: Context) -> None:
        """Runs when training ends, even after an error, provided that `begin` has run."""

    def get_state(self) -> Any:
        """Returns the state that checkpoints hold for this hook, or `None` if it has none.

        The state may consist of numbers, text, NumPy arrays, lists, and dicts with text keys.
        """

    def set_state(self, state: Any) -> None:
        """Restores a state from `get_state`, before `begin` and when a failure undoes steps."""

    # The rest is only for hooks on the driver.

    def before_job(self, context: Context) -> None:
        """Runs first in each call of `train`, before `set_state`. There are no workers yet."""

    def has_stopped_job(self) -> bool:
        """Returns whether the restored state says that the job is over, so no worker need start."""
        return False

    def next_due_step(self, step: int) -> int | None:
        """Returns the next step after `step` at which `after_run` must be called, or `None`.

        A run is cut short to end there. This method is called often, so it must change nothing.
        """
        return None

    def before_evaluation(self, context: Context) -> EvaluationHook | None:
        """Runs before `train_and_evaluate` scores each validation input.

        It may return an `EvaluationHook`, which is then called during that evaluation.
        """

    def after_evaluation(self, context: Context) -> None:
        """Runs after each evaluation of `train_and_evaluate`, before `after_run`."""

    def before_last_save(self, context: Context) -> None:
        """Runs when training ends by itself, with no error or signal, before the last save.

        If the job is cut off before this point, the next call of `train` makes up for it.
        """

    def has_last_work(self) -> bool:
        """Returns whether `before_last_save` has work that is worth starting workers for.

        That matters for a job that was cut off after its last step. By default it is true if the
        hook overrides `before_last_save`.
        """
        return overrides(self, "before_last_save")

    def after_job(self, context: Context) -> None:
        """Runs last, if training has ended with no error and the last save is complete."""


class SaveListener:
    """Runs your code around each save. With a listener, training waits for each save."""

    def begin(self, context: Context) -> None:
        """Runs before training, once the workers are ready."""

    def before_save(self, context: Context) -> None:
        """Runs before the job's state is copied for a checkpoint."""

    def after_save(self, context: Context, checkpoint: Any) -> bool | None:
        """Runs with the complete `ray.train.Checkpoint`. Return True to stop the job."""

    def end(self, context: Context) -> None:
        """Runs when training ends, even after an error, provided that `begin` has run."""


def overrides(hook: Hook, method: str) -> bool:
    """Returns whether the hook's class overrides this method of `Hook`."""
    return getattr(type(hook), method) is not getattr(Hook, method)


def checked_hooks(name: str, hooks: Iterable[Hook], *, on_workers: bool = False) -> list[Hook]:
    """Checks the hooks that were passed as the argument `name`, and returns them as a list."""
    checked = checks.list_of_instances(name, hooks, Hook, "raydist.Hook instance")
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
