"""Mistakes that only show on workers, and how they reach the caller."""

import functools

import keras
import models
import pytest
import tensorflow as tf

import raydist

CASE = models.Case(models.regressor)


@pytest.mark.core
def test_a_model_fn_that_cannot_be_pickled_is_explained(make_trainer):
    import threading

    lock = threading.Lock()
    with pytest.raises(raydist.ConfigError, match=r"can't be sent to workers, because of 'lock'"):
        make_trainer(lambda: lock and models.regressor(), 2).train(CASE.input(), steps=1)


def test_a_model_made_outside_model_fn_is_refused_on_workers(make_trainer):
    outside = keras.optimizers.SGD()
    with pytest.raises(raydist.ModelError, match="outside model_fn"):
        make_trainer(functools.partial(models.regressor, lambda: outside), 2).train(
            CASE.input(), steps=1
        )


@pytest.mark.group(1, 1)
def test_running_out_of_memory_suggests_accumulate(make_trainer):
    def greedy():
        def train_step(batch):
            return tf.reduce_sum(tf.random.stateless_normal([2**50 + batch.step], [0, 0]))

        return raydist.ModelSpec(train_step=train_step)

    with pytest.raises(raydist.WorkerError, match=r"worker 0 ran out of memory.*accumulate"):
        make_trainer(greedy, 1).train(CASE.input())
