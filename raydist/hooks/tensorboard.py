"""Writes a job's metrics for TensorBoard."""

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

_FLUSH_SECS = 1
_UPLOAD_SECS = 30


class Events:
    """Writes TensorBoard's events to one folder, in the background.

    For a remote folder it writes a local copy, and uploads that. With `purge_step`, TensorBoard
    drops the folder's earlier events from that step on.
    """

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
        # The import is slow, so in the background it could be mistaken for a disk that hangs.
        import tensorboardX.event_file_writer  # noqa: F401

        writer.send(self._open)

    def add(
        self, step: int, scalars: Mapping[str, Any], histograms: Mapping[str, Any] | None = None
    ) -> None:
        """Queues one step's scalars and histograms. Scalars that aren't floats are left out."""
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
        if self._remote:
            for name in os.listdir(self._folder):
                local = os.path.join(self._folder, name)
                outputs.upload_file(local, paths.join(self._remote, name))

    def _close(self) -> None:
        with self._scratch or contextlib.nullcontext():
            if self._writer:
                with contextlib.closing(self._writer):
                    self._flush()


class TensorBoard(Reporter):
    """Writes metrics, learning rates and throughput for TensorBoard, by default after each run.

    Args:
        log_dir: The folder that gets the subfolders `train` and `validation`. By default it is
            `tensorboard` in the `model_dir`.
        every_steps: Write at the multiples of this step instead.
        every_secs: Write at this interval instead.
        histograms_every_steps: Also write a histogram of each weight at the multiples of this step.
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
        self._histogram_period = checks.optional_whole(
            "histograms_every_steps", histograms_every_steps
        )

    def begin(self, context: Context) -> None:
        super().begin(context)
        root = self._log_dir or paths.join(context.model_dir, "tensorboard")
        names = ("train", "validation") if context.has_validation else ("train",)
        self._background = BackgroundWriter("TensorBoard")
        # The purge step hides the events that a killed job wrote after its last checkpoint.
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
        histograms = {}
        if self._histogram_period and context.step % self._histogram_period == 0:
            for name, values in context.weights().items():
                finite = values[np.isfinite(values)]
                if finite.size:
                    histograms[name] = finite.astype(float)
        self._events["train"].add(context.step, scalars, histograms)

    def end(self, context: Context) -> None:
        for events in self._events.values():
            events.close()
        self._background.close()

    def next_due_step(self, step: int) -> int | None:
        every = self._histogram_period
        return super().next_due_step(step) or ((step // every + 1) * every if every else None)
