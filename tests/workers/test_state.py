"""The state is what was trained: optimizers, exports, replicas that drift, the caller's globals."""

import subprocess
import sys

import keras
import models
import numpy as np
import oracle
import probes
import pytest
import tensorflow as tf

import raydist

X = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
Y = X[:, :1] * X[:, 1:2]
START = [np.full((3, 1), 0.5, "float32") * [[1], [2], [3]], np.full(1, 0.25, "float32")]


def rows():
    return raydist.Input({"x": X, "y": Y}, label="y", batch_size=8)


def linear(optimizer):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


def with_step(model, **options):
    def train_step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(batch.inputs) - batch.labels) ** 2) / batch.global_size
        weights = model.trainable_weights
        raydist.apply_gradients(model.optimizer, tape.gradient(loss, weights), weights)
        return loss

    return raydist.ModelSpec(model, train_step=train_step, **options)


def schedule_free():
    return linear(keras.optimizers.ScheduleFreeAdamW(0.05))


@pytest.mark.parametrize(
    ("start", "make", "workers"),
    [
        ("model_fn", with_step, 0),
        ("warm_start", with_step, 2),
        ("warm_start", raydist.ModelSpec, 0),
        ("init_fn", raydist.ModelSpec, 2),
    ],
)
def test_an_optimizer_starts_from_the_weights_that_training_does(
    make_trainer, tmp_path, start, make, workers
):
    def model_fn():
        model = schedule_free()
        if start == "model_fn":
            model.set_weights(START)
        init_fn = (lambda: model.set_weights(START)) if start == "init_fn" else None
        return make(model, scaffold=raydist.Scaffold(init_fn=init_fn))

    reference = oracle.build(schedule_free)
    reference.set_weights(START)
    reference.save(source := tmp_path / "start.keras")
    # Left to a compiled `fit`, the build's assignments are lost, and the weights fall to zero.
    reference.optimizer.build(reference.trainable_weights)
    reference.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    trainer = make_trainer(model_fn, workers, warm_start=source if start == "warm_start" else None)
    trainer.train(rows(), epochs=1)
    oracle.assert_weights(trainer.variables(), reference.get_weights())


@pytest.mark.parametrize("make", [lambda model: model, with_step])
def test_keras_trains_on_from_an_export_as_the_job_would(make_trainer, tmp_path, make):
    trainer = make_trainer(lambda: make(linear(keras.optimizers.Adam(0.05))))
    slower = raydist.hooks.Every(lambda context: context.set("learning_rate", 0.01), every_steps=4)
    trainer.train(rows(), epochs=1, hooks=[slower])
    trainer.export(tmp_path / "a.keras")
    model = keras.saving.load_model(tmp_path / "a.keras")
    assert int(model.optimizer.iterations) == 4
    model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    trainer.train(rows(), epochs=2)
    oracle.assert_weights(trainer.variables(), model.get_weights())


def test_an_export_that_cannot_hold_the_optimizer_says_so(make_trainer, tmp_path, warnings_logged):
    trainer = make_trainer(lambda: raydist.ModelSpec(linear("sgd"), optimizer=models.sgd()))
    trainer.train(rows(), steps=1)
    trainer.export(tmp_path / "a.keras")
    assert [each for each in warnings_logged() if "gets a fresh optimizer" in each]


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


def test_no_call_changes_the_callers_global_state(tmp_path):
    code = """if True:
    import logging, os, random, signal, sys, warnings
    import keras, numpy as np, ray.data, tensorflow as tf
    from keras.src.backend.common import global_state
    from keras.src.random import seed_generator
    from keras.src.utils import rng_utils
    from tensorflow.python.eager import context
    from tensorflow.python.framework import config
    import raydist, raydist.engine, test_state as own

    def state():
        return {
            "python": random.getstate(),
            "numpy": repr(np.random.get_state()[1:]),
            "tensorflow": (context.global_seed(), context.context()._rng.getstate()),
            "keras": (rng_utils.get_random_seed(), seed_generator.global_seed_generator()),
            "names": dict(global_state.get_global_attribute("object_name_uids") or {}),
            "determinism": config.is_op_determinism_enabled(),
            "environment": {k: v for k, v in os.environ.items() if k.startswith("RAY_")},
            "logging": list(logging.getLogger().handlers),
            "order": ray.data.DataContext.get_current().execution_options.preserve_order,
            "interrupt": signal.getsignal(signal.SIGINT),
        }

    keras.utils.set_random_seed(123)
    seed_generator.global_seed_generator()
    os.chdir(sys.argv[1])
    trainer = raydist.Trainer(
        lambda: own.linear("adam"), "job", config=raydist.Config(seed=1, deterministic=True)
    )
    pipeline = raydist.Input(lambda: tf.data.Dataset.from_tensor_slices((own.X, own.Y)).shuffle(9).batch(8))
    hooks = [raydist.hooks.KerasCallbacks([keras.callbacks.TerminateOnNaN()])]
    calls = {
        "train": lambda: trainer.train(own.rows(), epochs=1, hooks=hooks),
        "input_fn": lambda: trainer.train(pipeline, epochs=3),
        "evaluate": lambda: trainer.evaluate(own.rows(), name="test"),
        "to_tf": pipeline.to_tf,
        "load_model": trainer.load_model,
        "keras": lambda: trainer.export("a.keras"),
        "saved_model": lambda: trainer.export("a"),
        "predict": lambda: trainer.predict(own.rows()),
    }
    for name, call in calls.items():
        before = state()
        call()
        changed = [key for key, value in state().items() if value != before[key]]
        if changed:
            print("CHANGED", name, changed)
    print("done")
    """
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["done"], done.stderr[-3000:]
    assert "CHANGED" not in done.stdout, done.stdout
