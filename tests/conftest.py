"""Tests share one embedded Ray, and reuse worker groups, since starting one costs seconds."""

import atexit
import dataclasses
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from raydist.cluster.group import WorkerGroup
from raydist.worker.worker import Worker

TESTS = Path(__file__).parent
TIERS = ("unit", "local", "workers", "cluster", "long")

# Workers import the tests' models, and the tests themselves, by name.
FOLDERS = [str(each) for each in (TESTS, *(TESTS / tier for tier in TIERS))]
sys.path.extend(each for each in FOLDERS if each not in sys.path)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*FOLDERS, os.environ.get("PYTHONPATH")]))
# Otherwise tests would join the cluster of a `ray start` here, or wait for one that was killed.
os.environ.pop("RAY_ADDRESS", None)
# Not under TMPDIR, which may be too long for the paths of Ray's sockets.
os.environ["RAY_TMPDIR"] = tempfile.mkdtemp(prefix="ray", dir="/tmp")
atexit.register(shutil.rmtree, os.environ["RAY_TMPDIR"], ignore_errors=True)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files that use the shared workers go last, since even idle ones take CPU and memory."""
    sharing = {item.path for item in items if "pool" in item.fixturenames}
    items.sort(key=lambda item: item.path in sharing)


class SharedGroup(WorkerGroup):
    """Outlives the Trainers that use it, unless a failed call leaves replicas out of step."""

    def __init__(self, fleet, replicas):
        self.fleet, self.replicas = fleet, replicas
        self.real = fleet.start(None)
        self.workers = self.real.workers
        self.broken = False

    def call_on(self, ranks, method, /, *args, **kwargs):
        # Only these take part in collectives, so workers stay in step if another fails.
        together = (Worker.dry_run, Worker.check_example, Worker.call_hook, Worker.start_pipeline)
        self.broken = self.replicas > 1 and method in together
        result = self.real.call_on(ranks, method, *args, **kwargs)
        self.broken = False
        return result

    def run(self, request, rows):
        self.broken = self.replicas > 1
        result = self.real.run(request, rows)
        self.broken = False
        return result

    def end_hooks(self, call):
        self.real.end_hooks(call)

    def close(self):
        if self.broken:
            self.fleet.close()


class Pool:
    """Holds a group of each shape. Their CPU requests are tiny, so that all fit at once."""

    def __init__(self):
        self._groups = {}

    def get(self, request):
        from raydist import Recovery
        from raydist.cluster.pool import ActorPool

        key = request.workers, request.devices, request.accelerator
        if key not in self._groups or self._groups[key].broken:
            tiny = dataclasses.replace(request, resources={"CPU": 0.001}, cpus=1)
            replicas = request.workers * request.devices
            self._groups[key] = SharedGroup(ActorPool(tiny, Recovery()), replicas)
        return self._groups[key]

    def close(self):
        while self._groups:
            self._groups.popitem()[1].fleet.close()


class SharedFleet:
    def __init__(self, pool, request):
        self.start = lambda most: pool.get(request)

    def tend(self, group, most):
        return None

    def close(self):
        pass


@pytest.fixture(scope="session")
def pool():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture
def make_trainer(pool, tmp_path, monkeypatch):
    """`make_trainer(model_fn, workers)`: a Trainer on shared workers, or in this process with 0."""
    from ray.train import ScalingConfig

    import raydist
    from raydist import trainer
    from raydist.driver import executor

    start_pool, from_scaling = executor.start_pool, trainer.from_scaling
    monkeypatch.setattr(
        executor,
        "start_pool",
        lambda each, recovery: SharedFleet(pool, each) if each else start_pool(None, recovery),
    )

    def make(model_fn, workers=0, *, devices=1, name="job", **options):
        monkeypatch.setattr(
            trainer,
            "from_scaling",
            lambda each: dataclasses.replace(from_scaling(each), devices=devices),
        )
        scaling = ScalingConfig(num_workers=workers) if workers else None
        return raydist.Trainer(model_fn, tmp_path / name, scaling=scaling, **options)

    return make


@pytest.fixture
def warnings_logged(caplog):
    def logged():
        records = [each for each in caplog.records if each.name == "raydist"]
        return [each.getMessage() for each in records if each.levelno >= logging.WARNING]

    return logged
