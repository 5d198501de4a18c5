"""Writes a job's figures for TensorBoard."""

import os
import shutil
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow.fs

from raydist import checks, paths
from raydist.hooks.reporters import Reporter

_UPLOAD_SECS = 30


class Events:
    """One folder of events. For a remote one, a local copy is uploaded now and then."""

    def __init__(self, location: str, purge_step: int | None = None) -> None:
        from tensorboardX import SummaryWriter

        filesystem, path = paths.resolve(location)
        self._remote = None if isinstance(filesystem, pyarrow.fs.LocalFileSystem) else location
        self._folder = tempfile.mkdtemp() if self._remote else path
        self._uploaded = time.monotonic()
        # TensorBoard reads files in the order of their names, which hold only whole seconds.
        suffix = f".{time.time_ns()}"
        self.writer = SummaryWriter(
            self._folder, purge_step=purge_step, flush_secs=5, filename_suffix=suffix
        )

    def add(self, step: int, scalars: Mapping[str, Any]) -> None:
        for name, value in scalars.items():
            if isinstance(value, float):
                self.writer.add_scalar(name, value, step)
        if self._remote and time.monotonic() - self._uploaded > _UPLOAD_SECS:
            self.writer.flush()
            paths.upload(self._folder, self._remote)
            self._uploaded = time.monotonic()

    def close(self) -> None:
        self.writer.close()
        if self._remote:
            paths.upload(self._folder, self._remote)
            shutil.rmtree(self._folder)


class TensorBoard(Reporter):
    """Writes metrics, learning rates and the pace after each run, or as often as asked.

    Args:
        log_dir: By default `tensorboard` in the `model_dir`. It gets `train` and `validation`.
        histograms_every_steps: Also write a histogram of each weight at these steps.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        *,
        every_steps: int | None = None,
        every_secs: float | None = None,
        histograms_every_steps: int | None = None,
    ) -> None:
        super().__init__(every_steps=every_steps, every_secs=every_secs)
        self._log_dir = None if log_dir is None else paths.lasting(checks.path("log_dir", log_dir))
        self._histograms = checks.optional_whole("histograms_every_steps", histograms_every_steps)

    def begin(self, context: Any) -> None:
        super().begin(context)
        root = self._log_dir or paths.join(context._model_dir, "tensorboard")
        # What a killed job wrote after its last checkpoint is void.
        names = ("train", "validation") if context._validates else ("train",)
        self._events = {name: Events(paths.join(root, name), context.step + 1) for name in names}

    def _report(self, context: Any, scalars: dict[str, float], *, are_scores: bool) -> None:
        if are_scores:
            self._events["validation"].add(
                context.step, {name[4:]: each for name, each in scalars.items()}
            )
            return
        self._events["train"].add(context.step, scalars)
        if self._histograms and context.step % self._histograms == 0:
            for name, values in context._weights().items():
                if (finite := values[np.isfinite(values)]).size:
                    self._events["train"].writer.add_histogram(
                        name, finite.astype(float), context.step, bins=30
                    )

    def end(self, context: Any) -> None:
        for events in self._events.values():
            events.close()

    def _next_step(self, step: int) -> int | None:
        return (step // self._histograms + 1) * self._histograms if self._histograms else None
