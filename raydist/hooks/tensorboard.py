"""Writes a job's figures for TensorBoard."""

import contextlib
import os
import tempfile
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow.fs

from raydist.hooks.background import BackgroundWriter
from raydist.hooks.base import Context
from raydist.hooks.reporters import Reporter
from raydist.util import checks, outputs, paths

_FLUSH_SECS, _UPLOAD_SECS = 1, 30


class Events:
    """One folder of events, written in the background. Of a remote one, a copy is uploaded."""

    def __init__(
        self, location: str, writer: BackgroundWriter, purge_step: int | None = None
    ) -> None:
        filesystem, self._folder = paths.resolve(location)
        self._remote = None if isinstance(filesystem, pyarrow.fs.LocalFileSystem) else location
        self._background = writer
        self._purge_step = purge_step
        self._writer: Any = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._flushed = time.monotonic()
        # The import is slow, and no fault of the disk's.
        import tensorboardX.event_file_writer  # noqa: F401

        writer.send(self._open)

    def add(
        self, step: int, scalars: Mapping[str, Any], histograms: Mapping[str, Any] | None = None
    ) -> None:
        from tensorboardX import summary

        found = [
            summary.scalar(name, each) for name, each in scalars.items() if isinstance(each, float)
        ]
        found += [summary.histogram(name, each, 30) for name, each in (histograms or {}).items()]
        now = time.time()
        self._background.send(lambda: self._write([{"summary": each} for each in found], step, now))

    def close(self) -> None:
        self._background.send(self._close)

    def _open(self) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        if self._remote and not self._scratch:
            self._scratch = tempfile.TemporaryDirectory()
            self._folder = self._scratch.name
        os.makedirs(self._folder, exist_ok=True)
        # TensorBoard reads files in the order of their names, which hold only whole seconds.
        self._writer = EventsWriter(os.path.join(self._folder, "events"), f".{time.time_ns()}")
        if self._purge_step is not None:
            start = SessionLog(status=SessionLog.START)
            self._write([{"session_log": start}], self._purge_step, time.time())
            self._purge_step = None

    def _write(self, events: list[dict[str, Any]], step: int, now: float) -> None:
        from tensorboardX.proto.event_pb2 import Event

        if self._writer is None:
            self._open()
        for each in events:
            self._writer.write_event(Event(step=step, wall_time=now, **each))
        if time.monotonic() - self._flushed > (_UPLOAD_SECS if self._remote else _FLUSH_SECS):
            self._flush()

    def _flush(self) -> None:
        self._flushed = time.monotonic()
        self._writer.flush()
        for name in os.listdir(self._folder) if self._remote else ():
            outputs.upload_file(
                os.path.join(self._folder, name), paths.join(str(self._remote), name)
            )

    def _close(self) -> None:
        with self._scratch or contextlib.nullcontext():
            if self._writer:
                with contextlib.closing(self._writer):
                    self._flush()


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

    def begin(self, context: Context) -> None:
        super().begin(context)
        root = self._log_dir or paths.join(context.model_dir, "tensorboard")
        # What a killed job wrote after its last checkpoint is void.
        names = ("train", "validation") if context.has_validation else ("train",)
        self._background = BackgroundWriter("TensorBoard")
        self._events = {
            name: Events(paths.join(root, name), self._background, context.step + 1)
            for name in names
        }

    def _report(self, context: Context, scalars: dict[str, float], *, are_scores: bool) -> None:
        if are_scores:
            self._events["validation"].add(
                context.step, {name[4:]: each for name, each in scalars.items()}
            )
            return
        is_due = self._histograms and context.step % self._histograms == 0
        histograms = {
            name: finite.astype(float)
            for name, values in (context.weights() if is_due else {}).items()
            if (finite := values[np.isfinite(values)]).size
        }
        self._events["train"].add(context.step, scalars, histograms)

    def end(self, context: Context) -> None:
        for events in self._events.values():
            events.close()
        self._background.close()

    def next_due_step(self, step: int) -> int | None:
        every = self._histograms
        return super().next_due_step(step) or ((step // every + 1) * every if every else None)
