"""Publishes every job's status: in the file that `raydist status` reads, and as Ray's metrics."""

import contextlib
import functools
import json
import math
import time
from collections.abc import Iterator
from typing import Any

from raydist.checkpoint import format
from raydist.checkpoint.record import Record
from raydist.checkpoint.store import Store
from raydist.errors import CheckpointError
from raydist.hooks.background import BackgroundWriter
from raydist.hooks.base import Context, Hook
from raydist.util import outputs, paths
from raydist.util.redact import redacted

FILE = "raydist-status.json"
WRITE_SECS = 3.0
_CURVE_POINTS = 200
_FAILURES_KEPT = 100


def read(model_dir: str) -> dict[str, Any]:
    """Returns the status file's contents, or an empty dict if it is missing or damaged."""
    filesystem, path = paths.resolve(paths.join(model_dir, FILE))
    # On S3, Arrow reads the size and then that many bytes. An update in between can truncate the
    # text, so there is a second try.
    for _ in range(2):
        with (
            contextlib.suppress(OSError, ValueError, TypeError),
            filesystem.open_input_stream(path) as stream,
        ):
            return dict(json.loads(stream.read()))
    return {}


def require_job(store: Store) -> None:
    """Raises `CheckpointError` if the folder has neither a status file nor a checkpoint."""
    if not (read(store.location) or store.steps()):
        fix = "Check the path, or wait for it to start."
        if store.filesystem.get_file_info(f"{store.model_dir}/{format.MANIFEST}").is_file:
            fix = "It is one checkpoint: give it as checkpoint= to a Trainer's or a Job's method."
        raise CheckpointError(f"{store.model_dir} holds no raydist job. {fix}")


def current(store: Store) -> dict[str, Any]:
    """Returns a job's status from its status file, or else from its newest checkpoint.

    A job that has died can't record that, so it counts as dead if the file says "running" and no
    process has a claim on the folder.
    """
    found = read(store.location)
    if found.get("state") == "running" and not store.is_claimed():
        # It may have ended meanwhile, or another may have begun.
        before = found
        found = read(store.location)
        if found.get("updated") == before.get("updated"):
            found["state"] = "dead"
    if "state" not in found:
        require_job(store)
        record = store.newest_record() or Record()
        state = "finished" if record.finished else "stopped"
        return {"state": state, "step": record.step, "epoch": record.epoch, "metrics": record.logs}
    return found


class Status(Hook):
    """Writes the status file in the background. A failed write costs only a warning."""

    @contextlib.contextmanager
    def recording(self, context: Context) -> Iterator[None]:
        """Marks the job as running during the block, and then records how it ended.

        The block spans all of a call's work, from before the workers start until the last save is
        complete.
        """
        before = read(context.model_dir)
        self._curve = [each for each in before.get("curve", []) if each[0] <= context.step]
        self._failures = before.get("failures", [])
        self._background = BackgroundWriter("the status file")
        # The time and the rows at the start and at the end of the interval that the rate covers.
        # The first run compiles, so the first interval starts at its end.
        self._interval: list[tuple[float, int]] = []
        self._rate: float | None = None
        self._write(context, "running")
        error = None
        try:
            yield
        except Exception as raised:
            error = redacted(f"{type(raised).__name__}: {raised}")
            raise
        finally:
            if error:
                self._write(context, "failed", error)
            else:
                self._write(context, "finished" if context.is_finished else "stopped")
            self._background.close()

    def correct(self, context: Context) -> None:
        """Marks a finished job as finished, in a call of `train` that has nothing to do.

        The previous call may have failed or died after its last save, and left another state.
        """
        found = read(context.model_dir)
        if context.is_finished and found.get("state") in ("running", "failed"):
            found |= {
                "state": "finished",
                "error": None,
                "step": context.step,
                "epoch": context.epoch,
            }
            with contextlib.suppress(OSError):
                outputs.write(paths.join(context.model_dir, FILE), json.dumps(found).encode())

    def begin(self, context: Context) -> None:
        self._write(context, "running")

    def after_run(self, context: Context) -> None:
        curve = self._curve
        loss = context.metrics.get("loss", math.nan)
        while curve and curve[-1][0] >= context.step:
            curve.pop()
        if len(curve) >= 2 * _CURVE_POINTS:
            curve[:] = _thinned(curve)
        if math.isfinite(loss):
            curve.append([context.step, loss])
        self._interval[1:] = [(time.monotonic(), context.rows)]
        if time.monotonic() - self._written_at >= WRITE_SECS and self._background.is_idle:
            self._write(context, "running")

    def _write(self, context: Context, state: str, error: str | None = None) -> None:
        self._written_at = time.monotonic()
        if len(self._interval) == 2:
            start_time, start_rows = self._interval.pop(0)
            end_time, end_rows = self._interval[0]
            self._rate = (end_rows - start_rows) / (end_time - start_time)
        failures = [{"step": step, "cause": cause} for step, cause in context.failures]
        status = {
            "state": state,
            "error": error,
            "updated": time.time(),
            "step": context.step,
            "last_step": context.total_steps,
            "epoch": context.epoch,
            "workers": len(context.workers),
            "rows_per_sec": self._rate,
            "metrics": dict(context.logs),
            "times": context.times,
            "failures": [*self._failures, *failures][-_FAILURES_KEPT:],
            "curve": self._curve,
        }
        location = paths.join(context.model_dir, FILE)
        self._background.send(
            functools.partial(outputs.write, location, json.dumps(status).encode())
        )


def _thinned(curve: list[list[float]]) -> list[list[float]]:
    """Shortens the loss curve to its mean over each of `_CURVE_POINTS` equal spans of steps."""
    spans: dict[float, list[list[float]]] = {}
    for point in curve:
        spans.setdefault(point[0] * _CURVE_POINTS // curve[-1][0], []).append(point)
    return [[each[-1][0], sum(loss for _, loss in each) / len(each)] for each in spans.values()]


class RayMetrics(Hook):
    """Sets gauges for Ray's Prometheus endpoint, which are tagged with the `model_dir`."""

    def begin(self, context: Context) -> None:
        from ray.util.metrics import Gauge

        tags = {"model_dir": paths.resolve(context.model_dir)[1]}
        self._gauges = {
            name: Gauge(f"raydist_{name}", text, tuple(tags)).set_default_tags(tags)
            for name, text in {
                "step": "The global batches done.",
                "loss": "The mean loss over the last run.",
                "rows_per_second": "Over the last run.",
                "input_wait_seconds": "The time spent waiting for rows.",
                "restarts": "How often the workers were replaced after a failure.",
            }.items()
        }
        self._last_time = time.monotonic()
        self._last_rows = context.rows

    def after_run(self, context: Context) -> None:
        now = time.monotonic()
        values = {
            "step": context.step,
            "loss": context.metrics.get("loss", math.nan),
            "rows_per_second": (context.rows - self._last_rows) / (now - self._last_time),
            "input_wait_seconds": context.times["input"],
            "restarts": len(context.failures),
        }
        self._last_time = now
        self._last_rows = context.rows
        for name, value in values.items():
            self._gauges[name].set(value)
