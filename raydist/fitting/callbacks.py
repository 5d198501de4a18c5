"""The hook that runs the callbacks of one call of `fit`."""

import types
import uuid
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, cast

from raydist.driver.inputs.keras_iterator import KerasIterator
from raydist.fitting.folders import Folder
from raydist.hooks.base import Context
from raydist.hooks.callbacks import KerasCallbacks, Logs
from raydist.util.log import logger

if TYPE_CHECKING:
    from raydist.engine.live import LiveModel
    from raydist.engine.shipping.source import Version

_STEPS = {True: "train", False: "test"}


class FitCallbacks(KerasCallbacks):
    """Callbacks that are set up already, and that begin before the model's step is traced.

    Keras traces a step after its first batch has begun, with all that callbacks did until then, and
    again only after `make_train_function(force=True)` or the like. This hook's state has the
    attributes that each step was traced with, so a job that goes back or goes on gets the same graph.
    """

    def __init__(
        self, callbacks: list[Any], feed: KerasIterator | None, validation: KerasIterator | None
    ) -> None:
        super().__init__(callbacks)
        self.callbacks = callbacks
        self._feed = feed
        self._validation = validation
        self.shows_progress = True

    @property
    def first_epoch(self) -> int:
        return int(self._state["first"])

    @property
    def initial_epoch(self) -> int:
        """The one that the job's first call asked for. A callback may have chosen a later one."""
        return int(self._state.get("asked", 0))

    @property
    def attributes(self) -> dict[str, Any]:
        """The model's plain attributes that callbacks have set before the step was compiled."""
        return dict(self._state.get("attributes", {}))

    @attributes.setter
    def attributes(self, attributes: dict[str, Any]) -> None:
        self._state["attributes"] = attributes

    @property
    def left_attributes(self) -> dict[str, Any]:
        """The model's plain attributes that the whole call has changed, which a later one sees."""
        return dict(self._state.get("left", {}))

    def version_of(self, training: bool) -> "Version":
        """Returns which trace of the training or the evaluation step Keras would have by now."""
        step = _STEPS[training]
        traced = self._state.get("traced", {})
        changes = traced.get(step, traced.get(_STEPS[True], self._live.attributes.unchanged))
        return self._state.get("remade", {}).get(step, 0), changes

    def prepare(
        self,
        live: "LiveModel",
        state: Mapping[str, Any] | None,
        initial_epoch: int,
        folder: Folder,
        changed_attributes: Callable[[], dict[str, Any]],
    ) -> None:
        """Takes up a stored job's `state`, or else starts that of a new job."""
        fresh = {"first": initial_epoch, "asked": initial_epoch, "id": uuid.uuid4().hex}
        self._set_position(state or fresh | folder.start)
        folder.job_id = self._state.get("id")
        self._is_stored = folder.is_stored
        self._live = live
        self._changed_attributes = changed_attributes
        kinds = [type(each).__name__ for each in self._callbacks]
        # Without the callback that has stopped it, a job goes on.
        if any(
            kind not in kinds and own.keys() - {self._storing.MADE}
            for kind, own in self._state["own"]
        ):
            self._state.update(flag=False, stopped=False)

    def recall(self, model: Any) -> None:
        """Stands in for a call that was finished in an earlier run of the script."""
        for callback, name in self._put_back(model, is_finished=True):
            # Nothing trains on with it, so it is enough that the script can't use a wrong value.
            vars(callback).pop(name, None)
            logger.warning(
                "the checkpoint doesn't hold %s.%s, so the callback no longer has that attribute",
                type(callback).__name__,
                name,
            )
        model.stop_training = self._state["stopped"]

    def begin_training(self, model: Any, step: int, epochs: int) -> None:
        self._start(model, step, epochs)

    def resume_epoch(self, epoch: int) -> None:
        self._resume_epoch(epoch)

    def begin_first_batch(self) -> None:
        self.before_run(self._without_workers())

    def end_without_training(self) -> None:
        self._send(self._without_workers(), self._callbacks, "on_train_end")

    def before_job(self, context: Context) -> None:
        pass

    def set_state(self, state: Any) -> None:
        if self._has_begun:
            self._set_position(state)

    _has_begun, _begins_with_scripts_rate = False, True
    # The stored job's sum of losses in its epoch so far, and their rows.
    stored_loss = 0.0, 0

    def begin(self, context: Context) -> None:
        super().begin(context)
        if not self._has_begun:
            self._restore_attributes()
            if "later" not in self._state:
                self._fill_loss_tracker(context)
        self._has_begun = True
        self._context = context

    def get_state(self) -> Any:
        if self._has_begun and self._is_stored:
            self._state["later"] = self._live.attributes.changes()
        return super().get_state()

    def rewind(self, state: Any) -> None:
        super().rewind(state)
        if self._has_begun:
            self._restore_attributes()

    def _restore_attributes(self) -> None:
        """Leaves the model as the callbacks had left it at the job's step."""
        if "later" in self._state:
            self._live.attributes.restore(self._state["later"])
        self._live.take_remade_steps()

    def _fill_loss_tracker(self, context: Context) -> None:
        """A checkpoint with no "later" has the epoch's loss so far only in its record."""
        loss, rows = self.stored_loss
        if rows and not context.ends_epoch:
            with context.model() as model:
                self._keras.fill_loss_tracker(model, loss / rows, rows)

    def evaluate(self, own: Callable[[list[Any]], Any]) -> Mapping[str, Any]:
        """Runs a model's own `evaluate` in this process. It sends the callbacks their test events."""
        self._end_run(self._context)

        def run(model: Any) -> tuple[Mapping[str, Any], bool]:
            model.stop_training = self._state["flag"]
            return own(self._callbacks), bool(model.stop_training)

        scores, self._state["flag"] = self._context.once((id(self), "evaluate"), run)
        return scores

    def before_last_save(self, context: Context) -> None:
        super().before_last_save(context)
        if self._is_stored:
            self._state["left"] = self.left_attributes | self._changed_attributes()

    def before_run(self, context: Context) -> None:
        # The data may read the model, which is brought up to date as it is lent.
        context.once((id(self), "run"), lambda _: None)
        super().before_run(context)
        self._note_trace(context, None, training=True)

    def _send_test(
        self, context: Context, tag: int, event: str, *args: int, scores: Mapping[str, Any]
    ) -> bool:
        stops = super()._send_test(context, tag, event, *args, scores=scores)
        if event == ("on_test_batch_begin" if self._by_test_batch else "on_test_begin"):
            self._note_trace(context, (tag, args), training=False)
        return stops

    def _send(
        self,
        context: Context,
        callbacks: list[Any],
        event: str,
        *args: int,
        logs: Logs | None = None,
        tag: Hashable = None,
    ) -> bool:
        stops = super()._send(context, callbacks, event, *args, logs=logs, tag=tag)
        if callbacks and self._has_begun:
            key = id(self), "remade", event, args, tag
            for step in context.once(key, self._take_remade_steps):
                traced = self._state.get("traced", {})
                counts = self._state.get("remade", {})
                self._state["traced"] = {each: traced[each] for each in traced if each != step}
                self._state["remade"] = counts | {step: counts.get(step, 0) + 1}
        return stops

    def _take_remade_steps(self, _: object) -> list[str]:
        self._live.restart_draws(steps := self._live.take_remade_steps())
        return steps

    def _note_trace(self, context: Context, key: Hashable, *, training: bool) -> None:
        """Comes just before a batch, which is where Keras would trace a step that is new."""
        step = _STEPS[training]
        traced = self._state.get("traced", {})
        if self._has_begun and step not in traced:
            changes = context.once((id(self), step, key), lambda _: self._live.attributes.changes())
            self._state["traced"] = traced | {step: changes}

    def _without_workers(self) -> Context:
        direct = types.SimpleNamespace(
            step=0, epoch=0, ends_epoch=False, once=lambda _, fn: fn(self._model)
        )
        return cast(Context, direct)

    def _begin_data(self, context: Context) -> None:
        if feed := self._feed:
            context.once((id(self), "begin data"), lambda _: feed.begin(context.epoch))

    def _end_data(self, context: Context) -> None:
        if feed := self._feed:
            if feed.overran:
                batch = self._state["batch"] + -self._state["batch"] % self._stride
                self._send(context, self._by_batch, "on_train_batch_begin", batch)
            context.once((id(self), "end data"), lambda _: feed.end(context.epoch - 1))

    def _finalize(self, context: Context) -> None:
        context.once((id(self), "finalize"), self._keras.finalize)

    def _scores(self, context: Context) -> Mapping[str, Any]:
        return context.scores or {}

    def _has_validation_overrun(self) -> bool:
        return bool(self._validation and self._validation.overran)
