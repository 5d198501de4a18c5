"""Keeps a call that has no step to take from passing off the job's old result as its own."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from raydist.checkpoint.record import Record
from raydist.cluster.group import LocalGroup, WorkerGroup
from raydist.data.iterator import BatchIterator
from raydist.data.options import InputOptions, is_input_fn
from raydist.driver import edits
from raydist.driver.executor import Executor
from raydist.driver.inputs import fingerprints, loaders
from raydist.driver.recovery import with_recovery
from raydist.driver.schedule import Goal
from raydist.errors import CheckpointError
from raydist.recipe import phases
from raydist.recipe.phases import METRICS, TRAINING, Fingerprint, Settings
from raydist.util.log import logger
from raydist.worker.worker import Worker

T = TypeVar("T")


def refusal(model_dir: str, record: Record, changes: str, fix: str) -> CheckpointError:
    """Returns the error for a changed script whose call would train nothing."""
    return CheckpointError(
        f"The job in {model_dir} is at step {record.step} already, so this call would train nothing "
        f"and give you the old model. But {changes}. To train anew, use another model_dir or delete "
        f"this one. {fix}"
    )


class Rerun:
    """Compares a call that has no step to take with the phase in which the job reached its goal.

    Args:
        is_large: Whether the job's state may not fit in this process.
        is_stopped: Whether a hook or a callback has ended the job, so that more epochs add no step.
    """

    def __init__(
        self, executor: Executor, record: Record, *, is_large: bool, is_stopped: bool
    ) -> None:
        self._executor = executor
        self._record = record
        self._is_large = is_large
        self._is_stopped = is_stopped

    def check(
        self,
        model_dir: str,
        goal: Goal,
        inputs: Mapping[str, InputOptions],
        settings: Settings | None,
    ) -> None:
        """Raises if the script has changed. Without `settings`, `model_fn` is called for them."""
        if 0 in (self._record.step, goal.epochs, goal.last_step):
            return
        done = phases.up_to(self._record.phases, goal.last_step, goal.epochs)
        if not done:
            self.warn("the script", "an earlier release took these steps, and kept no record of it")
            return
        stored = done[-1].data
        of_model = self._model_changes(phases.settings_after(done), settings)
        of_data: list[str] = []
        for role, input in inputs.items():
            if role in stored:
                of_data += self._data_changes(role, input, stored[role])
        if of_model or of_data:
            if self._is_stopped:
                fix = "To go on from there with the changes, leave out what stopped it early."
            else:
                fix = "To go on from there with the changes, ask for more epochs or steps."
            if any("has changed" in text or "data has" in text for text in [*of_data, *of_model]):
                fix += " If the script draws that at random, give it a seed."
            changes = f"the script has changed: {edits.summarize([*of_data, *of_model])}"
            raise refusal(model_dir, self._record, changes, fix)

    def _model_changes(self, old: Settings, new: Settings | None) -> list[str]:
        """Returns a phrase for each changed setting of the model. Changed metrics only warn."""
        executor = self._executor
        if new is None and executor.settings:
            new = executor.settings
        elif new is None:
            new = self._describe(
                lambda group: group.call_on([0], Worker.describe_model, executor.factory)[0],
                lambda found: not phases.changes(old, found),
            )
        if unknown := phases.of_other_versions(old, new):
            self.warn(edits.summarize(unknown), "the version of Python or Keras is another")
        changes = dict(phases.changes(old, new))
        if changes.pop(METRICS, None):
            executor.warn_once("the model's metrics have changed, and the history has the old ones")
        return list(changes.values())

    def _data_changes(self, role: str, input: InputOptions, old: Fingerprint) -> list[str]:
        """Returns a phrase for each difference between an input and the job's record of it."""

        def changes(new: Fingerprint) -> list[str]:
            return list(edits.data_changes(role, old, new, in_any_order=new.is_shuffled).values())

        executor = self._executor
        record = self._record
        training = role == TRAINING
        if isinstance(input.source, BatchIterator):
            new = input.source.describe()
        elif is_input_fn(input):
            source = loaders.input_fn(executor, input, record, training=False)
            new = self._describe(
                lambda group: group.call_on([0], Worker.describe_input_fn, source)[0],
                lambda found: not changes(found),
            )
        else:
            new = fingerprints.without_workers(executor, input, record, old, training=training)
        if unknown := new.unknown or old.unknown:
            self.warn(edits.data_name(role), unknown)
        return changes(new)

    def _describe(self, describe: Callable[[WorkerGroup], T], is_same: Callable[[T], bool]) -> T:
        """Returns `describe(group)`, from this process if it shows no change, else from workers.

        This process goes first, since a finished job should wait for no cluster. The workers have
        the last word: the user's code may need their files, or find other modules there.
        """
        executor = self._executor
        if executor.request and not (executor.has_workers or self._is_large):
            try:
                if is_same(found := describe(LocalGroup())):
                    return found
            except Exception:
                logger.debug("the script could not be compared in this process", exc_info=True)
        step = self._record.step
        return with_recovery(executor, lambda: describe(executor.start()), lambda _: step)

    def warn(self, what: str, why: str) -> None:
        """Warns that `what` can't be compared with the job, and says why."""
        self._executor.warn_once(
            f"{what} can't be compared with what the job was trained from, since {why}. If it has "
            "changed, the result is that of the old one: use another model_dir"
        )
