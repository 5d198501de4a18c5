"""Uses Keras 2 as `tf.keras`, under a strategy with two devices, and compares with one device."""

import os
import sys

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf

import raydist

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
x, y = np.random.default_rng(0).normal(size=(2, 24, 3))
layers = tf.keras.layers


def network(optimizer):
    tf.keras.utils.set_random_seed(1)
    model = tf.keras.Sequential(
        [layers.Dense(4, "tanh", input_shape=[3]), layers.BatchNormalization()]
    )
    model.add(layers.Dense(3))
    model.compile(optimizer(), "mse", ["mae"])
    return model


def assert_close(ours, theirs):
    for pair in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(*pair, 1e-5, 1e-5)


strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
save = tf.keras.callbacks.ModelCheckpoint(f"{sys.argv[1]}/weights", save_weights_only=True)
for optimizer in tf.keras.optimizers.Adam, tf.keras.optimizers.legacy.Adam:
    plain = network(optimizer)
    expected = plain.fit(x, y, 8, 2, 0).history
    with strategy.scope():
        model = network(optimizer)
        history = raydist.fit(model, x, y, 8, 2, 0, [save]).history
    assert_close(history.values(), expected.values())
    assert_close(
        [each.result() for each in model.metrics], [each.result() for each in plain.metrics]
    )
    ours, theirs = ([*each.weights, *each.optimizer.variables()] for each in (model, plain))
    for copy in 0, 1:
        assert_close([each.values[copy] for each in ours], theirs)
    saved = network(optimizer)
    saved.load_weights(f"{sys.argv[1]}/weights").expect_partial()
    assert_close(saved.get_weights(), plain.get_weights())
    # The strategy can go on with the model.
    assert_close(model.evaluate(x, y, verbose=0), plain.evaluate(x, y, verbose=0))
    model.fit(x, y, 8, verbose=0)
    assert model.optimizer.iterations.numpy() == 9
print("the same")
