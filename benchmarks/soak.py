"""Puts a sharded job through seeded faults of workers, nodes and the driver, and checks its weights.

They must be, bit for bit, those of an unbroken job that is given the same resizes. Its state is too
large for the driver, and half of the faults are aimed at a save.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import ray
from ray.cluster_utils import Cluster

from raydist.runtime import ray_compat

TESTS = str(Path(__file__).parent.parent / "tests")
sys.path.append(TESTS)
import stepped  # noqa: E402

FAULTS = (
    *("kill", "restart", "lose_node", "resize", "freeze", "lose_nodes"),
    *("kill", "restart", "lose_node", "resize", "kill", "kill"),
)
OPTIONS = {"dropout": 0.3, "large": True}
# So that a node which is killed is given up within seconds.
HEALTH = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}


def processes_left():
    """Workers, and tasks that write or copy shards."""
    titles = []
    for each in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            titles.append(" ".join(each.cmdline()))
    return sum(each.startswith(("ray::WorkerActor", "ray::_call", "ray::_copy")) for each in titles)


def files_left(model_dir):
    """Under checkpoints/, those that no whole checkpoint needs."""
    root, needed = model_dir / "checkpoints", set()
    for manifest in root.glob("*/manifest.json"):
        groups = json.loads(manifest.read_text())["body"]["arrays"].values()
        names = {piece["file"] for group in groups for array in group for piece in array["pieces"]}
        needed |= {root / "shared" / name for name in names}
        needed |= {
            manifest.parent / n for n in (*names, manifest.name, "history.parquet", "params.json")
        }
        needed.add(manifest.parent)
    return set(root.rglob("*")) - needed - {root / "shared", root / "owner.json"}


class Soak:
    def __init__(self, folder):
        self.cluster = Cluster()
        self.cluster.add_node(
            num_cpus=0,
            include_dashboard=False,
            object_store_memory=300 << 20,
            _system_config=HEALTH,
        )
        self.folder = folder
        self._nodes = [self._add_node() for _ in range(2)]
        self._path = path = os.pathsep.join([TESTS, os.environ.get("PYTHONPATH", "")])
        environment = {**os.environ, "RAY_ADDRESS": self.cluster.address, "PYTHONPATH": path}
        popen = functools.partial(subprocess.Popen, env=environment, cwd=folder)
        self.start = functools.partial(
            stepped.Job,
            popen,
            folder / "log",
            model_dir="soaked",
            workers=[1, 2],
            stall_secs=4,
            **OPTIONS,
        )
        # For each step, the workers that it was taken on.
        self.counts = {}
        self.job = self.start()

    def _add_node(self):
        return self.cluster.add_node(num_cpus=1, object_store_memory=300 << 20)

    def advance(self, steps):
        goal = max(self.counts, default=0) + steps
        while not self.job.steps or self.job.steps[-1] < goal:
            self.job.advance()
            self.counts[self.job.steps[-1]] = len(self.job.workers)

    def approach_save(self, rng):
        """Up to a moment in its snapshot or its writing. Returns whether its files are being written."""
        while self.job.steps[-1] % stepped.SAVE_STEPS:
            self.advance(1)
        self.job.release()
        if rng.random() < 0.3:
            time.sleep(rng.uniform(0, 0.05))
            return False
        root, deadline = self.folder / "soaked/checkpoints", time.monotonic() + 5
        while time.monotonic() < deadline:
            shards = root.glob(f"step-{self.job.steps[-1]:09d}-*/shard-*")
            with contextlib.suppress(FileNotFoundError):
                if found := next(shards, None):
                    return not (found.parent / "manifest.json").exists()
            time.sleep(0.002)
        return False

    def lose_node(self, rng):
        self._replace([rng.choice(self._nodes)])

    def lose_nodes(self, rng):
        self._replace(list(self._nodes))

    def _replace(self, lost):
        for node in lost:
            self.cluster.remove_node(node, allow_graceful=False)
        self._nodes = [self._add_node() if node in lost else node for node in self._nodes]

    def settle(self):
        while len(self.job.workers) != len(self._nodes):
            time.sleep(0.5)
            self.advance(1)

    def kill(self, rng):
        os.kill(rng.choice(self.job.workers)[1], signal.SIGKILL)

    def freeze(self, rng):
        os.kill(rng.choice(self.job.workers)[1], signal.SIGSTOP)

    def restart(self, rng):
        self.job.process.kill()
        self.job.process.wait()
        self.job = self.start()

    def resize(self, rng):
        leaving = self._nodes.pop(rng.randrange(2)) if len(self._nodes) == 2 else None
        if leaving:
            ray_compat.drain(self.cluster.address, leaving.node_id, time.time() + 600)
        else:
            self._nodes.append(self._add_node())
        self.settle()
        if leaving:
            self.cluster.remove_node(leaving)

    def unbroken(self):
        """Two groups take turns on one job."""
        ray.init(self.cluster.address, runtime_env={"env_vars": {"PYTHONPATH": self._path}})
        make = functools.partial(
            stepped.make_trainer, self.folder / "unbroken", cpus=0.25, **OPTIONS
        )
        data = stepped.data(OPTIONS["dropout"])
        with make(1) as one, make(2) as two:
            for step, count in sorted(self.counts.items()):
                if self.counts.get(step + 1) != count:
                    (one, two)[count - 1].train(data, max_steps=step)
        ray.shutdown()
        return stepped.digest(one.variables().values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    faults = [FAULTS[at % len(FAULTS)] for at in range(args.faults)]
    rng.shuffle(faults)
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(Path(folder))
        try:
            soak.advance(3)
            held, in_saves = [], 0
            for number, fault in enumerate(faults, 1):
                in_saves += number % 2 and soak.approach_save(rng)
                getattr(soak, fault)(rng)
                # The first of them may have been taken before the fault.
                soak.advance(rng.randint(2, 3))
                soak.settle()
                family = psutil.Process().children(recursive=True)
                # A shard that the driver relays stays mapped, but its pages are the object store's.
                memory = psutil.Process(soak.job.process.pid).memory_info()
                held.append((memory.rss - memory.shared) >> 20)
                print(
                    f"{number}. {fault}: step {soak.job.steps[-1]}, {len(family)} processes, "
                    f"driver {held[-1]} MB and {memory.shared >> 20} MB mapped",
                    flush=True,
                )
            digest = soak.job.finish()["digest"]
            time.sleep(2)
            left, files = processes_left(), files_left(Path(folder, "soaked"))
            is_same = digest == soak.unbroken()
            fallbacks = Path(folder, "log").read_text().count("the job goes back to step")
        finally:
            soak.job.process.kill()
            soak.cluster.shutdown()
    growth = max(held) / held[0]
    print(
        f"same bits: {is_same}; processes left: {left}; files left: {len(files)}; faults while files "
        f"were written: {in_saves}; back to a checkpoint: {fallbacks}; the driver's own memory, at most: "
        f"{growth:.2f} of its first"
    )
    return not is_same or left > 0 or bool(files) or growth > 1.2


if __name__ == "__main__":
    sys.exit(main())
