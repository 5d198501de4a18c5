"""`guarded_worker.py RANK IP`: a worker with no Ray, which joins others and sums when it is told to.

It prints its port, reads all workers' addresses, and then sums once for each line that it reads.
"""

import os
import sys

import ray

from raydist.cluster.ports import Ports
from raydist.messages import WorkerConfig
from raydist.worker.worker import Worker, load_engine


def main(rank, ip):
    ray.util.get_node_ip_address = lambda: ip
    ports, worker = Ports(one_machine=False), Worker()
    print(ports.server_port, flush=True)
    load_engine()
    # With no ring, its sums go through TensorFlow's server, as a GPU worker's and a model's own do.
    config = WorkerConfig(rank, tuple(input().split()), 1, 1, secret=b"0" * 16)
    with ports.closed_to_others(config):
        worker.join(config, ports.ring)
    for _ in sys.stdin:
        _, is_right = worker.try_all_reduce("float32", 1024)
        print(is_right, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
