"""Provides small hooks that call a function, stop the job, wait for another job, or profile."""

import functools
import os
import time
from collections.abc import Callable
from typing import Any

from raydist.checkpoint.store import Store
from raydist.errors import ConfigError
from raydist.hooks.background import BackgroundWriter
from raydist.hooks.base import Context, Hook
from raydist.util import checks, outputs, paths
from raydist.util.log import Waiting


class Every(Hook):
    """Calls `fn(context)` every so many steps or seconds. With neither, it does after every run."""

    def __init__(
        self,
        fn: Callable[[Context], Any],
        *,
        every_steps: int | None = None,
        every_secs: float | None = None,
    ) -> None:
        if not callable(fn):
            raise ConfigError(f"Every takes a function of the context; got {fn!r:.80}.")
        super().__init__(every_steps=every_steps, every_secs=every_secs)
        self._fn = fn

    def after_run(self, context: Context) -> None:
        self._fn(context)


class StopAt(Hook):
    """Stops at exactly the job's step `step`, or once this call of `train` has run for `secs`."""

    def __init__(self, *, step: int | None = None, secs: float | None = None) -> None:
        self._step = checks.optional_whole("step", step, least=0)
        checks.optional_seconds("secs", secs)
        self._secs = secs
        if step is None and secs is None:
            raise ConfigError("StopAt needs a step or secs.")

    def begin(self, context: Context) -> None:
        self._began = time.monotonic()

    def before_run(self, context: Context) -> None:
        is_late = self._secs is not None and time.monotonic() - self._began >= self._secs
        if is_late or (self._step is not None and context.step >= self._step):
            context.stop()

    def next_due_step(self, step: int) -> int | None:
        return self._step if self._step and self._step > step else None


class WaitForStep(Hook):
    """Delays training until another job, in `model_dir`, has saved step `step` or a later one."""

    def __init__(self, step: int, model_dir: str | os.PathLike[str]) -> None:
        self._step = checks.whole("step", step, least=0)
        self._store = Store(checks.path("model_dir", model_dir))

    def before_job(self, context: Context) -> None:
        """Does nothing, but keeps this hook off the workers, where a wait looks like a stall."""

    def begin(self, context: Context) -> None:
        waiting = Waiting(first_secs=0)
        while (reached := max(self._store.steps(), default=0)) < self._step:
            waiting.tick(
                lambda: f"{self._store.model_dir} to reach step {self._step}; it is at {reached}"
            )
            time.sleep(0.5)


class Profile(Hook):
    """Profiles every worker from step `start` to step `stop`, for TensorBoard's profiler.

    The files go to `log_dir`, by default `tensorboard/profile` in the `model_dir`.
    """

    def __init__(
        self, start: int, stop: int, *, log_dir: str | os.PathLike[str] | None = None
    ) -> None:
        self._start = checks.whole("start", start, least=0)
        self._stop = checks.whole("stop", stop, least=self._start + 1)
        self._log_dir = (
            None if log_dir is None else paths.persistent_location(checks.path("log_dir", log_dir))
        )
        # The workers that are being profiled, if any.
        self._workers: object = None

    def before_run(self, context: Context) -> None:
        # Workers that replace failed ones start profiling anew.
        if self._start <= context.step < self._stop and self._workers is not context.workers:
            self._stop_profile = context.start_profile()
            self._workers = context.workers

    def after_run(self, context: Context) -> None:
        if context.step >= self._stop:
            self.before_last_save(context)

    def has_last_work(self) -> bool:
        return False

    def before_last_save(self, context: Context) -> None:
        if self._workers is context.workers:
            self._workers = None
            log_dir = self._log_dir or paths.join(context.model_dir, "tensorboard/profile")
            writer = BackgroundWriter("Profile")
            for rank, data in enumerate(self._stop_profile()):
                name = f"plugins/profile/step-{self._start}/worker-{rank}.xplane.pb"
                writer.send(functools.partial(outputs.write, paths.join(log_dir, name), data))
            writer.close()

    def next_due_step(self, step: int) -> int | None:
        return next((each for each in (self._start, self._stop) if each > step), None)
