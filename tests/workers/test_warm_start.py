"""A fresh job starts from the weights of another, or of a file."""

import keras
import models
import numpy as np
import oracle
import pytest
import tensorflow as tf
from keras import layers
from linear import X, Y, linear, rows, with_step
from specs import counting, numbers

import raydist

CASE = models.Case(models.regressor)


def still(head=1, hidden="dense"):
    model = keras.Sequential(
        [keras.Input((6,)), layers.Dense(8, name=hidden), layers.Dense(head, name="head")]
    )
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


def write_source(kind, make_trainer, folder):
    """Returns the source, and the weights in it."""
    folder.mkdir()
    if kind in ("model_dir", "checkpoint"):
        trainer = make_trainer(still, name="source/job", config=raydist.Config(seed=9))
        checkpoint = trainer.train(CASE.input(), steps=1).checkpoint
        return checkpoint if kind == "checkpoint" else folder / "job", list(
            trainer.variables().values()
        )
    model = oracle.build(
        lambda: still(hidden="dense_7" if kind.startswith("a.") else "dense"), seed=9
    )
    if kind == "tensorflow":
        return tf.train.Checkpoint(all=[each.value for each in model.weights]).save(
            folder / "ckpt"
        ), model.get_weights()
    (model.save if kind == "a.keras" else model.save_weights)(folder / kind)
    return folder / kind, model.get_weights()


@pytest.mark.parametrize(
    "kind", ["model_dir", "checkpoint", "a.keras", "a.weights.h5", "tensorflow"]
)
def test_warm_start_loads_what_fits_and_says_what_did_not(
    make_trainer, tmp_path, warnings_logged, kind
):
    source, weights = write_source(kind, make_trainer, tmp_path / "source")
    trainer = make_trainer(lambda: still(head=2), 2 if kind == "a.keras" else 0, warm_start=source)
    assert trainer.train(CASE.input(), steps=1).step == 1
    assert not np.array_equal(weights[0], oracle.build(still).get_weights()[0])
    oracle.assert_weights(list(trainer.variables().values())[:2], weights[:2], atol=0)
    assert "sequential/head/kernel ((8, 1) there, (8, 2) here)" in warnings_logged()[0]


def test_an_estimators_folder_is_no_model_dir_but_a_warm_start(make_trainer, tmp_path):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.get_variable(
            "dnn/hiddenlayer_0/kernel", initializer=np.full((6, 8), 3, "float32")
        )
        session.run(tf.compat.v1.global_variables_initializer())
        tf.compat.v1.train.Saver().save(session, str(tmp_path / "before/model.ckpt"), 100)
    folder = (tmp_path / "before").rename(tmp_path / "estimator")
    with pytest.raises(raydist.CheckpointError, match=r"Estimator.*warm_start"):
        make_trainer(still, name="estimator").train(CASE.input(), steps=1)
    with pytest.raises(raydist.CheckpointError, match=r"matches nothing.*dnn/hiddenlayer_0/kernel"):
        make_trainer(still, warm_start=folder).train(CASE.input(), steps=1)
    start = raydist.WarmStart(
        folder,
        include="dense/kernel",
        rename={"sequential/dense/kernel": "dnn/hiddenlayer_0/kernel"},
    )
    trainer = make_trainer(still, warm_start=start)
    trainer.train(CASE.input(), steps=1)
    assert (trainer.variables()["sequential/dense/kernel"] == 3).all()


def test_a_warm_start_loads_state_and_only_into_a_fresh_job(make_trainer, tmp_path):
    make_trainer(counting, name="first").train(numbers(7), epochs=1)
    for epochs in (1, 2):
        trainer = make_trainer(counting, 2, warm_start=tmp_path / "first")
        assert trainer.train(numbers(7), epochs=epochs).step == 2 * epochs
        assert trainer.variables()["rows"] == 2**60 + 7 + 7 * epochs


START = [np.full((3, 1), 0.5, "float32") * [[1], [2], [3]], np.full(1, 0.25, "float32")]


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
