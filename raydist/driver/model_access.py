"""Gives hooks a Keras model in the driver, and sends what they write to it to the workers."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from raydist.checkpoint import state as states
from raydist.checkpoint.arrays import Unreadable
from raydist.checkpoint.state import Arrays
from raydist.driver.executor import Executor
from raydist.driver.state.checkpointer import Checkpointer
from raydist.errors import ConfigError, WorkerLostError
from raydist.worker.worker import Worker

if TYPE_CHECKING:
    from raydist.engine.mirror import Mirror, ModelChanges

T = TypeVar("T")

# A snapshot is asked for when the changes that a failure would have to make again are this large.
JOURNAL_BYTES = 256 << 20


class ModelAccess:
    """Implements `context.model` and `context.once` for one call of `train`.

    A callback can't be wound back, so a call that has returned is never repeated. Instead a journal
    keeps what each call returned and wrote since the last snapshot. When the job repeats steps
    after a failure, the journal's writes are sent again at the same places.
    """

    def __init__(self, executor: Executor, checkpointer: Checkpointer) -> None:
        self._executor = executor
        self._checkpointer = checkpointer
        self._mirror: Mirror | None = None
        # The executor's version that the mirror's values belong to, or `None` if they are stale.
        self._mirror_version: int | None = None
        self._last_step = math.inf
        self._is_in_use = False
        self._reads_snapshot = False
        self._journal: dict[tuple[int, Hashable], tuple[Any, ModelChanges]] = {}
        self._journal_bytes = 0
        self._journal_start = 0

    @contextlib.contextmanager
    def model(self, step: int, *, read_only: bool) -> Iterator[Any]:
        """Yields the model, and then sends its changes to the workers, unless `read_only`."""
        with self._recording_changes(step) as (model, changes):
            yield model
        if read_only:
            self._mirror_version = None
        else:
            self._send(changes)

    def once(self, step: int, key: Hashable, fn: Callable[[Any], T]) -> T:
        """Returns `fn(model)` and sends its changes, or replays both from the journal."""
        self._forget_before_snapshot()
        if (step, key) in self._journal:
            self._mirror_version = None
        else:
            with self._recording_changes(step) as (model, changes):
                result = fn(model)
            self._journal[step, key] = result, changes
            self._journal_bytes += sum(value.nbytes for value in changes.values.values())
            if self._journal_bytes > JOURNAL_BYTES:
                self._checkpointer.request_snapshot()
        result, changes = self._journal[step, key]
        self._send(changes)
        return result

    def clear_journal(self) -> None:
        """Empties the journal, for a job that goes back to take other steps than before."""
        self._journal = {}
        self._journal_bytes = 0
        self._journal_start = 0

    def close(self) -> None:
        """Leaves the model with the state that was reached, or else with the newest snapshot's."""
        if self._mirror is None:
            return
        try:
            with contextlib.suppress(WorkerLostError):
                if self._executor.is_in_step:
                    self._catch_up(self._mirror, has_gone_on=True)
                    self._mirror.fetch_all()
                    return
            if latest := self._checkpointer.latest:
                self._reads_snapshot = True
                self._mirror.forget()
                self._mirror.set_attributes(latest.state.about.get("attributes", {}))
                with contextlib.suppress(Unreadable):  # Another error is on its way.
                    self._mirror.fetch_all()
        finally:
            self._mirror.close()

    @contextlib.contextmanager
    def _recording_changes(self, step: int) -> Iterator[tuple[Any, "ModelChanges"]]:
        """Yields the model, and a record of its changes that is filled in as the block ends."""
        from raydist.engine.mirror import Mirror, ModelChanges

        executor = self._executor
        if self._is_in_use:
            raise ConfigError("context.model() is in use already. Use the model of that block.")
        executor.require_in_step("use the model")
        with contextlib.ExitStack() as stack:
            if executor.factory.is_live and executor.request is None:
                # The caller's own model is the one that is trained, so there is nothing to send.
                self._checkpointer.mark_changed()
                model = self._live_model()
                changes = ModelChanges()
            else:
                self._mirror = self._mirror or Mirror(executor.factory, executor.model, self._fetch)
                self._catch_up(self._mirror, has_gone_on=step > self._last_step)
                self._last_step = step
                model = self._mirror.model
                changes = stack.enter_context(self._mirror.recording_changes(step))
            self._is_in_use = True
            try:
                yield model, changes
            finally:
                self._is_in_use = False

    def _live_model(self) -> Any:
        from raydist.engine.model import build

        with build.building(self._executor.factory):
            return self._executor.factory.model_fn()

    def _catch_up(self, mirror: "Mirror", *, has_gone_on: bool) -> None:
        """Has the mirror drop the values that it has fetched, if the workers' may have changed."""
        if self._mirror_version != self._executor.version:
            mirror.forget()
            # Only an eager step changes attributes, but a job that goes back has older ones.
            if not self._executor.factory.is_live and (mirror.is_eager or not has_gone_on):
                mirror.set_attributes(self._executor.group.call_on([0], Worker.attributes)[0])
            self._mirror_version = self._executor.version

    def _fetch(self, keys: Sequence[str]) -> Arrays:
        if not self._reads_snapshot:
            return self._executor.state_dict(keys)
        assert self._checkpointer.latest
        stored = self._checkpointer.latest.state.by_key()
        return states.loaded({key: stored[key] for key in keys if key in stored})

    def _send(self, changes: "ModelChanges") -> None:
        executor = self._executor
        if changes.values:
            is_mirror_current = self._mirror_version == executor.version
            executor.load_state_dict(changes.values)
            if is_mirror_current:  # These values came from the mirror, so it still is.
                self._mirror_version = executor.version
        if changes.attributes or changes.remade:
            executor.group.call(Worker.set_attributes, changes.attributes, changes.remade)
        if changes:
            self._checkpointer.mark_changed()

    def _forget_before_snapshot(self) -> None:
        """Drops the journal's entries for the steps that no failure can take the job back to."""
        latest = self._checkpointer.latest
        if latest and latest.record.step > self._journal_start:
            self._journal_start = start = latest.record.step
            self._journal_bytes = 0
            self._journal = {at: entry for at, entry in self._journal.items() if at[0] >= start}
