"""Runs the doctor's checks, in order."""

import contextlib
from collections.abc import Callable, Sequence

import ray

from raydist.cluster import placement
from raydist.cluster.request import ResourceRequest
from raydist.doctor import nodes, training
from raydist.doctor.nodes import Findings
from raydist.runtime import accelerators, connection


def examine(
    say: Callable[[str], None],
    *,
    gpus: int | None = None,
    tpu: bool = False,
    model_dir: str | None = None,
    inputs: Sequence[str] = (),
) -> list[str]:
    """Runs all checks, and returns the problems.

    With `gpus` or `tpu`, it first waits for an autoscaler to start those.
    """
    connection.connect()
    # The workers are compared with this process on a CPU. Accelerators are hidden only now, since
    # an embedded Ray would inherit the setting.
    accelerators.hide_all()
    report = Findings(say)
    request = _request(gpus, tpu, say)
    with contextlib.closing(placement.reserve(request)) as reservation:
        if gpus or tpu:
            reservation.wait()
        with nodes.check(report) as actors:
            can_train = not report.problems
            nodes.check_storage(report, actors, model_dir, inputs)
    if can_train:
        training.check(report, request)
    if not report.problems:
        say("no problems found")
    return report.problems


def _request(gpus: int | None, tpu: bool, say: Callable[[str], None]) -> ResourceRequest:
    """Returns the workers to test: by default all free accelerators, or else CPU workers.

    Those reserve so little that even a busy cluster has room.
    """
    free = ray.available_resources()
    total = ray.cluster_resources()
    if tpu or (free.get("TPU") and not gpus):
        return ResourceRequest(1, {"TPU": 1}, accelerator="TPU")
    if count := gpus or int(free.get("GPU", 0)):
        return ResourceRequest(count, {"GPU": 1}, accelerator="GPU")
    for kind in filter(total.get, ("GPU", "TPU")):
        say(f"every {kind} is in use, so none is tried")
    count = sum(node["Alive"] for node in ray.nodes())
    strategy = "STRICT_SPREAD" if count > 1 else "PACK"
    return ResourceRequest(max(count, 2), {"memory": 1 << 20}, strategy, cpus=1)
