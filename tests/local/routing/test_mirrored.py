"""A model that was built under `MirroredStrategy` is taken as the one-process model that it is."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import unchanged
from fit_parts import X, Y

import raydist
from raydist.engine.comm import copies

OPTIONS = {"batch_size": 8, "epochs": 2, "shuffle": False, "verbose": 0}


def two_replicas():
    """TensorFlow places the copies for a missing device on the real one. Collectives would hang."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())


class Counting(keras.layers.Layer):
    """Holds a variable that Keras knows nothing of."""

    def __init__(self):
        super().__init__()
        self.calls = tf.Variable(0.0, trainable=False, aggregation=tf.VariableAggregation.MEAN)

    def call(self, x, training=False):
        if training:
            self.calls.assign_add(1.0)
        return x * (1 + self.calls / 100)

    def compute_output_shape(self, shape):
        return shape


def network(strategy=None, *, is_built=True):
    layers = keras.layers
    keras.utils.set_random_seed(0)
    with strategy.scope() if strategy else contextlib.nullcontext():
        hidden = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3), Counting()]
        model = keras.Sequential([*[keras.Input((3,))] * is_built, *hidden, layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.05, 0.9, weight_decay=0.01), "mse", metrics=["mae"])
    return model


def program(model, fit, evaluate, predict):
    history = fit(model, X, Y, validation_data=(X, Y), **OPTIONS)
    metrics = model.get_metrics_result()
    observed = [metrics, evaluate(model, X, Y, verbose=0), predict(model, X, verbose=0)]
    return unchanged.outcome_of(model, history, [*observed, model.layers[3].calls.numpy()])


def in_keras(model):
    return program(model, keras.Model.fit, keras.Model.evaluate, keras.Model.predict)


def assert_mirrored(model):
    for variable in [*model.weights, *model.optimizer.variables, model.layers[3].calls]:
        first, second = copies.local_copies(variable)
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("is_built", "in_scope"),
    [
        pytest.param(True, False, marks=pytest.mark.core),
        pytest.param(False, True, marks=pytest.mark.slow),
    ],
)
def test_it_ends_as_in_one_process_and_keras_goes_on_with_it(is_built, in_scope):
    strategy = two_replicas()
    plain = network(is_built=is_built)
    expected = in_keras(plain)
    model = network(strategy, is_built=is_built)
    with strategy.scope() if in_scope else contextlib.nullcontext():
        found = program(model, raydist.fit, raydist.evaluate, raydist.predict)
        assert tf.distribute.has_strategy() == in_scope
    unchanged.assert_same(found, expected)
    assert model.distribute_strategy is strategy
    assert_mirrored(model)

    # Keras takes the same next step as with a model that it has mirrored itself.
    twin = network(strategy)
    twin.fit(X[:8], Y[:8], verbose=0)
    for own, other in (twin, model), (twin.optimizer, model.optimizer):
        for variable, source in zip(own.variables, other.variables, strict=True):
            variable.assign(source.numpy())
    twin.layers[3].calls.assign(model.layers[3].calls.numpy())
    ends = [
        unchanged.outcome_of(each, each.fit(X[:16], Y[:16], **OPTIONS)) for each in (model, twin)
    ]
    unchanged.assert_same(*ends)


@pytest.mark.slow
def test_a_small_fit_under_distribute_is_that_of_one_process_too():
    expected = in_keras(network())
    with raydist.distribute(None):
        unchanged.assert_same(in_keras(network(two_replicas())), expected)


@pytest.mark.slow
def test_a_distributed_dataset_gives_its_global_batches(tmp_path):
    strategy = two_replicas()
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    plain = network()
    expected = unchanged.outcome_of(plain, plain.fit(batches, epochs=2, verbose=0))
    model = network(strategy)
    spread = strategy.experimental_distribute_dataset(batches)
    assert raydist.explain(model, spread).divided > 0.5
    history = raydist.fit(model, spread, epochs=2, verbose=0, model_dir=tmp_path)
    unchanged.assert_same(unchanged.outcome_of(model, history), expected)
    with pytest.raises(raydist.InputError, match="global batches"):
        raydist.fit(model, strategy.distribute_datasets_from_function(lambda _: batches))


@pytest.mark.slow
def test_an_exception_leaves_the_model_mirrored():
    model = network(two_replicas())
    before = model.get_weights()[0]
    fail = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        raydist.fit(model, X, Y, callbacks=[fail], **OPTIONS)
    assert not np.array_equal(model.get_weights()[0], before)
    assert_mirrored(model)
