"""A node that stops answering while it runs a job of the input's, as when its network is cut.

It runs in a process of its own, and prints where the job ended.
"""

import os
import signal
import sys
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

from raydist.data.executor.scheduler import RayDataTasks


def main(mark):
    quick = {
        "health_check_period_ms": 500,
        "health_check_timeout_ms": 2000,
        "health_check_initial_delay_ms": 0,
        "health_check_failure_threshold": 3,
    }
    cluster, store = Cluster(), {"object_store_memory": 100 << 20}
    cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=quick, **store)
    node = cluster.add_node(num_cpus=1, **store)
    ray.init(cluster.address)
    raylet = node.all_processes["raylet"][0].process.pid

    def freezes():
        if not mark.exists():
            mark.write_text(str(os.getpid()))
            for pid in (raylet, os.getpid()):
                os.kill(pid, signal.SIGSTOP)
        return [ray.get_runtime_context().get_node_id()]

    try:
        tasks = RayDataTasks()
        (result,) = tasks.submit(freezes, [], returns=1)
        if result.wait(45):
            print("head" if result.get() == cluster.head_node.node_id else "node")
    finally:
        for pid in (raylet, int(mark.read_text())):
            os.kill(pid, signal.SIGKILL)
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1], "frozen"))
