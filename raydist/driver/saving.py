"""What goes with a save during training: its listeners and pins, and the last save after an error."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from raydist.config import Checkpoints
from raydist.driver.interrupts import Interrupts
from raydist.errors import CheckpointError
from raydist.log import logger

if TYPE_CHECKING:
    from raydist.driver.training import Training


class Saver:
    def __init__(self, training: "Training", policy: Checkpoints) -> None:
        self._training, self._policy, self._keeper = training, policy, training.keeper

    def maybe_save(self) -> None:
        if self._keeper.save_wanted:
            self.save()

    def save(self) -> None:
        training, listeners = self._training, self._training.hooks.listeners
        self._keeper.save_wanted = False
        if not self._keeper.needs_saving(training.record):
            return
        for listener in listeners:
            listener.before_save(training.context)
        training.workers("save")
        step, every = training.record.step, self._policy.keep_every_steps
        if every and step % every == 0:
            # Pinned, it stays even if the job goes on with another policy.
            training.update(pins={**training.record.pins, f"step {step}": step})
        self._keeper.save(training.record)
        if listeners:
            self.flush()
        for listener in listeners:
            if listener.after_save(training.context, self.checkpoint()):
                training.context.stop()

    def flush(self) -> None:
        with self._training.times.spending("checkpoints"):
            self._training.store.flush()

    def checkpoint(self) -> Any:
        from ray.train import Checkpoint

        folder = self._keeper.folder
        return Checkpoint(folder, self._training.store.filesystem) if folder else None

    @contextlib.contextmanager
    def on_error(self, interrupts: Interrupts) -> Iterator[None]:
        """Saves the newest snapshot, unless the user has insisted on stopping at once."""
        try:
            yield
        except BaseException:
            if not interrupts.insists:
                interrupts.settle()
                try:
                    self._keeper.save_latest()
                except CheckpointError as error:
                    logger.warning("%s", error)
            raise
