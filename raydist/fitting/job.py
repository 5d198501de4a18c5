"""The `Trainer` behind one call of `fit`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from raydist import serialization
from raydist.checkpoint import plain
from raydist.checkpoint.record import Record
from raydist.checkpoint.store import Saved
from raydist.config import Recovery
from raydist.driver import rerun
from raydist.driver.inputs import loaders
from raydist.driver.loop import TrainingLoop, TrainingPlan
from raydist.driver.schedule import Goal
from raydist.driver.state import restore
from raydist.driver.validation import Validation
from raydist.errors import CheckpointError, WorkerLostError
from raydist.fitting import data, memory
from raydist.fitting.callbacks import FitCallbacks
from raydist.fitting.folders import Folder
from raydist.hooks import Hook
from raydist.input import Input
from raydist.recipe import code
from raydist.recipe.phases import TRAINING
from raydist.trainer import Trainer
from raydist.util.log import logger

if TYPE_CHECKING:
    from ray.train import ScalingConfig


class FitJob(Trainer):
    """A `Trainer` of a live model, whose workers may come from the last call and go to the next."""

    def __init__(
        self, model: Any, folder: Folder, scaling: "ScalingConfig | None", **options: Any
    ) -> None:
        from raydist.engine import live

        self._model = model
        self._live = live.LiveModel(model)
        self._folder = folder
        if live.is_eager(model, options["config"]):
            if scaling is not None:
                logger.warning(
                    "an eager model has no graph to send to workers, so fit trains it in this "
                    "process. To use them, leave out run_eagerly=True and Config(eager=True)"
                )
                scaling = None
                options["recovery"] = Recovery()
            options["config"] = dataclasses.replace(options["config"], eager=True)
        super().__init__(self._live, folder.path, scaling=scaling, **options)
        self._executor.factory = self._factory = dataclasses.replace(
            self._factory, is_live=True, has_auto_xla=live.may_have_auto_xla(model)
        )
        self._saved = self._store.newest()
        self._arguments: dict[str, str] = {}
        self._state = _state_of(self._saved, folder) if self._saved else None
        self._executor.adopt_idle()
        request = self._executor.request
        if self._factory.has_auto_xla and request and request.workers * request.devices > 1:
            logger.info(
                "jit_compile is left out, as Keras leaves out its default on several replicas. To "
                "ask for it, use a Trainer"
            )
        if getattr(scaling, "use_gpu", False) and live.holds_gpus():
            logger.warning(
                "TensorFlow may have taken all GPU memory in this process, and left none for workers "
                "on this machine. Import raydist before making the model"
            )

    def start_workers(self) -> None:
        """They import TensorFlow while the model is built and traced."""
        is_due = not (self._saved and self._saved.record.finished)
        request = self._executor.request
        # A TPU is asked for only once the model is known to suit it.
        if is_due and request and request.accelerator != "TPU" and not self._factory.config.stagger:
            with contextlib.suppress(WorkerLostError):  # Training tries again.
                self._executor.start()

    def check(self, input: Input) -> None:
        loaders.check(self._executor, input)

    def note_arguments(self, **arguments: object) -> None:
        """Takes those of `fit` that decide its history, and that no input knows of."""
        self._arguments = {name: code.shown(value) for name, value in arguments.items()}

    def first_record(self, input: Input) -> Record:
        """Returns the stored job's record, or the one that a new job starts from."""
        if self._saved:
            self._first = self._saved.record
        else:
            self._first = memory.with_columns(restore.first_record(), self._model, input)
        return self._first

    def fit(
        self,
        input: Input,
        first_batch: Callable[[], Any],
        validation: Validation | None,
        callbacks: FitCallbacks,
        hooks: Iterable[Hook],
        epochs: range,
    ) -> None:
        """Trains, goes on with the stored job, or loads its result if that is finished."""
        model = self._model
        folder = self._folder
        live = self._live
        describe = functools.partial(self._describe, input, validation, callbacks)
        self._settings, attributes = start = memory.as_script_made_it(
            describe(), model, folder.path
        )
        if self._saved:
            live.attributes.set(attributes)
            callbacks.stored_loss = self._first.sums.get("loss", 0.0), self._first.rows
        changed = functools.partial(live.attributes.changed_since, attributes)
        callbacks.prepare(live, self._state, epochs.start, folder, changed)
        self._loop: TrainingLoop | None = None
        try:
            if self._saved and self._is_finished(input, validation, callbacks, epochs):
                self._load(first_batch, validation, callbacks)
                self._recall(input, validation, callbacks)
            elif self._begin(first_batch, validation, callbacks, epochs.stop):
                limits = epochs.stop - callbacks.first_epoch, None, None  # A callback may set that.
                self._train(input, validation, (), limits, [callbacks, *hooks], (), None)
        except BaseException:
            memory.note_interruption(model, folder.path, start, describe())
            raise
        finally:
            live.close()
            record = self._loop.record if self._loop else self._first
            folder.steps = record.step
            memory.note_columns(model, record)

    def _describe(
        self, input: Input, validation: Validation | None, callbacks: FitCallbacks
    ) -> memory.Description:
        """Describes the call before any callback has run. Nothing is compared without a `model_dir`."""
        if not self._folder.is_stored:
            return memory.Description({}, {})
        for each in input, *(validation.inputs.values() if validation else ()):
            if feed := data.feed_of(each):
                feed.note_settings()
        settings = self._live.settings(self._factory.config, callbacks.callbacks) | self._arguments
        settings["validation_data"] = "given" if validation else "left out"
        return memory.Description(settings, self._live.attributes.get())

    def _is_finished(
        self, input: Input, validation: Validation | None, callbacks: FitCallbacks, epochs: range
    ) -> bool:
        """Tells whether nothing is left to do. If no step is, it refuses a script that has changed."""
        record, path = self._first, self._store.model_dir
        first = callbacks.first_epoch
        is_stopped = callbacks.has_stopped_job()
        if not is_stopped and first + record.epoch < epochs.stop:
            return False
        if (begun := first + record.epoch + (not record.ends_epoch)) > epochs.stop and record.step:
            change = f"the call asks for epochs={epochs.stop}, and the job has got to epoch {begun}"
            raise rerun.refusal(path, record, change, f"For that model, ask for epochs={begun}.")
        if epochs.start < callbacks.initial_epoch:
            change = f"initial_epoch was {callbacks.initial_epoch} and is now {epochs.start}"
            raise rerun.refusal(path, record, change, "For that model, put it back.")
        check = rerun.Rerun(self._executor, record, is_large=False, is_stopped=is_stopped)
        inputs = {TRAINING: input, **(validation.inputs if validation else {})}
        check.check(path, Goal(epochs.stop - first), inputs, self._settings)
        if validation and not validation.inputs:
            check.warn("the validation data", "the model's own evaluate reads it")
        return record.finished

    def _load(
        self, first_batch: Callable[[], Any], validation: Validation | None, callbacks: FitCallbacks
    ) -> None:
        assert self._saved
        self._live.attributes.set(callbacks.attributes)
        self._live.build(first_batch(), validates=bool(validation))
        self._live.load(self._saved.state)

    def _begin(
        self,
        first_batch: Callable[[], Any],
        validation: Validation | None,
        callbacks: FitCallbacks,
        epochs: int,
    ) -> bool:
        """Does what Keras does before its first step. Returns whether there is an epoch to train."""
        model = self._model
        live = self._live
        record = self._first
        if self._saved:
            self._load(first_batch, validation, callbacks)
            # The job has had what these write. Its variables are restored on the workers.
            attributes = live.attributes.get()
            # So a callback that notes the first learning rate gets the script's, as it did then.
            live.assign(self._settings)
            callbacks.begin_training(model, record.step, epochs)
            callbacks.resume_epoch(record.epoch)
            live.attributes.set(attributes)
        else:
            attributes = live.attributes.get()
            callbacks.begin_training(model, 0, epochs)
            if callbacks.first_epoch >= epochs:
                callbacks.end_without_training()
                return False
            callbacks.begin_first_batch()
            callbacks.attributes = live.attributes.changed_since(attributes)
            live.build(first_batch(), validates=bool(validation))
        self._saved = None  # Its arrays may be large.
        accelerator = request.accelerator if (request := self._executor.request) else None
        self._executor.source = live.source(callbacks.version_of, accelerator, serialize)
        return True

    def _build_loop(self, saved: Saved | None, plan: TrainingPlan) -> TrainingLoop:
        first, is_stored = self._first, self._folder.is_stored
        plan = dataclasses.replace(plan, settings=self._settings, first=first, is_stored=is_stored)
        self._loop = super()._build_loop(saved, plan)
        return self._loop

    def close(self) -> None:
        self._executor.leave_idle()

    def _recall(self, input: Input, validation: Validation | None, callbacks: FitCallbacks) -> None:
        """Leaves the callbacks and the data as the finished call did, since a later one may use them."""
        record = self._first
        logger.info("this call of fit was finished at step %d", record.step)
        self._live.attributes.set(callbacks.left_attributes)
        callbacks.recall(self._model)
        epochs = record.epoch + (not record.ends_epoch)
        if feed := data.feed_of(input):
            feed.begin(epochs - 1)
            feed.end(epochs - 1)
        feed = data.feed_of(validation.inputs.get("val_")) if validation else None
        if feed and feed.pass_of and (passes := feed.pass_of(epochs)):
            feed.begin(passes - 1)
            feed.end(passes - 1)


def serialize(value: object, reduce: Callable[[object], Any]) -> Callable[[], Any]:
    """Pickles for the engine, which may not import Ray's pickler."""
    return serialization.serialize(value, "", reduce).open


def _state_of(saved: Saved, folder: Folder) -> Any:
    stored = saved.record.hooks.get(FitCallbacks.__name__)
    if stored is None:
        raise CheckpointError(
            f"{folder.path} holds a job of a Trainer, which fit can't go on with. Use a new model_dir."
        )
    state = plain.unpack(stored, saved.state.hooks)
    start = folder.start
    if state["earlier"] != start["earlier"]:
        raise CheckpointError(
            f"{folder.path} holds a call of fit that came after {state['earlier']} steps, but the "
            f"calls before it now take {start['earlier']}. Delete that folder, to train it anew."
        )
    if state.get("earlier_ids", start["earlier_ids"]) != start["earlier_ids"]:
        raise CheckpointError(
            f"{folder.path} holds a call of fit that went on from another model: a call before it "
            "has since been trained anew. Delete that folder, to train it anew too."
        )
    return state
