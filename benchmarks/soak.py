"""Puts a job through seeded kills, freezes, resizes and driver restarts, and checks its weights.

They must be, bit for bit, those of an unbroken job that is given the same resizes.
"""

import argparse
import functools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

from raydist import ray_compat

TESTS = str(Path(__file__).parent.parent / "tests")
sys.path.append(TESTS)
import stepped  # noqa: E402

FAULTS = ("kill", "freeze", "resize", "restart")


def workers_alive():
    found = psutil.Process().children(recursive=True)
    return sum(
        "WorkerActor" in " ".join(each.info["cmdline"] or ())
        for each in psutil.process_iter(["cmdline"])
        if each in found
    )


class Soak:
    def __init__(self, folder):
        self.cluster = Cluster()
        self.cluster.add_node(num_cpus=0, include_dashboard=False, object_store_memory=300 << 20)
        self._nodes = [self._add_node() for _ in range(2)]
        path = os.pathsep.join([TESTS, os.environ.get("PYTHONPATH", "")])
        environment = {**os.environ, "RAY_ADDRESS": self.cluster.address, "PYTHONPATH": path}
        popen = functools.partial(subprocess.Popen, env=environment, cwd=folder)
        self.start = functools.partial(
            stepped.Job, popen, folder / "log", dropout=0.3, stall_secs=4
        )
        # For each step, the workers that it was taken on.
        self.counts = {}
        self.job = self.start(model_dir="soaked", workers=[1, 2])

    def _add_node(self):
        return self.cluster.add_node(num_cpus=1, object_store_memory=100 << 20)

    def advance(self, steps):
        goal = max(self.counts, default=0) + steps
        while not self.job.steps or self.job.steps[-1] < goal:
            self.job.advance()
            self.counts[self.job.steps[-1]] = len(self.job.workers)

    def kill(self, rng):
        os.kill(rng.choice(self.job.workers)[1], signal.SIGKILL)

    def freeze(self, rng):
        os.kill(rng.choice(self.job.workers)[1], signal.SIGSTOP)

    def restart(self, rng):
        self.job.process.kill()
        self.job.process.wait()
        self.job = self.start(model_dir="soaked", workers=[1, 2])

    def resize(self, rng):
        leaving = self._nodes.pop(rng.randrange(2)) if len(self._nodes) == 2 else None
        if leaving:
            ray_compat.drain(self.cluster.address, leaving.node_id, time.time() + 600)
        else:
            self._nodes.append(self._add_node())
        while len(self.job.workers) != len(self._nodes):
            time.sleep(0.5)
            self.advance(1)
        if leaving:
            self.cluster.remove_node(leaving)

    def unbroken(self):
        if len(self._nodes) == 1:
            self._add_node()
        for step, count in sorted(self.counts.items()):
            if self.counts.get(step + 1) != count:
                weights = self.start(
                    model_dir="unbroken", workers=count, max_steps=step, paused=False
                ).finish()
        return weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    faults = [FAULTS[at % len(FAULTS)] for at in range(args.faults)]
    rng.shuffle(faults)
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(Path(folder))
        try:
            soak.advance(3)
            held = []
            for number, fault in enumerate(faults, 1):
                getattr(soak, fault)(rng)
                soak.advance(rng.randint(2, 9))
                family = psutil.Process().children(recursive=True)
                driver = psutil.Process(soak.job.process.pid).memory_info().rss >> 20
                held.append(driver)
                print(
                    f"{number}. {fault}: step {soak.job.steps[-1]}, {len(family)} processes, "
                    f"driver {driver} MB",
                    flush=True,
                )
            weights = soak.job.finish()
            is_same = weights == soak.unbroken()
            time.sleep(2)
            left = workers_alive()
        finally:
            soak.job.process.kill()
            soak.cluster.shutdown()
    growth = max(held) / held[0]
    print(
        f"same bits: {is_same}; workers left: {left}; the driver's most memory: {growth:.2f} of its first"
    )
    return not is_same or left > 0 or growth > 1.2


if __name__ == "__main__":
    sys.exit(main())
