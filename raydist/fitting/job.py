"""Runs the job behind one call of `fit`: it trains, resumes, or loads a finished result."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from raydist.checkpoint import hook_state
from raydist.checkpoint.record import Record
from raydist.checkpoint.store import Saved, Store
from raydist.config import Checkpoints, Config, Recovery
from raydist.driver import launch, script_changes
from raydist.driver.evaluation import Validation
from raydist.driver.inputs import loaders
from raydist.driver.loop import TrainingPlan
from raydist.driver.schedule import Goal
from raydist.driver.state import restore
from raydist.errors import CheckpointError, WorkerLostError
from raydist.fitting import data, earlier_calls
from raydist.fitting.call import FitCall, FitRecord
from raydist.fitting.earlier_calls import Folder
from raydist.fitting.resident import Resident
from raydist.hooks import Hook
from raydist.hooks.callbacks import FIT_STATE_NAME, KerasCallbacks, Position
from raydist.input import Input
from raydist.messages import TRAIN
from raydist.recipe import code
from raydist.recipe.phases import TRAINING
from raydist.util import checks
from raydist.util.log import logger

if TYPE_CHECKING:
    from ray.train import ScalingConfig


@dataclasses.dataclass(frozen=True)
class FitArguments:
    """Holds what a call of `fit` was asked to do, in the form that the job takes.

    Attributes:
        first_batch: Returns the batch on which the model is built.
        epochs: Keras's numbers of the epochs to train, from `initial_epoch`.
    """

    input: Input
    first_batch: Callable[[], Any]
    validation: Validation | None
    callbacks: KerasCallbacks
    hooks: Iterable[Hook]
    epochs: range

    @property
    def validation_input(self) -> Any:
        return self.validation.inputs.get("val_") if self.validation else None


class FitJob:
    """Trains the caller's own model. Its workers may be reused by the next call of `fit`."""

    def __init__(
        self,
        model: Any,
        folder: Folder,
        scaling: "ScalingConfig | None",
        config: Config,
        checkpoints: Checkpoints,
        recovery: Recovery,
    ) -> None:
        checks.instance("checkpoints", checkpoints, Checkpoints, "raydist.Checkpoints")
        self._model = model
        self._folder = folder
        self._policy = checkpoints
        self._arguments: dict[str, str] = {}
        self._store = Store(folder.path, checkpoints)
        self._saved = self._store.newest()
        self._stored = _stored_call(self._saved, folder) if self._saved else None
        self._resident = Resident.of(model, TRAIN, scaling, config, recovery)
        self._live = self._resident.live
        self._executor = self._resident.executor

    def start_workers(self) -> None:
        """Starts the workers early, so that they import TensorFlow while the model is traced."""
        executor = self._executor
        is_due = not (self._saved and self._saved.record.finished)
        # A TPU is asked for only once the model is known to suit it.
        can_start = executor.request and executor.request.accelerator != "TPU"
        if is_due and can_start and not executor.factory.config.stagger:
            with contextlib.suppress(WorkerLostError):  # Training tries again.
                executor.start()

    def check(self, input: Input) -> None:
        """Refuses an input that the job can't read."""
        loaders.check(self._executor, input)

    def note_arguments(self, **arguments: object) -> None:
        """Notes the arguments of `fit` that decide its history, and that no input knows of."""
        self._arguments = {name: code.shown(value) for name, value in arguments.items()}

    def first_record(self, input: Input) -> Record:
        """Returns the stored job's record, or the one that a new job starts from."""
        if self._saved:
            self._first = self._saved.record
        else:
            self._first = earlier_calls.with_columns(restore.first_record(), self._model, input)
        return self._first

    def fit(self, arguments: FitArguments) -> None:
        """Trains, goes on with the stored job, or loads its result if that is finished."""
        model = self._model
        folder = self._folder
        start = earlier_calls.undo_interruption(self._describe(arguments), model, folder.path)
        self._settings = start.settings
        if self._saved:
            self._live.attributes.set(start.attributes)
        self._attach_callbacks(arguments, start.attributes)
        self._reached = self._first
        try:
            if self._saved and self._is_finished(arguments):
                self._load(arguments)
                self._recall(arguments)
            elif self._begin(arguments):
                self._train(arguments)
        except BaseException:
            earlier_calls.note_interruption(model, folder.path, start, self._describe(arguments))
            raise
        finally:
            self._live.close()
            folder.steps = self._reached.step
            earlier_calls.note_columns(model, self._reached)

    def close(self) -> None:
        """Leaves the workers running for a while, for the next call of `fit`."""
        self._resident.keep()

    def _describe(self, arguments: FitArguments) -> earlier_calls.ModelDescription:
        """Describes the call, to compare it with a stored one. With no `model_dir` it is empty."""
        if not self._folder.is_stored:
            return earlier_calls.ModelDescription({}, {})
        for each in arguments.input, arguments.validation_input:
            if iterator := data.keras_iterator(each):
                iterator.note_settings()
        config = self._executor.factory.config
        settings = self._live.settings(config, arguments.callbacks.callbacks) | self._arguments
        settings["validation_data"] = "given" if arguments.validation else "left out"
        return earlier_calls.ModelDescription(settings, self._live.attributes.get())

    def _attach_callbacks(self, arguments: FitArguments, attributes: dict[str, Any]) -> None:
        """Puts the callbacks where the stored job stands, or else at the start of a new one."""
        from raydist.engine.callbacks import state

        callbacks = arguments.callbacks
        initial_epoch = arguments.epochs.start
        position, record = self._stored or (
            Position(first_epoch=initial_epoch),
            FitRecord.of_new_job(initial_epoch, self._folder),
        )
        # Without the callback that may have stopped it, a job goes on.
        if state.is_any_missing(callbacks.callbacks, position.stored_callbacks):
            position.stop_training = False
            position.has_stopped = False
        self._folder.job_id = record.job_id
        self.call = FitCall(
            self._live,
            record,
            self._first,
            attributes,
            data.keras_iterator(arguments.input),
            data.keras_iterator(arguments.validation_input),
            self._folder.is_stored,
        )
        callbacks.attach(self.call)
        callbacks.go_to(position)

    def _is_finished(self, arguments: FitArguments) -> bool:
        """Returns whether nothing is left to do. With no step left, it refuses a changed script."""
        record = self._first
        path = self._store.model_dir
        epochs = arguments.epochs
        validation = arguments.validation
        first = arguments.callbacks.position.first_epoch
        is_stopped = arguments.callbacks.has_stopped_job()
        if not is_stopped and first + record.epoch < epochs.stop:
            return False
        begun = first + record.epoch + (not record.ends_epoch)
        if begun > epochs.stop and record.step:
            change = f"the call asks for epochs={epochs.stop}, and the job has got to epoch {begun}"
            raise script_changes.rerun_error(
                path, record, change, f"For that model, ask for epochs={begun}."
            )
        asked = self.call.record.initial_epoch
        if epochs.start < asked:
            change = f"initial_epoch was {asked} and is now {epochs.start}"
            raise script_changes.rerun_error(path, record, change, "For that model, put it back.")
        check = script_changes.RerunCheck(
            self._executor, record, is_large=False, is_stopped=is_stopped
        )
        inputs = {TRAINING: arguments.input, **(validation.inputs if validation else {})}
        check.check(path, Goal(epochs.stop - first), inputs, self._settings)
        if validation and not validation.inputs:
            check.warn("the validation data", "the model's own evaluate reads it")
        return record.finished

    def _load(self, arguments: FitArguments) -> None:
        """Builds the model as the stored job did, and gives it the checkpoint's state."""
        assert self._saved
        self._live.attributes.set(self.call.record.set_before_build)
        self._live.build(arguments.first_batch(), validates=bool(arguments.validation))
        self._live.load(self._saved.state)

    def _begin(self, arguments: FitArguments) -> bool:
        """Does what Keras does before its first step. Returns whether any epoch is left."""
        live = self._live
        callbacks = arguments.callbacks
        epochs = arguments.epochs.stop
        if self._saved:
            self._load(arguments)
            # The stored job already includes the changes that these events make. So the attributes
            # are put back below, and the workers restore the variables from the checkpoint.
            attributes = live.attributes.get()
            # A callback that notes the first learning rate must see the script's, as it did then.
            live.assign(self._settings)
            callbacks.start(self._model, self._first.step, epochs)
            callbacks.resume_epoch(self._first.epoch)
            live.attributes.set(attributes)
        else:
            attributes = live.attributes.get()
            callbacks.start(self._model, 0, epochs)
            if callbacks.position.first_epoch >= epochs:
                callbacks.end_without_training()
                return False
            callbacks.begin_first_batch()
            self.call.record.set_before_build = live.attributes.changed_since(attributes)
            live.build(arguments.first_batch(), validates=bool(arguments.validation))
        self._saved = None  # Its arrays may be large.
        self._resident.send(self.call.version_of)
        return True

    def _train(self, arguments: FitArguments) -> None:
        # A callback may have chosen another first epoch than the call did.
        epochs = arguments.epochs.stop - arguments.callbacks.position.first_epoch
        plan = TrainingPlan(
            arguments.input,
            Goal(epochs),
            launch.with_default_hooks(self._executor, [arguments.callbacks, *arguments.hooks]),
            self._policy,
            arguments.validation,
            settings=self._settings,
            first=self._first,
            is_stored=self._folder.is_stored,
        )
        with launch.training_loop(self._executor, self._store, plan) as loop:
            try:
                loop.run()
            finally:
                self._reached = loop.record

    def _recall(self, arguments: FitArguments) -> None:
        """Restores a finished call's callbacks and data, since a later call may use them."""
        record = self._first
        logger.info("this call of fit was finished at step %d", record.step)
        self._live.attributes.set(self.call.record.set_by_whole_call)
        arguments.callbacks.recall(self._model)
        epochs = record.epoch + (not record.ends_epoch)
        if training := self.call.training_data:
            training.begin(epochs - 1)
            training.end(epochs - 1)
        validation = self.call.validation_data
        if validation and validation.pass_of and (passes := validation.pass_of(epochs)):
            validation.begin(passes - 1)
            validation.end(passes - 1)


def _stored_call(saved: Saved, folder: Folder) -> tuple[Position, FitRecord]:
    """Returns what a checkpoint holds of its call of `fit`, or raises if it can't be resumed."""
    stored = saved.record.hooks.get(FIT_STATE_NAME)
    if stored is None:
        raise CheckpointError(
            f"{folder.path} holds a job of a Trainer, which fit can't go on with. Use a new model_dir."
        )
    state = hook_state.unpack(stored, saved.state.hooks)
    record = hook_state.from_dict(FitRecord, state)
    record.check_earlier_calls(folder)
    return hook_state.from_dict(Position, state), record
