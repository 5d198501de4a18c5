"""What the lazy Dataset of predictions takes, and how it fails."""

import numpy as np
import pytest
import tensorflow as tf
from models import keras
from shared_workers import scaling_of
from test_evaluate_and_predict import X, Y, classifier

import raydist


def unusual_spec():
    table = raydist.layers.ShardedEmbedding(3, 2)
    model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(1)])
    model.compile("sgd", "mse")

    def predict_step(batch):
        ids = batch.features["id"]
        return {
            "score": model(ids)[:, 0],
            "upto": tf.ragged.range(ids),
            "step": tf.fill([ids.shape[0]], batch.step),
        }

    return raydist.ModelSpec(model, predict_step=predict_step)


@pytest.mark.parametrize("eager", [False, True])
def test_a_predict_step_may_need_its_rows_and_return_lists(make_trainer, eager):
    rows = raydist.Input({"id": Y, "y": X[:, 0]}, label="y", batch_size=8)
    with make_trainer(unusual_spec, 2, config=raydist.Config(eager=eager)) as trainer:
        trainer.train(rows, steps=2)
        found = trainer.predict(rows).take_all()
        expected = trainer.load_model()(Y)[:, 0]
        assert trainer.train(rows, steps=1).step == 3
    np.testing.assert_allclose([row["score"] for row in found], expected, atol=1e-6)
    assert [list(row["upto"]) for row in found] == [list(range(each)) for each in Y]
    assert {row["step"] for row in found} == {2}


def test_a_bad_row_is_named_and_an_unknown_column_is_refused_at_once(make_trainer):
    model, scaling = classifier(), scaling_of(2)
    with pytest.raises(raydist.InputError, match="nothing"):
        raydist.predict(model, raydist.Input({"x": X}, batch_size=8), keep="nothing")
    lists = [list(row) for row in X[:30]] + [[1.0] * 6]
    rows = raydist.Input({"x": lists}, batch_size=8)
    with pytest.raises(Exception, match=r"(?s)InputError.*'x'.*row 30"):
        raydist.predict(model, rows, scaling=scaling).take_all()
