"""Drives the real driver and the real splitting for many ranks, whose workers only sleep.

From the driver's measured cost and a model of the ring, it then projects a job's efficiency.
"""

import argparse
import dataclasses
import math
import statistics
import tempfile
import time
import types

import numpy as np
import ray
import report
from ray import cloudpickle
from ray.train import ScalingConfig

import raydist
from raydist.checkpoint.state import State
from raydist.cluster import versions
from raydist.cluster.actor import Host
from raydist.cluster.actor_group import ActorGroup
from raydist.cluster.request import ResourceRequest
from raydist.cluster.stalls import ProbeReply
from raydist.data import order
from raydist.driver import executor, schedule
from raydist.messages import ModelInfo, RunResult
from raydist.runtime import connection
from raydist.worker.worker import WorkerSnapshot

ROWS, ROW_BYTES, BATCH, STEPS_PER_RUN, RUNS = 320_000, 784, 4096, 4, 38
RUN_SECS = 0.1


@ray.remote(num_cpus=0)
class StandIns:
    """Many ranks. Each fetches its rows, and the last to be called sleeps for all."""

    def __init__(self, last):
        self._last, self._fetched = last, {}

    def call(self, rank, method, *args):
        if method == "run":
            run, shards = args
            for key, handle in shards.items():
                if handle:
                    rows = len(handle.get().ids)
                    size = ray.experimental.get_local_object_locations([handle.ref])[handle.ref][
                        "object_size"
                    ]
                    self._fetched[key, rank] = rows, size or len(cloudpickle.dumps(handle.get()))
            time.sleep(RUN_SECS * (rank == self._last))
            values = {} if rank else {"loss": np.ones(run.steps)}
            return RunResult(values, np.zeros(run.steps, bool), {}, seconds=RUN_SECS)
        state = State({"model": {}, "state": {}, "optimizer": {}, "metrics": {}}, {})
        answers = {
            "build": {},
            "dry_run": ModelInfo(STEPS_PER_RUN, inputs=(), features=()),
            "snapshot": WorkerSnapshot(None if rank else state, {}, [], ({}, {})),
            "checksums": ({}, {}),
            "state_dict": {},
        }
        return answers.get(method)

    def fetched(self):
        return list(self._fetched.values())


class WorkerPool:
    """Counts what the driver sends and gets for each run."""

    def __init__(self, ranks):
        self.processes = [StandIns.remote(ranks - 2 + each) for each in range(2)]
        self._ranks = ranks
        self.orders = []

    def start(self, most):
        host = Host(
            ray.get_runtime_context().get_node_id(), "127.0.0.1", 0, 0, 1, 0, versions.installed()
        )
        actors = [self._actor(rank) for rank in range(self._ranks)]
        request = ResourceRequest(self._ranks, {})
        return ActorGroup(request, actors, [ray.put(host) for _ in actors], [], None, lambda: None)

    def _actor(self, rank):
        def remote(method, *args):
            ref = self.processes[rank % 2].call.remote(rank, method, *args)
            if method == "run" and rank == 0:
                self.orders.append((args, ref))
            return ref

        answer = types.SimpleNamespace(remote=lambda: ray.put(ProbeReply("working")))
        probe = types.SimpleNamespace(options=lambda **_: answer)
        return types.SimpleNamespace(call=types.SimpleNamespace(remote=remote), probe=probe)

    def tend(self, group, most):
        return None

    def close(self):
        pass


def measure(ranks, data):
    fleet, marks = WorkerPool(ranks), []
    executor.start_pool = lambda *_: fleet
    ActorGroup.close = lambda self: None
    hooks = [
        raydist.hooks.Every(lambda _: marks.append(time.process_time())),
        raydist.hooks.Log(every_secs=999),
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        raydist.Trainer(lambda: None, folder, scaling=ScalingConfig(num_workers=ranks)) as trainer,
    ):
        trainer.train(dataclasses.replace(data), max_steps=RUNS * STEPS_PER_RUN, hooks=hooks)
    rows, size = np.sum(
        [each for own in fleet.processes for each in ray.get(own.fetched.remote())], 0
    )
    size_of = [len(cloudpickle.dumps((args, ray.get(reply)))) for args, reply in fleet.orders]
    handed = [sum(map(bool, shards.values())) for (_, shards), _ in fleet.orders]
    return [
        ranks,
        round(1000 * (marks[-1] - marks[1]) / (len(marks) - 2)),
        f"{ranks * np.mean(size_of) / 1024:.0f}",
        f"{ranks * (1 + np.mean(handed)):.0f}",
        f"{size / rows:.0f}",
    ]


def project(ranks, run_ms, args):
    """The share of the time that goes into computing."""
    from raydist.engine.comm import communicator, links

    hops = links.hops(ranks)
    buckets = math.ceil(args.gradient_mb * 1e6 / communicator.ring_bucket_bytes(hops))
    sending = 2 * (ranks - 1) / ranks * args.gradient_mb * 8 / args.gbit
    ring = sending + buckets * 2 * hops * args.hop_ms
    # The expected maximum of normal draws, by Blom's rule.
    slowest = statistics.NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))

    def efficiency(hidden=args.hidden, most_steps=math.inf, spread=0):
        step = args.step_ms * (1 + spread * slowest) + ring
        # The backward pass is all that can hide it.
        step -= min(hidden * ring, args.step_ms * 2 / 3)
        steps = min(schedule.run_secs(ranks) * 1000 // step, most_steps)
        return f"{args.step_ms / (step + run_ms / max(steps, 1)):.0%}"

    cases = {}, {"hidden": 0}, {"most_steps": order.WINDOW_BATCHES}, {"spread": args.spread}
    return [ranks, round(ring), *(efficiency(**each) for each in cases)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 256])
    parser.add_argument("--step-ms", type=float, default=250, help="a worker's own computing")
    parser.add_argument("--gradient-mb", type=float, default=25)
    parser.add_argument("--gbit", type=float, default=10, help="each host's link, in Gbit/s")
    parser.add_argument("--hop-ms", type=float, default=0.1, help="from one host to the next")
    parser.add_argument("--hidden", type=float, default=0.35, help="of the ring, from overlap.py")
    parser.add_argument(
        "--spread", type=float, default=0.1, help="workers' spread, from overlap.py"
    )
    args = parser.parse_args()
    connection.connect()
    data = raydist.Input({"x": np.ones((ROWS, ROW_BYTES), "uint8")}, batch_size=BATCH, shuffle=True)
    head = [
        "ranks",
        "driver's CPU for a run, ms",
        "its KB",
        "its objects",
        f"bytes sent for a row of {ROW_BYTES}",
    ]
    rows = [measure(ranks, data) for ranks in args.ranks]
    print(report.markdown([head, *rows]), end="\n\n")
    head = ["workers", "ring, ms", "projected efficiency", "with nothing hidden"]
    head += ["with the shortest windows", "with slow workers"]
    print(report.markdown([head, *(project(*row[:2], args) for row in rows)]))


if __name__ == "__main__":
    main()
