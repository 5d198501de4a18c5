"""`fit` of a Keras 2 model through a real kill."""

import functools
import os
import signal

import pytest
import unchanged
from faults import Faults
from fit_parts import X, Y
from shared_workers import scaling_of

import raydist
from raydist.driver import idle_workers


def kill(context):
    os.kill(context.workers[-1].pid, signal.SIGKILL)


@pytest.mark.slow
def test_a_keras_2_model_ends_as_in_keras_2_through_a_kill(leaves_nothing):
    import tf_keras

    def outcome(fit):
        tf_keras.utils.set_random_seed(3)
        layers = tf_keras.layers
        hidden = layers.Dense(4, "tanh"), layers.Dropout(0.3, seed=5), layers.BatchNormalization()
        model = tf_keras.Sequential([*hidden, layers.Dense(1)])
        model.compile("adam", "mse", ["mae"])
        lower = tf_keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=10, factor=0.5)
        history = fit(model, X, Y, 8, 3, 0, [lower], validation_data=(X, Y))
        slots = [each.numpy() for each in model.optimizer.variables]
        return model.get_weights(), slots, list(history.history), history.history

    faults = Faults({8: kill})
    try:
        ours = outcome(functools.partial(raydist.fit, scaling=scaling_of(2), hooks=[faults]))
    finally:
        idle_workers.close()
    assert not faults.by_step
    unchanged.assert_same(ours, outcome(tf_keras.Model.fit))
