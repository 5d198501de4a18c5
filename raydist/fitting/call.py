"""Does the work of one call of `fit` between its callbacks' events, and keeps its record."""

import dataclasses
import uuid
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

from raydist.checkpoint import hook_state
from raydist.checkpoint.hook_state import stored_as
from raydist.checkpoint.record import Record
from raydist.driver.inputs.keras_iterator import KerasIterator
from raydist.errors import CheckpointError
from raydist.fitting.earlier_calls import Folder
from raydist.hooks.base import Context
from raydist.hooks.callbacks import FitEvents

if TYPE_CHECKING:
    from raydist.engine.live import LiveModel
    from raydist.engine.shipping.sender import StepVersion

_Changes = dict[str, Any]


@dataclasses.dataclass
class FitRecord:
    """Holds what a checkpoint has to know of a call of `fit`, beside its callbacks' position.

    Keras traces a step after its first batch has begun, with all that callbacks did until then, and
    again only after `make_train_function(force=True)` or the like. So the record has the model's
    plain attributes as each trace saw them, and a job that recovers or resumes gets the same graph.

    Attributes:
        initial_epoch: The value in the job's first call. A callback may choose a later epoch.
        job_id: A random name, by which later calls notice that this job was trained anew.
        earlier_steps: The steps that the script's earlier calls of `fit` took.
        earlier_ids: The `job_id` of each of those calls.
        set_before_build: The attributes that callbacks had changed before the model was built.
        set_since_build: The attributes changed since then, or `None` if that was never recorded.
        set_by_whole_call: The attributes that the finished call has changed, for a later call.
        traced_with: By step, "train" or "test", the `set_since_build` of its current trace.
        times_remade: By step, how often callbacks have had it traced anew.
    """

    initial_epoch: int = stored_as("asked", 0)
    job_id: str | None = stored_as("id", None)
    earlier_steps: int = stored_as("earlier", 0)
    earlier_ids: list[str | None] | None = None
    set_before_build: _Changes = stored_as("attributes", {})
    set_since_build: _Changes | None = stored_as("later", None)
    set_by_whole_call: _Changes = stored_as("left", {})
    traced_with: dict[str, _Changes] = stored_as("traced", {})
    times_remade: dict[str, int] = stored_as("remade", {})

    @classmethod
    def of_new_job(cls, initial_epoch: int, folder: Folder) -> "FitRecord":
        return cls(initial_epoch, uuid.uuid4().hex, folder.earlier_steps, folder.earlier_ids)

    def check_earlier_calls(self, folder: Folder) -> None:
        """Refuses to go on with a stored call if the script's calls before it have changed."""
        if self.earlier_steps != folder.earlier_steps:
            raise CheckpointError(
                f"{folder.path} holds a call of fit that came after {self.earlier_steps} steps, but "
                f"the calls before it now take {folder.earlier_steps}. Delete that folder, to train "
                "it anew."
            )
        if self.earlier_ids not in (None, folder.earlier_ids):
            raise CheckpointError(
                f"{folder.path} holds a call of fit that went on from another model: a call before it "
                "has since been trained anew. Delete that folder, to train it anew too."
            )


@dataclasses.dataclass(eq=False)
class FitCall(FitEvents):
    """Keeps the data and the traced steps of one call of `fit` in line with its callbacks.

    Attributes:
        first: The record of the step at which the call begins.
        scripts_attributes: The model's plain attributes as the script had set them.
        training_data: The iterator of Keras's kinds of data. An `Input` has none.
        validation_data: Likewise, for validation.
        is_stored: Whether the job has a `model_dir` that outlasts it.
        has_workers: Whether the workers have taken over, so that a failure can take the job back.
    """

    live: "LiveModel"
    record: FitRecord
    first: Record
    scripts_attributes: dict[str, Any]
    training_data: KerasIterator | None
    validation_data: KerasIterator | None
    is_stored: bool
    has_workers: bool = False

    def version_of(self, training: bool) -> "StepVersion":
        """Returns which trace of the training or the evaluation step Keras would have by now."""
        step = _step_name(training)
        traced = self.record.traced_with
        changes = traced.get(step, traced.get("train", self.live.attributes.unchanged))
        return self.record.times_remade.get(step, 0), changes

    def begin(self, context: Context) -> None:
        """Finishes resuming, once the first group of workers is ready."""
        if not self.has_workers:
            self.restore_attributes()
            if self.record.set_since_build is None:
                self._fill_loss_tracker(context)
        self.has_workers = True
        self.context = context

    def get_state(self) -> dict[str, Any]:
        """Returns the record as a checkpoint holds it."""
        if self.has_workers and self.is_stored:
            self.record.set_since_build = self.live.attributes.changes()
        return hook_state.to_dict(self.record)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Restores the record of the step that the job goes back to."""
        self.record = hook_state.from_dict(FitRecord, state)

    def restore_attributes(self) -> None:
        """Restores the model's plain attributes, as the callbacks had left them at this step."""
        if self.record.set_since_build is not None:
            self.live.attributes.restore(self.record.set_since_build)
        self.live.take_remade_steps()

    def begin_data(self, context: Context) -> None:
        """Tells the training data that an epoch begins, as Keras does after `on_epoch_begin`."""
        if data := self.training_data:
            context.once((id(self), "begin data"), lambda _: data.begin(context.epoch))

    def end_data(self, context: Context) -> None:
        """Tells the training data that the epoch has ended, as Keras does before it validates."""
        if data := self.training_data:
            context.once((id(self), "end data"), lambda _: data.end(context.epoch - 1))

    def has_overrun(self, *, training: bool) -> bool:
        """Tells whether Keras would have begun one more batch, only to find the data at its end."""
        data = self.training_data if training else self.validation_data
        return bool(data and data.overran)

    def before_batch(self, context: Context, key: Hashable, *, training: bool) -> None:
        """Notes the attributes for a step that has no trace, since Keras would trace it now."""
        step = _step_name(training)
        if self.has_workers and step not in self.record.traced_with:
            changes = context.once((id(self), step, key), lambda _: self.live.attributes.changes())
            self.record.traced_with[step] = changes

    def after_event(self, context: Context, key: Hashable) -> None:
        """Notes the steps that the callbacks have just told Keras to trace anew."""
        if not self.has_workers:
            return
        for step in context.once((id(self), "remade", key), self._take_remade_steps):
            self.record.traced_with.pop(step, None)
            self.record.times_remade[step] = self.record.times_remade.get(step, 0) + 1

    def after_train_end(self) -> None:
        """Notes the attributes that the whole call has changed."""
        if self.is_stored:
            changed = self.live.attributes.changed_since(self.scripts_attributes)
            self.record.set_by_whole_call |= changed

    def _take_remade_steps(self, model: object) -> list[str]:
        steps = self.live.take_remade_steps()
        self.live.restart_draws(steps)
        return steps

    def _fill_loss_tracker(self, context: Context) -> None:
        """Gives Keras's tracker the epoch's loss so far, which old checkpoints have as a sum."""
        from raydist.engine.callbacks import protocol

        rows = self.first.rows
        if rows and not context.ends_epoch:
            with context.model() as model:
                protocol.fill_loss_tracker(model, self.first.sums.get("loss", 0.0) / rows, rows)


def _step_name(training: bool) -> str:
    return "train" if training else "test"
