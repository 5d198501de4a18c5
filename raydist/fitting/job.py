"""The `Trainer` behind one call of `fit`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from raydist import serialization
from raydist.checkpoint import plain
from raydist.checkpoint.store import Saved
from raydist.driver.inputs import loaders
from raydist.driver.validation import Validation
from raydist.errors import CheckpointError, WorkerLostError
from raydist.fitting import data
from raydist.fitting.callbacks import FitCallbacks
from raydist.fitting.folders import Folder
from raydist.hooks import Hook
from raydist.input import Input
from raydist.log import logger
from raydist.trainer import Trainer

if TYPE_CHECKING:
    from ray.train import ScalingConfig


class FitJob(Trainer):
    """A `Trainer` of a live model, whose workers may come from the last call and go to the next."""

    def __init__(
        self, model: Any, folder: Folder, scaling: "ScalingConfig | None", **options: Any
    ) -> None:
        from raydist.engine import live

        self._model, self._live, self._folder = model, live.LiveModel(model), folder
        super().__init__(self._live, folder.path, scaling=scaling, **options)
        self._executor.factory = self._factory = dataclasses.replace(
            self._factory, is_live=True, has_auto_xla=live.may_have_auto_xla(model)
        )
        self._saved = self._store.newest()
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
        """They import TensorFlow while the model is built and sent."""
        is_due = not (self._saved and self._saved.record.finished)
        request = self._executor.request
        # A TPU is asked for only once the model is known to suit it.
        if is_due and request and request.accelerator != "TPU" and not self._factory.config.stagger:
            with contextlib.suppress(WorkerLostError):  # Training tries again.
                self._executor.start()

    def check(self, input: Input) -> None:
        loaders.check(self._executor, input)

    def fit(
        self,
        input: Input,
        first_batch: Callable[[], Any],
        validation: Validation | None,
        callbacks: FitCallbacks,
        hooks: Iterable[Hook],
        epochs: int,
    ) -> None:
        model, live, saved = self._model, self._live, self._saved
        if saved:
            live.set_attributes(callbacks.attributes)
            live.build(first_batch(), validates=bool(validation))
            live.load(saved.state)
            self._folder.steps, done = saved.record.step, saved.record.epoch
            is_over = callbacks.has_stopped_job() or callbacks.first_epoch + done >= epochs
            if saved.record.finished and is_over:
                logger.info("this call of fit was finished at step %d", saved.record.step)
                self._pass_over(input, validation, done + (not saved.record.ends_epoch))
                callbacks.recall(model)
                return
            # The job has had what these write. Its variables are restored on the workers.
            attributes = live.attributes()
            callbacks.begin_training(model, saved.record.step, epochs)
            callbacks.resume_epoch(done)
            live.set_attributes(attributes)
        else:
            attributes = live.attributes()
            callbacks.begin_training(model, 0, epochs)
            if callbacks.first_epoch >= epochs:
                callbacks.end_without_training()
                return
            callbacks.begin_first_batch()
            callbacks.attributes = live.changed_since(attributes)
            live.build(first_batch(), validates=bool(validation))
        self._saved = saved = None  # Its arrays may be large.
        if self._executor.request:
            self._executor.first_values = live.freeze(
                lambda value, reduce: serialization.serialize(value, "", reduce).open
            )
        limits = epochs - callbacks.first_epoch, None, None
        self._folder.steps = self._train(
            input, validation, (), limits, [callbacks, *hooks], (), None
        ).step

    def prepare(self, callbacks: FitCallbacks, initial_epoch: int) -> None:
        callbacks.prepare(self._state, initial_epoch, self._folder.earlier)

    def close(self) -> None:
        self._executor.leave_idle()

    def _pass_over(self, input: Input, validation: Validation | None, epochs: int) -> None:
        """A later call may read the same data, which has to have moved on as it did."""
        if feed := data.feed_of(input):
            feed.begin(epochs - 1)
            feed.end(epochs - 1)
        feed = data.feed_of(validation.inputs["val_"]) if validation else None
        if feed and feed.pass_of and (passes := feed.pass_of(epochs)):
            feed.begin(passes - 1)
            feed.end(passes - 1)


def _state_of(saved: Saved, folder: Folder) -> Any:
    stored = saved.record.hooks.get(FitCallbacks.__name__)
    if stored is None:
        raise CheckpointError(
            f"{folder.path} holds a job of a Trainer, which fit can't go on with. Use a new model_dir."
        )
    state = plain.unpack(stored, saved.state.hooks)
    if state["earlier"] != folder.earlier:
        raise CheckpointError(
            f"{folder.path} holds a call of fit that came after {state['earlier']} steps, but the "
            f"calls before it now take {folder.earlier}. Delete that folder, to train it anew."
        )
    return state
