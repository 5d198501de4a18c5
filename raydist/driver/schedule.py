"""Decides how long a run may be, what is due after it and when to stop. It has no side effects."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np

from raydist.checkpoint.state import Array, Arrays
from raydist.config import Config
from raydist.data.order import Cursor
from raydist.errors import ConfigError

# Long enough that a dispatch costs under 1%, and short enough to react promptly.
RUN_SECS = 0.5


@dataclasses.dataclass(frozen=True)
class Goal:
    """The totals at which training ends. `end_step` is where `steps` more steps lead."""

    epochs: int | None = None
    max_steps: int | None = None
    end_step: int | None = None

    @property
    def last_step(self) -> int | None:
        return first(self.max_steps, self.end_step)

    def earlier_by(self, steps: int) -> "Goal":
        """For a call that starts so many steps earlier."""
        return dataclasses.replace(self, end_step=self.end_step and self.end_step - steps)

    def reached(self, step: int, epoch: int) -> str | None:
        """The name of the argument of `train` that is satisfied, if any is."""
        limits = (
            ("epochs", self.epochs, epoch),
            ("max_steps", self.max_steps, step),
            ("steps", self.end_step, step),
        )
        return next(
            (name for name, limit, done in limits if limit is not None and done >= limit), None
        )


class Trigger:
    """A schedule that fires at multiples of some steps, and after some time; with neither, always."""

    def __init__(self, steps: Iterable[int | None], secs: float | None, now: float) -> None:
        self._steps = [each for each in steps if each]
        self._secs = secs
        self._fired_at = now

    def next_step(self, step: int) -> int | None:
        return min(((step // each + 1) * each for each in self._steps), default=None)

    def fires(self, step: int, now: float) -> bool:
        by_time = now - self._fired_at >= self._secs if self._secs else not self._steps
        if by_time or any(step % each == 0 for each in self._steps):
            self._fired_at = now
            return True
        return False


def run_secs(workers: int) -> float:
    """A dispatch costs the driver time for each worker, so a large group takes longer runs."""
    return min(RUN_SECS * max(workers / 2, 1), 5.0)


class Pacer:
    """The length of the next run, from the time of the last, unless it is fixed."""

    def __init__(
        self, fixed: int | None, workers: int = 1, stall_secs: float | None = None
    ) -> None:
        self._secs = min(run_secs(workers), (stall_secs or math.inf) / 4)
        self._fixed = fixed
        self.steps = fixed or 1

    def observe(self, steps: int, seconds: float) -> None:
        if not self._fixed:
            fitting = int(self._secs * steps / max(seconds, 1e-6))
            # A short run says little about a much longer one.
            self.steps = max(min(fitting, 8 * max(steps, self.steps // 8)), 1)


class SnapshotPacer:
    """The time of the next snapshot: they take a hundredth of the time, and a second apart at least."""

    def __init__(self) -> None:
        self._due = 0.0

    def is_due(self, now: float) -> bool:
        return now >= self._due

    def observe(self, started: float, now: float) -> None:
        self._due = now + max(100 * (now - started), 1.0)


class EpochPacer(SnapshotPacer):
    """Has each epoch begin with a snapshot, unless epochs are so short that this would slow the job."""

    def observe(self, started: float, now: float) -> None:
        self._due = now + 50 * (now - started - 0.02)


def staggered(config: Config, workers: int, step: int, seconds: float) -> tuple[int, int | None]:
    """How many of the workers have joined, and the step at which the next does, if one tells."""
    if config.stagger == "time":
        return sum(
            seconds >= min(60, (config.stagger_scale or 5) * k) for k in range(workers)
        ), None
    joins = [int((config.stagger_scale or 8000) * math.log(k + 1)) for k in range(workers)]
    return sum(each <= step for each in joins), next((each for each in joins if each > step), None)


def first(*steps: int | None) -> int | None:
    return min((step for step in steps if step is not None), default=None)


def run_length(step: int, most: int, due_steps: Iterable[int | None]) -> int:
    """The steps of the next run, cut short to end on the next step at which something is due."""
    return min([most, *(due - step for due in due_steps if due is not None)])


def resume(
    saved: Cursor | None, start: Cursor, changed: str | None = None
) -> tuple[Cursor, str | None]:
    """Returns where an input that begins at `start` goes on, and what to tell the user of that.

    `changed` says how the input differs, if its fingerprint has shown that it does.
    """
    if saved is None:
        return start, None
    afresh = dataclasses.replace(start, epoch=saved.epoch)
    if saved.position == 0:
        return afresh, None
    old, new = saved.order, start.order
    changes = [
        f"{name} was {getattr(old, name)} and is now {getattr(new, name)}"
        for name in ("rows", "shuffle", *(["seed"] if new.shuffle else []))
        if getattr(old, name) != getattr(new, name)
    ]
    if old.is_stream != new.is_stream:
        changes = [f"stream was {old.is_stream} and is now {new.is_stream}"]
    # The rows of other sources are compared as they are read again.
    if not changes and new.rows and saved.fingerprint != start.fingerprint:
        changes.append("its first rows are others")
    # Rows that a worker's own order or pipeline has used can't be counted in another batch size.
    if saved.batch_size != start.batch_size and (start.workers or not new.rows):
        changes.append(f"batch_size was {saved.batch_size} and is now {start.batch_size}")
    if changed and not changes:
        changes.append(changed)
    if not changes and (saved.shard, saved.workers, saved.devices) != (
        start.shard,
        start.workers,
        start.devices,
    ):
        raise ConfigError(
            f"Epoch {saved.epoch + 1} was begun {_sharded(saved)}, and the order of its rows depends "
            f"on that, so it can't go on {_sharded(start)}. Finish the epoch as it was begun."
        )
    if changes:
        return afresh, (
            f"the input has changed ({', '.join(changes)}), so epoch {saved.epoch + 1} starts again "
            "from its first row"
        )
    if saved.batch_size != start.batch_size:
        return dataclasses.replace(saved, batch_size=start.batch_size), (
            f"batch_size was {saved.batch_size} and is now {start.batch_size}; epoch "
            f"{saved.epoch + 1} goes on after the {saved.position} rows already used"
        )
    return saved, None


def _sharded(cursor: Cursor) -> str:
    workers = f" on {cursor.workers} workers" if cursor.workers else ""
    devices = f" of {cursor.devices} devices" if cursor.devices > 1 else ""
    return f"sharded by {cursor.shard!r}{workers}{devices}"


def add_up(sums: Mapping[str, float], values: Arrays, sizes: Array) -> dict[str, float]:
    """Adds each step's value times its rows, one by one, so no sum depends on the length of runs."""
    return {
        name: float(np.cumsum([sums.get(name, 0.0), *(steps * sizes)])[-1])
        for name, steps in values.items()
    }
