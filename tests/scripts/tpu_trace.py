"""Traces steps under the real `TPUStrategy`, with two CPUs posing as cores. Nothing is run."""

import sys
import types

import models
import numpy as np
import tensorflow as tf

import raydist
from raydist.engine.comm import group_setup, replicas
from raydist.engine.step import tpu

DEVICE = "/job:localhost/replica:0/task:0/device:{}:{}"


class Traced(Exception):
    pass


def posing_cores():
    cores = [types.SimpleNamespace(name=DEVICE.format("TPU", each)) for each in range(2)]
    metadata = types.SimpleNamespace(
        devices=cores, num_cores=2, num_hosts=1, num_of_cores_per_host=2
    )
    strategy = tf.distribute.TPUStrategy(
        types.SimpleNamespace(get_tpu_system_metadata=lambda: metadata)
    )
    strategy.extended._tpu_devices = np.array(
        [[DEVICE.format("CPU", each)] for each in range(2)], object
    )
    return group_setup.build_replicas(strategy, is_tpu=True)


def count_sums(loop, *_):
    library = loop._launch.graph.as_graph_def().library
    raise Traced(
        sum(node.op == "CrossReplicaSum" for each in library.function for node in each.node_def)
    )


if __name__ == "__main__":
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    replicas.Replicas, tpu.TpuLoop.run = posing_cores, count_sums
    for name in sys.argv[2:]:
        case = models.CASES[name]
        trainer = raydist.Trainer(case.model_fn, f"{sys.argv[1]}/{name}")
        trainer._executor.topology = lambda: raydist.data.sharding.Topology(1, 2, 1)
        try:
            trainer.train(case.input(), steps=1)
        except Traced as traced:
            print(traced)
