"""Replicas that drift apart are named, and what they hold is never saved."""

import keras
import numpy as np
import oracle
import probes
import pytest
import tensorflow as tf
from linear import X, Y, linear, rows

import raydist


def drifting(mark, slot, change, *, once):
    """At step 3, the last worker's copy of one variable changes behind raydist's back."""
    model = linear(keras.optimizers.Adam(0.05))

    class Fault(raydist.Hook):
        every_steps = 3

        def after_run(self, context):
            is_last = model.distribute_strategy.cluster_resolver.task_id == len(context.workers) - 1
            if is_last and context.step == 3 and not (once and mark.exists()):
                mark.touch()
                variable = model.optimizer.variables[2] if slot else model.weights[0]
                copy = variable._value.values[0]
                copy.assign(change(copy.numpy()))

    return raydist.ModelSpec(model, hooks=[Fault()])


def unbroken():
    model = oracle.build(lambda: linear(keras.optimizers.Adam(0.05)))
    model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    return model.get_weights()


@pytest.mark.parametrize(("slot", "name"), [(False, "kernel'"), (True, "kernel_momentum'")])
def test_a_replica_that_drifts_is_named_and_its_steps_are_taken_again(
    make_trainer, tmp_path, warnings_logged, slot, name
):
    trainer = make_trainer(
        lambda: drifting(tmp_path / "mark", slot, lambda value: value + 0.01, once=True),
        3,
        checkpoints=raydist.Checkpoints(every_steps=1),
    )
    trainer.train(rows(), epochs=1)
    (warning,) = warnings_logged()
    assert warning.startswith("worker 2 ")
    assert name in warning
    oracle.assert_weights(trainer.variables(), unbroken())


@pytest.mark.parametrize(("at", "name"), [(0, "kernel'"), (4, "moving_mean'")])
def test_a_frozen_layer_that_drifts_is_never_saved(make_trainer, at, name):
    def model_fn():
        layers = [keras.layers.Dense(3, trainable=False), keras.layers.BatchNormalization()]
        model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
        layers[1].trainable = False
        model.compile("sgd", "mse")

        class Fault(raydist.Hook):
            def after_run(self, context):
                if model.distribute_strategy.cluster_resolver.task_id:
                    model.weights[at]._value.values[0].assign_add(tf.ones(model.weights[at].shape))

        return raydist.ModelSpec(model, hooks=[Fault()])

    trainer = make_trainer(model_fn, 2, recovery=raydist.Recovery(max_failures=0))
    with pytest.raises(raydist.WorkerError, match=rf"worker 1 .*another value of '.*{name}"):
        trainer.train(rows(), epochs=1)


def test_a_state_that_keeps_drifting_is_never_saved(make_trainer, tmp_path):
    trainer = make_trainer(
        lambda: drifting(tmp_path / "mark", False, lambda value: value * np.nan, once=False),
        2,
        checkpoints=raydist.Checkpoints(every_steps=1),
        recovery=raydist.Recovery(max_failures=1),
    )
    with pytest.raises(raydist.WorkerError, match=r"worker 1 .*another value of '.*kernel'"):
        trainer.train(rows(), epochs=1)
    assert trainer.evaluate(rows())["step"] == 2


@pytest.mark.core
def test_differences_of_rounding_are_evened_out(make_trainer, tmp_path, warnings_logged):
    trainer = make_trainer(
        lambda: drifting(
            tmp_path / "mark", False, lambda value: np.nextafter(value, 9), once=False
        ),
        2,
        checkpoints=raydist.Checkpoints(every_steps=1),
    )
    trainer.train(rows(), epochs=1)
    (warning,) = warnings_logged()
    assert "no more than rounding" in warning
    first, second = probes.checksums_by_worker(trainer)
    assert first == second
