"""`raydist doctor`: what each node has, whether nodes reach each other, and how fast they sum."""

from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydist import runtime
from raydist.cluster import versions
from raydist.cluster.pool import ActorPool
from raydist.cluster.request import ResourceRequest
from raydist.config import Recovery
from raydist.errors import RaydistError
from raydist.worker.worker import Worker, load_engine

_ANSWER_SECS = 120
_SUM_BYTES = 16 << 20


class _Examiner:
    """An actor that reports on its node."""

    def describe(self) -> tuple[versions.Versions, dict[str, int], str]:
        load_engine()
        from raydist.engine import devices

        self._listener = runtime.listen()
        return (
            versions.installed(),
            devices.accelerators(),
            "{}:{}".format(*self._listener.getsockname()),
        )

    def unreachable(self, addresses: Sequence[str]) -> list[str]:
        return [each.rpartition(":")[0] for each in addresses if not runtime.reaches(each, 2)]


def examine(say: Callable[[str], None]) -> list[str]:
    """Returns the problems that it found."""
    runtime.connect()
    nodes = [node for node in ray.nodes() if node["Alive"]]
    problems: list[str] = []
    found = _describe(nodes, say, problems)
    if found:
        try:
            problems += versions.compare(versions.installed(), [each[1:3] for each in found])
        except RaydistError as error:
            problems.append(str(error))
    addresses = [each[3] for each in found]
    missed = ray.get([each[0].unreachable.remote(addresses) for each in found])
    for (examiner, ip, *_), others in zip(found, missed, strict=True):
        ray.kill(examiner)
        if others:
            problems.append(
                f"{ip} can't reach {', '.join(others)}. Open all TCP ports between nodes."
            )
    if not problems:
        say("every node reaches every other")
        _time_sum(nodes, say)
    return problems


def _describe(nodes: Sequence[Any], say: Callable[[str], None], problems: list[str]) -> list[Any]:
    examiner: Any = ray.remote(num_cpus=0)(_Examiner)
    examiners = [
        examiner.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
        ).remote()
        for node in nodes
    ]
    refs, found = [each.describe.remote() for each in examiners], []
    ray.wait(refs, num_returns=len(refs), timeout=_ANSWER_SECS)
    for node, own, ref in zip(nodes, examiners, refs, strict=True):
        ip, declared = node["NodeManagerAddress"], node["Resources"]
        try:
            installed, seen, address = ray.get(ref, timeout=1)
        except ray.exceptions.RayError as error:
            problems.append(
                f"{ip} can't load raydist and TensorFlow: {str(error).splitlines()[-1]}"
            )
            continue
        devices = {"CPU": declared.get("CPU", 0), **seen}
        say(
            f"{ip}: {', '.join(map(' '.join, installed.items()))}; "
            + ", ".join(f"{count:g} {kind}" for kind, count in devices.items())
        )
        problems += [
            f"Ray has {declared[kind]:g} {kind} on {ip}, but TensorFlow sees none."
            for kind, count in seen.items()
            if declared.get(kind) and not count
        ]
        found.append((own, ip, installed, address))
    return found


def _time_sum(nodes: Sequence[Any], say: Callable[[str], None]) -> None:
    """With a worker on each node. They reserve so little that a busy cluster has it."""
    count = len(nodes)
    strategy = "STRICT_SPREAD" if count > 1 else "PACK"
    pool = ActorPool(
        ResourceRequest(max(count, 2), {"memory": 1 << 20}, strategy, cpus=1), Recovery()
    )
    try:
        group = pool.start(None)
        seconds = max(group.call(Worker.time_all_reduce, _SUM_BYTES, 4))
        where = ", ".join(each.node for each in group.workers)
        say(
            f"all-reduce of {_SUM_BYTES >> 20} MiB among {where}: {_SUM_BYTES / seconds / 1e6:,.0f} MB/s"
        )
    finally:
        pool.close()
