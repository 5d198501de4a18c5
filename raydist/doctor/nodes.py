"""What each node has installed, which devices it sees, and whether it reaches the others."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydist.cluster import versions
from raydist.doctor.report import Findings
from raydist.errors import RaydistError
from raydist.messages import NO_GPU
from raydist.runtime import accelerators, connection
from raydist.worker.worker import load_engine

T = TypeVar("T")

ANSWER_SECS = 120


@dataclasses.dataclass(frozen=True)
class _NodeInfo:
    installed: versions.Versions
    builds: versions.Builds
    gpus: int
    address: str


class _ExaminerActor:
    """An actor that reports on its node. It leaves a TPU to the worker that tries it later."""

    def describe(self, one_machine: bool) -> _NodeInfo:
        accelerators.leave_tpu()
        builds = versions.builds()
        load_engine()
        from raydist.engine import devices

        self._listener = connection.listen(one_machine)
        address = connection.join_address(*self._listener.getsockname()[:2])
        return _NodeInfo(versions.installed(), builds, devices.accelerators()["GPU"], address)

    def call(self, fn: Callable[..., T], *args: object) -> T:
        return fn(*args)


@dataclasses.dataclass(frozen=True)
class Examiner:
    """The way to one node."""

    ip: str
    actor: Any


@contextlib.contextmanager
def examiners(report: Findings) -> Iterator[list[Examiner]]:
    """Checks the nodes, and gives those that have answered."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    actor: Any = ray.remote(num_cpus=0)(_ExaminerActor)
    strategies = (NodeAffinitySchedulingStrategy(node["NodeID"], False) for node in nodes)
    actors = [actor.options(scheduling_strategy=each).remote() for each in strategies]
    try:
        yield _check(report, nodes, actors)
    finally:
        for each in actors:
            ray.kill(each)


def _check(report: Findings, nodes: Sequence[Any], actors: Sequence[Any]) -> list[Examiner]:
    one_machine = len({node["NodeManagerAddress"] for node in nodes}) == 1
    refs = [each.describe.remote(one_machine) for each in actors]
    found = []
    ray.wait(refs, num_returns=len(refs), timeout=ANSWER_SECS)
    for node, actor, ref in zip(nodes, actors, refs, strict=True):
        ip = node["NodeManagerAddress"]
        try:
            described: _NodeInfo = ray.get(ref, timeout=1)
        except ray.exceptions.RayError as error:
            report.problem(
                f"{ip} can't load raydist and TensorFlow: {str(error).splitlines()[-1]} Install "
                "there what this machine has."
            )
        else:
            _check_devices(report, ip, node["Resources"], described)
            found.append((Examiner(ip, actor), described))
    if found:
        _check_versions(report, [(each.ip, its.installed) for each, its in found])
    addresses = [its.address for _, its in found]
    before = len(report.problems)
    missed = ray.get([each.actor.call.remote(_unreachable, addresses) for each, _ in found])
    for (each, _), others in zip(found, missed, strict=True):
        if others:
            report.problem(
                f"{each.ip} can't reach {', '.join(others)}. Open all TCP ports between nodes."
            )
    if len(report.problems) == before and len(found) == len(nodes):
        report.say("every node reaches every other")
    return [each for each, _ in found]


def _check_devices(
    report: Findings, ip: str, declared: Mapping[str, float], described: _NodeInfo
) -> None:
    installed = ", ".join(map(" ".join, described.installed.items()))
    tpus = f", {declared['TPU']:g} TPU" if declared.get("TPU") else ""
    report.say(f"{ip}: {installed}; {declared.get('CPU', 0):g} CPU, {described.gpus} GPU{tpus}")
    if described.gpus < declared.get("GPU", 0):
        report.problem(
            f"Ray has {declared['GPU']:g} GPU on {ip}, but TensorFlow sees {described.gpus}. {NO_GPU}"
        )
    if mix_up := versions.mix_up(described.builds, has_tpu=bool(tpus)):
        report.problem(f"{ip} {mix_up}")


def _check_versions(report: Findings, by_node: Sequence[tuple[str, versions.Versions]]) -> None:
    try:
        for warning in versions.compare(versions.installed(), by_node):
            report.problem(f"{warning}. Install the same version on every node.")
    except RaydistError as error:
        report.problem(str(error))


def _unreachable(addresses: Sequence[str]) -> list[str]:
    return [
        connection.split_address(each)[0] for each in addresses if not connection.reaches(each, 2)
    ]
