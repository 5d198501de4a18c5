"""`evaluate`, `predict` and `function` through real kills, and workers through users' mistakes."""

import os
import signal

import numpy as np
import pytest
import tensorflow as tf
from models import keras
from shared_workers import scaling_of
from test_evaluate_and_predict import Recorder, X, Y, assert_same, classifier

import raydist
from raydist.driver import executor, idle_workers


def worker_pids():
    (own,) = (each for each in list(executor._all) if each.request and each.has_workers)
    return [worker.pid for worker in own.group.workers]


def kill():
    os.kill(worker_pids()[-1], signal.SIGKILL)


def noisy_loop(scaling, before_fourth=lambda: None):
    keras.utils.set_random_seed(0)
    model, optimizer = classifier(keras.layers.Dropout(0.3)), keras.optimizers.Adam()

    @raydist.function(scaling=scaling)
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x + tf.random.normal(x.shape), training=True) ** 2)
        optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        return loss

    losses = []
    for at in range(5):
        optimizer.learning_rate = 0.1 / (1 + at)
        if at == 3:
            before_fourth()
        losses.append(float(step(X[8 * at : 8 * at + 8])))
    return losses, [each.tolist() for each in model.get_weights()]


def test_a_kill_changes_nothing_and_a_mistake_costs_no_worker(leaves_nothing):
    scaling = scaling_of(2)

    def strike(batch, logs):
        if batch == 2:
            kill()

    try:
        ours, theirs = Recorder("test"), Recorder("test")
        killer = keras.callbacks.LambdaCallback(on_test_batch_end=strike)
        found = raydist.evaluate(classifier(), X, Y, 8, callbacks=[ours, killer], scaling=scaling)
        assert_same(found, classifier().evaluate(X, Y, 8, callbacks=[theirs]))
        assert [each[:-1] for each in ours.events] == [each[:-1] for each in theirs.events]

        pids = worker_pids()
        mistake = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            raydist.fit(classifier(), X, Y, callbacks=[mistake], scaling=scaling)
        with pytest.raises(raydist.WorkerError, match="outside the valid range"):
            raydist.evaluate(classifier(), X, Y + 5, scaling=scaling)
        unbroken = noisy_loop(scaling)
        assert worker_pids() == pids
        assert noisy_loop(scaling, kill) == unbroken

        model, x = classifier(), np.tile(X, (40, 1))
        rows = raydist.Input({"x": x}, batch_size=1)
        batches = iter(raydist.predict(model, rows, scaling=scaling).iter_batches(batch_size=None))
        found = [next(batches)]
        pids = worker_pids()
        kill()
        found = np.concatenate([each["prediction"] for each in [*found, *batches]])
        np.testing.assert_allclose(found, model.predict(x, 512), atol=1e-6)
        assert worker_pids() != pids
    finally:
        idle_workers.close()
