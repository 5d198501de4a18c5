"""Protocol buffers and many system calls end at 2 GB."""

import models
import numpy as np
import pytest
import tensorflow as tf
from faults import Faults
from ray.train import ScalingConfig

import raydist

pytestmark = [pytest.mark.usefixtures("leaves_nothing"), pytest.mark.timeout(300)]


def test_a_model_over_2_gb_survives_a_kill_and_a_checkpoint(tmp_path):
    size = 2**29 + 2**20

    def huge():
        table = tf.Variable(tf.zeros(size))

        def train_step(batch):
            table.scatter_add(tf.IndexedSlices(tf.ones(1), (size - 1 - batch.step)[None]))

        return raydist.ModelSpec(train_step=train_step, state={"table": table})

    faults = Faults({2: lambda context: context.save()}, in_save=3)
    with raydist.Trainer(
        huge, tmp_path, scaling=ScalingConfig(), checkpoints=raydist.Checkpoints(keep=1)
    ) as trainer:
        trainer.train(models.Case(None).input(), max_steps=3, hooks=[faults], listeners=[faults])
    table = trainer.variables()["table"]
    assert faults.in_save is None
    assert (table.nbytes > 2**31, np.count_nonzero(table), list(table[-3:])) == (True, 3, [1, 1, 1])
