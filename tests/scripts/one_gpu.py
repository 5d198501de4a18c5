"""Prints the faults of the steps of a job with one replica, on a logical device that poses as its GPU."""

import sys

import gpu_graph
import models
import tensorflow as tf

import raydist
from raydist.engine.comm import group_setup, replicas
from raydist.messages import WorkerConfig

if __name__ == "__main__":
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    group_setup._use_cpus = lambda _: ["CPU:1"]
    joined = group_setup.join(WorkerConfig(0, ("127.0.0.1:1",), 1, 1))
    replicas.Replicas = lambda: joined
    gpu_graph.watch()
    for name in sys.argv[2:]:
        case = models.CASES[name]
        config = raydist.Config(accumulate=case.accumulate)
        trainer = raydist.Trainer(case.model_fn, f"{sys.argv[1]}/{name}", config=config)
        trainer.train(case.input(), steps=1)
        trainer.evaluate(case.input(), steps=1)
        print(*(sorted(faults) for faults, _ in gpu_graph.take_readings()))
