"""Closing an input cancels only the tasks that go on, since Ray aborts on one that just ends."""

import functools
import os
import time

import psutil
import pytest
import ray
from processes import eventually

from raydist.data.executor.scheduler import RayDataTasks

pytestmark = pytest.mark.core


def held(folder):
    (folder / f"{os.getpid()}.pid").touch()
    while not (folder / "go").exists():
        time.sleep(0.01)
    return [0]


@pytest.mark.parametrize("ends", [True, False])
def test_a_task_is_cancelled_only_if_it_goes_on(tmp_path, monkeypatch, ends):
    cancelled, cancel, tasks = [], ray.cancel, RayDataTasks()

    def recorded(ref, **options):
        cancelled.append(ref)
        cancel(ref, **options)

    tasks.submit(functools.partial(held, tmp_path), [], returns=1)
    eventually(lambda: list(tmp_path.glob("*.pid")))
    pid = int(next(tmp_path.glob("*.pid")).stem)
    monkeypatch.setattr(ray, "cancel", recorded)
    if ends:
        monkeypatch.setattr("raydist.data.executor.consumer._ENDING_SECS", 60)
        (tmp_path / "go").touch()
    tasks.cancel()
    assert len(cancelled) == (0 if ends else 1)
    eventually(lambda: psutil.pid_exists(pid) == ends)
