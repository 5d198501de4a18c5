"""Keeps a job's state safe: snapshots in this process, and checkpoints in the store."""

import dataclasses
import threading
import time
from dataclasses import dataclass

import pyarrow as pa

from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.checkpoint.store import Saved, Store
from raydist.config import Checkpoints
from raydist.driver import schedule
from raydist.driver.executor import Executor
from raydist.driver.hookset import HookSet
from raydist.driver.result import History
from raydist.driver.times import Times
from raydist.log import logger

DEFAULT_SAVE_SECS = 600


@dataclass(frozen=True)
class Snapshot:
    record: Record
    state: State
    history: pa.Table


class Keeper:
    """Snapshots are held by the driver, so they outlive any worker's node.

    Attributes:
        latest: What the job would go on from after a failure.
        is_changed: Whether a hook has changed the state since it was last saved.
    """

    def __init__(
        self,
        executor: Executor,
        store: Store,
        saved: Saved | None,
        policy: Checkpoints,
        hooks: HookSet,
        history: History,
        times: Times,
    ) -> None:
        self._history, self._times = history, times
        self._executor, self._store, self._hooks = executor, store, hooks
        self._pacer = schedule.SnapshotPacer()
        self._lock = threading.Lock()
        self._saved = saved.record if saved else Record()
        self._first_folder = saved.folder if saved else None
        self.latest = Snapshot(saved.record, saved.state, store.tail.rows) if saved else None
        secs = policy.every_secs or (None if policy.every_steps else DEFAULT_SAVE_SECS)
        self.trigger = schedule.Trigger(
            [policy.every_steps, policy.keep_every_steps], secs, time.monotonic()
        )
        self.save_wanted = self.snapshot_wanted = self.is_changed = False

    @property
    def folder(self) -> str | None:
        """The newest checkpoint that is whole."""
        return self._store.last_written or self._first_folder

    def is_snapshot_due(self) -> bool:
        return self.snapshot_wanted or self._pacer.is_due(time.monotonic())

    def needs_saving(self, record: Record) -> bool:
        same = (record.step, record.scores) == (self._saved.step, self._saved.scores)
        return self.is_changed or not same

    def snapshot(self, record: Record, *, to_save: bool = False) -> None:
        started = time.monotonic()
        with self._times.spending("checkpoints"):
            state, on_workers = self._executor.snapshot()
        hooks, arrays = self._hooks.states(on_workers)
        state = dataclasses.replace(state, groups={**state.groups, "hooks": arrays})
        self.latest = Snapshot(dataclasses.replace(record, hooks=hooks), state, self._rows())
        self.snapshot_wanted = False
        if not to_save:
            self._pacer.observe(started, time.monotonic())

    def save(self, record: Record) -> None:
        self.snapshot(record, to_save=True)
        assert self.latest
        with self._lock, self._times.spending("checkpoints"):
            self._store.save(self.latest.record, self.latest.state, self.latest.history)
            self._saved, self.is_changed = record, False

    def note_finish(self, record: Record) -> None:
        """The last step may have been saved before it was known to be the last."""
        if record.finished and not self._saved.finished and record.step and self.latest:
            self._store.save(
                dataclasses.replace(self.latest.record, finished=True),
                self.latest.state,
                self._rows(),
            )
            self._saved = record

    def save_latest(self) -> None:
        """For when the workers can't be asked. Another thread may call it."""
        with self._lock:
            latest = self.latest
            if latest and latest.record.step > self._saved.step:
                self._store.save(latest.record, latest.state, latest.history)
                self._saved = latest.record
                logger.info("saving step %d, the newest snapshot", latest.record.step)
            self._store.flush()

    def _rows(self) -> pa.Table:
        return self._history.to_store(self._store.tail.after)
