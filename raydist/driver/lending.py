"""Lends hooks a model in the driver, and carries what they write to the workers."""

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
from raydist.messages import Changes
from raydist.worker.worker import Worker

if TYPE_CHECKING:
    from raydist.engine.mirror import Mirror

T = TypeVar("T")

# A snapshot is asked for when the changes that a failure would have to make again are this large.
JOURNAL_BYTES = 256 << 20


class Lender:
    """The model of one call of `train`, and a journal of the changes since the last snapshot."""

    def __init__(self, executor: Executor, checkpointer: Checkpointer) -> None:
        self._executor = executor
        self._checkpointer = checkpointer
        self._mirror: Mirror | None = None
        self._journal: dict[tuple[int, Hashable], tuple[Any, Changes]] = {}
        self._version = -1
        self._bytes = 0
        self._safe_step = 0
        self._is_lent = self._reads_snapshot = False
        self._last_step = math.inf

    @contextlib.contextmanager
    def model(self, step: int, *, read_only: bool) -> Iterator[Any]:
        with self._lent(step) as (model, changes):
            yield model
        if read_only:
            self._version = -1
        else:
            self._push(changes)

    def once(self, step: int, key: Hashable, fn: Callable[[Any], T]) -> T:
        self._forget_before_snapshot()
        if (step, key) in self._journal:
            self._version = -1
        else:
            with self._lent(step) as (model, changes):
                result = fn(model)
            self._journal[step, key] = result, changes
            self._bytes += sum(value.nbytes for value in changes.values.values())
            if self._bytes > JOURNAL_BYTES:
                self._checkpointer.request_snapshot()
        result, changes = self._journal[step, key]
        self._push(changes)
        return result

    def forget(self) -> None:
        """Empties the journal, for a job that goes back to take other steps than before."""
        self._journal = {}
        self._bytes = 0
        self._safe_step = 0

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
    def _lent(self, step: int) -> Iterator[tuple[Any, Changes]]:
        executor = self._executor
        if self._is_lent:
            raise ConfigError("context.model() is in use already. Use the model of that block.")
        executor.require_in_step("use the model")
        with contextlib.ExitStack() as stack:
            if executor.factory.is_live and executor.request is None:
                # The caller's own model is the one that is trained.
                self._checkpointer.mark_changed()
                lent = self._live_model(), Changes()
            else:
                from raydist.engine.mirror import Mirror

                self._mirror = self._mirror or Mirror(executor.factory, executor.model, self._fetch)
                self._catch_up(mirror := self._mirror, has_gone_on=step > self._last_step)
                self._last_step = step
                lent = mirror.model, stack.enter_context(mirror.lent(step))
            self._is_lent = True
            try:
                yield lent
            finally:
                self._is_lent = False

    def _live_model(self) -> Any:
        from raydist.engine.model import build

        with build.building(self._executor.factory):
            return self._executor.factory.model_fn()

    def _catch_up(self, mirror: "Mirror", *, has_gone_on: bool) -> None:
        if self._version != self._executor.version:
            mirror.forget()
            # Only an eager step changes attributes, but a job that goes back has older ones.
            if not self._executor.factory.is_live and (mirror.is_eager or not has_gone_on):
                mirror.set_attributes(self._executor.group.call_on([0], Worker.attributes)[0])
            self._version = self._executor.version

    def _fetch(self, keys: Sequence[str]) -> Arrays:
        if self._reads_snapshot:
            assert self._checkpointer.latest
            held = self._checkpointer.latest.state.by_key()
            return states.loaded({key: held[key] for key in keys if key in held})
        group = self._executor.group
        is_local = not self._executor.model.local_keys.isdisjoint(keys)
        ranks = range(len(group.workers) if is_local else 1)
        found = states.joined(group.call_on(ranks, Worker.state_dict, list(keys)))
        return {each.key: states.aggregate(each) for each in found}

    def _push(self, changes: Changes) -> None:
        if changes:
            self._executor.group.call(Worker.apply_changes, changes)
            self._checkpointer.mark_changed()

    def _forget_before_snapshot(self) -> None:
        latest = self._checkpointer.latest
        if latest and latest.record.step > self._safe_step:
            self._safe_step = latest.record.step
            self._bytes = 0
            self._journal = {at: x for at, x in self._journal.items() if at[0] >= self._safe_step}
