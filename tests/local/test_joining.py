"""What a GPU worker asks of TensorFlow. The GPUs are mocks: `test_hardware.py` uses real ones."""

import os
from unittest.mock import Mock, call

import tensorflow as tf

from raydist.engine.comm import group_setup
from raydist.messages import WorkerConfig


def test_a_worker_takes_its_own_gpus_with_memory_growth_and_nccl(monkeypatch):
    # TensorFlow is already running in this process, and would refuse the real settings.
    config, strategy = Mock(), Mock()
    config.list_physical_devices.side_effect = lambda kind: [
        f"{kind}:{each}" for each in os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    ]
    monkeypatch.setattr(os, "environ", {**os.environ, "CUDA_VISIBLE_DEVICES": "0,1,2,3"})
    monkeypatch.setattr(tf, "config", config)
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", strategy)
    monkeypatch.setattr(group_setup.tf_compat, "stop_broadcasting", Mock())
    monkeypatch.setattr(group_setup, "build_replicas", Mock())

    group_setup.join(WorkerConfig(1, ("127.0.0.1:1", "127.0.0.1:2"), 1, 2, "GPU", gpus=("2", "3")))

    growth = config.experimental.set_memory_growth
    assert growth.call_args_list == [call("GPU:2", True), call("GPU:3", True)]
    resolver, options = strategy.call_args.args
    assert (resolver.task_id, resolver.num_accelerators()) == (1, {"GPU": 2})
    assert options.implementation == tf.distribute.experimental.CommunicationImplementation.NCCL
