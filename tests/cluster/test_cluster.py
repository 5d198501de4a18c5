"""Errors from workers, placement, and what is left behind. These start workers of their own."""

import os

import keras
import models
import psutil
import pytest
import ray
import tensorflow as tf
from processes import eventually, is_gone
from ray.train import ScalingConfig

import raydist
from raydist.runtime import connection

CASE = models.Case(models.regressor)


def own_trainer(model_fn, folder, **scaling):
    return raydist.Trainer(model_fn, folder, scaling=ScalingConfig(**{"num_workers": 2, **scaling}))


class Pids(raydist.Hook):
    def begin(self, context):
        self.pids = [worker.pid for worker in context.workers]


class TooShallow(Exception):
    def __init__(self, depth):
        super().__init__(depth)
        self.depth = depth


def test_an_error_in_model_fn_reaches_the_caller_and_is_not_retried(tmp_path, leaves_nothing):
    def failing_model_fn():
        rank = tf.distribute.get_strategy().cluster_resolver.task_id
        with (tmp_path / f"calls-{rank}").open("a") as calls:
            calls.write("x")
        if rank == 1:
            raise TooShallow(3)
        return models.regressor()  # The chief now waits for its peer.

    trainer = own_trainer(failing_model_fn, tmp_path / "job")
    with trainer, pytest.raises(TooShallow) as caught:
        trainer.train(CASE.input(), steps=1)
    assert isinstance(caught.value, raydist.WorkerError)
    assert (caught.value.rank, caught.value.depth) == (1, 3)
    assert "worker 1 raised TooShallow" in str(caught.value)
    assert "in failing_model_fn\n    raise TooShallow(3)" in str(caught.value)
    assert (tmp_path / "calls-1").read_text() == "x"


class Picky(keras.layers.Layer):
    def call(self, x):
        # Only the worker that has the row fails, which a condition on the whole batch wouldn't do.
        return x + tf.gather([0.0], tf.cast(x > 50, tf.int32))


def processes_that_have_run_tasks():
    def start_tensorflow():
        tf.zeros(1)
        return os.getpid()

    connection.connect()
    used = ray.get([ray.remote(num_cpus=0)(lambda: os.getpid()).remote() for _ in range(3)])
    return {*used, ray.get(ray.remote(num_cpus=0)(start_tensorflow).remote())}


def test_workers_live_until_one_is_killed_or_raises_an_error(tmp_path, leaves_nothing):
    """Killed ones are replaced. An error names the worker that raised it, not the one that waits."""
    first, second, third = Pids(), Pids(), Pids()
    # A process in which TensorFlow has started could join no group.
    used = processes_that_have_run_tasks()
    with own_trainer(lambda: models.regressor(hidden=lambda: [Picky()]), tmp_path) as trainer:
        trainer.train(CASE.input(), steps=2, hooks=[first])
        trainer.evaluate(CASE.input())
        trainer.train(CASE.input(), steps=1, hooks=[second])
        psutil.Process(second.pids[1]).kill()
        assert trainer.train(CASE.input(), steps=1, hooks=[third]).step == 4
        assert first.pids == second.pids != third.pids
        assert used.isdisjoint(first.pids + third.pids)

        columns = models.table(60)
        columns["x"][35] = 99
        data = raydist.Input(columns, features="x", label="value", batch_size=12)
        with pytest.raises(
            raydist.WorkerError, match=r"(?s)worker 1 raised.*picky.*is not in \[0, 1\)"
        ) as caught:
            trainer.train(data, epochs=2)
        assert caught.value.rank == 1
        eventually(lambda: all(map(is_gone, third.pids)))


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"resources_per_worker": {"CPU": 4096}}, r"2 workers with 4096 CPU each.*\n.*: \d+ CPU"),
        ({"resources_per_worker": {"laser": 1}}, r"1 laser each.*\n.*0 laser"),
        ({"placement_strategy": "STRICT_SPREAD"}, "STRICT_SPREAD"),
        ({"label_selector": {"zone": "moon"}}, r"'zone': 'moon'.*\n.*zone=None"),
    ],
)
@pytest.mark.core
def test_a_request_that_can_never_fit_says_what_there_is(
    tmp_path, leaves_nothing, scaling, message
):
    with pytest.raises(raydist.ClusterError, match=message):
        own_trainer(models.regressor, tmp_path, **scaling).train(CASE.input(), steps=1)
