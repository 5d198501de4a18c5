"""Compares the script with the stored job, and records what the job is trained from.

A call that has steps to take reports the changes, and trains on. One that has none raises, since it
would pass off the old model as the result of the new script. A `role` is an input's key in
`Phase.data`: training, or the prefix of a validation input.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from raydist.checkpoint.record import Record
from raydist.cluster.group import LocalGroup, WorkerGroup
from raydist.data.iterator import BatchIterator
from raydist.data.options import InputOptions, is_input_fn
from raydist.data.order import Cursor
from raydist.driver import schedule
from raydist.driver.executor import Executor
from raydist.driver.inputs import fingerprints, loaders
from raydist.driver.inputs.loaders import Loader
from raydist.driver.recovery import with_recovery
from raydist.driver.schedule import Goal
from raydist.errors import CheckpointError
from raydist.recipe import phases
from raydist.recipe.phases import METRICS, TRAINING, Fingerprint, Phase, Settings
from raydist.util.log import logger
from raydist.worker.worker import Worker

_MOST_SHOWN = 6
# `schedule.resume` says what becomes of an epoch when these change.
_ORDER_SETTINGS = ("batch_size", "shuffle", "stream", "Config.seed")


def data_name(role: str) -> str:
    return "the training data" if role == TRAINING else "the validation data"


def data_changes(
    role: str, old: Fingerprint, new: Fingerprint, *, in_any_order: bool = False
) -> dict[str, str]:
    """Returns a phrase for each difference between two inputs, by the name of what differs."""
    prefix = "" if role == TRAINING else "for validation, "
    found = {k: prefix + text for k, text in phases.changes(old.settings, new.settings).items()}
    if rows := new.changed_rows(old, in_any_order=in_any_order):
        found = {"rows": f"{data_name(role)} {rows}", **found}
    return found


def summarize(changes: Iterable[str]) -> str:
    """Joins the first few changes into one phrase, and says how many more there are."""
    texts = list(changes)
    more = f"; and {len(texts) - _MOST_SHOWN} more" if len(texts) > _MOST_SHOWN else ""
    return "; ".join(texts[:_MOST_SHOWN]) + more


def _is_same_input(old: Fingerprint, new: Fingerprint, *, was_finished: bool) -> bool:
    """Tells whether `new` is the job's own input, perhaps drawn at random, and not a new one.

    A call that was cut off is mostly run again unchanged, so other values are taken for other
    random draws. The call after a finished one may well bring other data, so there the rows must
    match: taking it for the same input could throw away the old steps.
    """
    changes = phases.changes(old.settings, new.settings)
    if not was_finished:
        return old.rows == new.rows and changes.keys().isdisjoint(_ORDER_SETTINGS)
    if changes or new.changed_rows(old, in_any_order=True):
        return False
    return not new.unknown or (bool(new.stamp) and new.stamp == old.stamp)


class EditTracker:
    """Tracks how a call that trains differs from the job at `record`, and records its phase.

    A job that is not stored can't be run again, so nothing is recorded of it.

    Attributes:
        has_same_input: Whether the training data is taken to be the job's, in whatever order.
    """

    def __init__(self, executor: Executor, record: Record, *, is_stored: bool) -> None:
        self._executor = executor
        self._record = record
        self._is_stored = is_stored
        self._stored_data = record.phases[-1].data if record.phases else {}
        self._loaders: dict[str, Loader] = {}
        self._data: dict[str, Fingerprint] = {}
        self._edits: dict[str, str | None] = {}
        self._data_changes: dict[str, str] = {}
        self._is_new_phase = not record.phases
        self._was_finished = record.finished
        self.has_same_input = True
        # A script that gives one Trainer several inputs in turn has not been edited.
        self._log_level = logging.INFO if executor.loaded_checkpoint else logging.WARNING

    def resume(self, record: Record, loader: Loader) -> tuple[Cursor, str | None]:
        """Returns the cursor at which the training data goes on, and a warning if one is due."""
        saved = record.cursor
        start = loader.iterator.start
        if saved and record.phases and start.order.rows:
            # `watch` compares all rows, so the cursor's checksum of the first ones is not used.
            start = dataclasses.replace(start, fingerprint=saved.fingerprint)
        if saved and saved.position and start.order.rows and self._executor.factory.is_live:
            # A change of `fit`'s `shuffle` takes effect in the next epoch. Some stored jobs were
            # begun without shuffling.
            order = dataclasses.replace(start.order, shuffle=saved.order.shuffle)
            start = dataclasses.replace(start, order=order)
        self._was_finished = record.finished
        self.has_same_input = True
        changed = self.watch(TRAINING, loader)
        if saved and saved.shard == "file" and loader.iterator.is_unordered:
            changed = changed or "its files come in another order on each worker"
        self.has_same_input &= not saved or saved.batch_size == start.batch_size
        return schedule.resume(saved, start, changed)

    def watch(self, role: str, loader: Loader) -> str | None:
        """Compares an opened input with the job's, and has it checksum its rows from here on.

        It returns a phrase for a difference that makes a begun epoch start again, or else `None`.
        """
        before = self._loaders.get(role)
        self._loaders[role] = loader
        if not self._is_stored or (before and before.origin == loader.origin):
            return None
        stored = self._data.pop(role, None) or self._stored_data.get(role)
        now = loader.watch(stored)
        if not (stored and now):
            return None
        changes = data_changes(role, stored, now)
        self._is_new_phase |= bool(changes)
        if role == TRAINING:
            self._data_changes = changes
            self.has_same_input = _is_same_input(stored, now, was_finished=self._was_finished)
        elif changes:
            self._report(changes.values())
        if now.unknown:
            text = f"{data_name(role)} can't be compared with what the job had: {now.unknown}"
            self._executor.log_once(text)
        if rows := now.changed_rows(stored):
            return f"it {rows}"
        # A position that counts rows, and not batches, stays valid when the options change.
        counts_rows = loader.iterator.start.order.rows or loader.iterator.start.order.is_stream
        return None if counts_rows else summarize(changes.values()) or None

    def compare_settings(self, settings: Settings, *, has_told_of_order: bool) -> Settings:
        """Logs the changes to the model and the training data, and returns the changed settings.

        With `has_told_of_order`, it doesn't log those that a warning about the epoch has covered.
        """
        old = phases.settings_after(self._record.phases)
        self._edits = phases.edits_between(old, settings)
        self._is_new_phase |= bool(self._edits)
        changes = phases.changes(old, settings) if old else {}
        told = {"rows", *_ORDER_SETTINGS} if has_told_of_order else set()
        if not self._executor.factory.is_live:  # The workers tell of these as they load the state.
            told |= {name for name in old.keys() & settings if name.endswith("/learning_rate")}
            told |= {"learning_rate"} & old.keys() & settings.keys()
        self._report(
            text for name, text in {**self._data_changes, **changes}.items() if name not in told
        )
        return {name: settings[name] for name in changes if name in settings}

    def with_phases(self, record: Record) -> Record:
        """Returns the record with this call's settings and checksums, once it has taken a step."""
        if not self._is_stored or record.step <= self._record.step:
            return record
        return dataclasses.replace(record, phases=self._phases())

    def _phases(self) -> tuple[Phase, ...]:
        """Returns the job's phases, with a new one if the script has changed."""
        for role, loader in self._loaders.items():
            if not (role in self._data and self._data[role].is_complete):
                self._data[role] = loader.fingerprint()
        record = self._record
        data = {**self._stored_data, **self._data}
        if self._is_new_phase:
            return *record.phases, Phase(record.step, record.epoch, self._edits, data)
        return *record.phases[:-1], dataclasses.replace(record.phases[-1], data=data)

    def _report(self, changes: Iterable[str]) -> None:
        if text := summarize(changes):
            step = self._record.step
            self._executor.log_once(
                f"the job goes on from step {step} with changes: {text}", self._log_level
            )


T = TypeVar("T")


def rerun_error(model_dir: str, record: Record, changes: str, fix: str) -> CheckpointError:
    """Returns the error for a changed script whose call would train nothing."""
    return CheckpointError(
        f"The job in {model_dir} is at step {record.step} already, so this call would train nothing "
        f"and give you the old model. But {changes}. To train anew, use another model_dir or delete "
        f"this one. {fix}"
    )


class RerunCheck:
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
            changes = f"the script has changed: {summarize([*of_data, *of_model])}"
            raise rerun_error(model_dir, self._record, changes, fix)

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
            self.warn(summarize(unknown), "the version of Python or Keras is another")
        changes = dict(phases.changes(old, new))
        if changes.pop(METRICS, None):
            executor.warn_once("the model's metrics have changed, and the history has the old ones")
        return list(changes.values())

    def _data_changes(self, role: str, input: InputOptions, old: Fingerprint) -> list[str]:
        """Returns a phrase for each difference between an input and the job's record of it."""

        def changes(new: Fingerprint) -> list[str]:
            return list(data_changes(role, old, new, in_any_order=new.is_shuffled).values())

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
            self.warn(data_name(role), unknown)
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
