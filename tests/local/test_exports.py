"""What an export holds, and the exporters."""

import keras
import models
import numpy as np
import oracle
import pytest
import tensorflow as tf
from linear import X, Y, linear, rows, with_step
from specs import HOW, mirrored, numbers

import raydist
from raydist import hooks

CASE = models.Case(models.regressor)


def test_signatures_of_ones_own_and_one_that_updates_distributed_variables(make_trainer, tmp_path):
    def model_fn():
        total = mirrored(0.0, HOW.SUM)

        def step(batch):
            return {"loss": total.assign_add(tf.reduce_sum(batch.features["x"]))}

        return raydist.ModelSpec(train_step=step, predict_step=step, state={"total": total})

    def plus(spec):
        return tf.function(
            lambda x: {"sum": x + spec.state["total"]}, [tf.TensorSpec((), name="x")]
        )

    trainer = make_trainer(model_fn)
    trainer.train(numbers(), epochs=1)
    with pytest.raises(
        raydist.ModelError,
        match="'serving_default' can't be saved: it updates the distributed variables 'total'",
    ):
        trainer.export(tmp_path / "saved")
    trainer.export(tmp_path / "saved", signatures={"plus": plus})
    assert (
        tf.saved_model.load(tmp_path / "saved").signatures["plus"](x=tf.constant(1.0))["sum"] == 67
    )


@pytest.mark.slow
def test_exporters(make_trainer, tmp_path):
    x = CASE.columns()["x"]
    valid = raydist.Input({"x": x, "value": -CASE.columns()["value"]}, label="value", batch_size=30)
    for max_steps in (4, 7):
        exporters = [
            hooks.ExportLatest(tmp_path / "latest", keep=2),
            hooks.ExportBest(tmp_path / "best"),
            hooks.ExportFinal(tmp_path / "final.keras"),
        ]
        trainer = make_trainer(models.regressor)
        trainer.train_and_evaluate(
            CASE.input(),
            valid,
            every_steps=4,
            eval_steps=1,
            max_steps=max_steps + 2,
            exporters=exporters,
        )
    assert sorted(each.name for each in (tmp_path / "latest").iterdir()) == ["8", "9"]
    assert [each.name for each in (tmp_path / "best").iterdir()] == ["4"]
    expected = trainer.load_model()(x)
    loaded = tf.saved_model.load(tmp_path / "latest/9")
    np.testing.assert_allclose(loaded.serve(x), expected, atol=1e-6)
    np.testing.assert_allclose(
        keras.saving.load_model(tmp_path / "final.keras")(x), expected, atol=1e-6
    )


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
