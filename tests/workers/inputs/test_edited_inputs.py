"""Edits to a script whose rows are read by Ray's tasks, and whose model is built on workers."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from shared_workers import scaling_of

import raydist
from raydist.driver import executor
from raydist.fitting import earlier_calls
from raydist.runtime import connection

AT = np.arange(200)
TABLE = pd.DataFrame({"a": AT % 7, "b": AT % 5 / 4, "y": AT % 3})
LATE = TABLE.assign(y=np.where(AT == 190, 9, TABLE.y))


def model_fn(params):
    table = raydist.layers.ShardedEmbedding(7, 2)
    model = keras.Sequential([keras.Input((2,)), table, keras.layers.Flatten()])
    model.add(keras.layers.Dense(1))
    model.compile("sgd", lambda true, predicted: params["scale"] * (true - predicted) ** 2)
    return model


def rows(source):
    return raydist.Input(source, label="y", batch_size=50)


@pytest.mark.core
def test_a_job_from_workers_is_compared_without_them_unless_it_differs(
    make_trainer, tmp_path, monkeypatch, warnings_logged
):
    def script(table, scale=1, **limits):
        table.to_csv(tmp_path / "rows.csv", index=False)
        trainer = make_trainer(model_fn, 2, params={"scale": scale})
        return trainer.train(rows(tmp_path / "rows.csv"), **limits).step

    assert script(TABLE, max_steps=3) == 3
    with monkeypatch.context() as patch:
        patch.setattr(executor, "start_pool", None)
        assert script(TABLE, max_steps=3) == 3
    with pytest.raises(raydist.CheckpointError, match=r"other values; .*scale was 1 and is now 2"):
        script(LATE, scale=2, max_steps=3)
    assert warnings_logged() == []
    assert script(LATE, epochs=1) == 3 + 4
    assert ["starts again" in each for each in warnings_logged()] == [True]


def test_an_input_fn_of_the_workers_is_compared(make_trainer, warnings_logged):
    def script(table):
        def input_fn():
            arrays = table[["a", "b"]].to_numpy("f4"), table.y.to_numpy("f4")
            return tf.data.Dataset.from_tensor_slices(arrays).cache().shuffle(200).batch(50)

        trainer = make_trainer(model_fn, 2, params={"scale": 1})
        return trainer.train(raydist.Input(input_fn), epochs=2).step

    assert [script(TABLE), script(TABLE), warnings_logged()] == [8, 8, []]
    with pytest.raises(raydist.CheckpointError, match="other values"):
        script(LATE)


def test_a_ray_dataset_is_compared_unless_it_is_random(make_trainer, warnings_logged):
    import ray.data

    def script(dataset):
        return make_trainer(model_fn, params={"scale": 1}).train(rows(dataset), epochs=1).step

    def jitter(batch):
        return {**batch, "y": np.random.default_rng().normal(size=len(batch["y"]))}

    connection.connect()
    assert [script(ray.data.from_pandas(TABLE)) for _ in range(2)] == [4, 4]
    with pytest.raises(raydist.CheckpointError, match="other values"):
        script(ray.data.from_pandas(LATE))
    assert warnings_logged() == []
    assert script(ray.data.from_pandas(TABLE).map_batches(jitter)) == 4
    assert ["other rows in each run" in each for each in warnings_logged()] == [True]


class Halving(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.optimizer.learning_rate = self.model.optimizer.learning_rate / 2


def test_fit_on_workers_takes_an_edited_rate_and_keeps_a_callbacks(
    make_trainer, tmp_path, monkeypatch
):
    class Scaled(keras.Sequential):
        def fit(self, x, y, **options):
            return super().fit(x / 7, y, **options)

        def evaluate(self, x, y, **options):
            return {
                "rate": float(self.optimizer.learning_rate),
                **super().evaluate(x, y, **options),
            }

    def rates(rate, epochs):
        monkeypatch.setattr(earlier_calls, "_finished", {})
        model, data = Scaled([keras.layers.Dense(1)]), (TABLE[["a"]].to_numpy(), AT % 3)
        model.compile(keras.optimizers.SGD(rate), "mse")
        options = {"model_dir": tmp_path, "scaling": scaling_of(2), "callbacks": [Halving()]}
        found = raydist.fit(model, *data, epochs=epochs, validation_data=data, verbose=0, **options)
        assert found.history["val_loss"][-1] == pytest.approx(keras.Model.evaluate(model, *data))
        return found.history["val_rate"]

    assert rates(0.5, 1) == [0.5]
    assert rates(0.5, 2) == [0.5, 0.25]
    assert rates(1.0, 3) == [0.5, 0.25, 1.0]
