"""Lists, classes and ids on their way into a model, in this process."""

import keras
import models
import numpy as np
import probes
import pyarrow as pa
import pytest
import tensorflow as tf
from keras import layers
from reading import read, saved

import raydist


def test_tensor_columns_keep_their_shape(tmp_path):
    from ray.data.extensions import ArrowTensorArray

    cube = np.arange(12).reshape(2, 2, 3)
    table = pa.table(
        {
            "rays": ArrowTensorArray.from_numpy(cube),
            "arrows": pa.FixedShapeTensorArray.from_numpy_ndarray(cube),
        }
    )
    assert read(saved(tmp_path, {"a.parquet": table})) == dict.fromkeys(
        ["rays", "arrows"], cube.tolist()
    )


def test_to_tf_feeds_adapt(tmp_path):
    import keras

    saved(tmp_path, {"a.csv": "x,y,town\n1,10,b\n3,30,a\n8,20,b\n"})
    norm, lookup = keras.layers.Normalization(), keras.layers.StringLookup()
    norm.adapt(raydist.Input(tmp_path, features=["x", "y"], batch_size=2).to_tf())
    lookup.adapt(raydist.Input(tmp_path, features="town").to_tf())
    np.testing.assert_allclose(norm.mean, [[4, 20]])
    assert lookup.get_vocabulary() == ["[UNK]", "b", "a"]
    assert set(raydist.Input(tmp_path).to_tf().element_spec) == {"x", "y", "town"}


class Apply(layers.Layer):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn
        self.unused = self.add_weight(shape=(), initializer="zeros")

    def call(self, x):
        return tf.cast(tf.reshape(self.fn(x), [-1, 1]), tf.float32) + self.unused

    def compute_output_spec(self, x):
        return keras.KerasTensor((None, 1))


def loss_of(make_trainer, column, fn, *, workers=0, options=None, **spec):
    def model_fn():
        x = keras.Input(**spec)
        model = keras.Model(x, Apply(fn)(x))
        model.compile("sgd", probes.Total(reduction="sum"))
        return model

    columns = {"x": column, "y": np.zeros(len(column))}
    data = raydist.Input(columns, label="y", batch_size=len(column), **(options or {}))
    return make_trainer(model_fn, workers).train(data, steps=1).metrics["loss"]


def row_sums(x):
    return tf.reduce_sum(x, axis=1)


def test_a_fixed_input_is_padded_only_if_asked(make_trainer):
    with pytest.raises(raydist.InputError, match=r"column 'x', row 1: the list has 1 values.*pad="):
        loss_of(make_trainer, [[1, 2, 3], [4]], row_sums, shape=(3,))
    assert loss_of(make_trainer, [[1, 2], [4]], row_sums, options={"pad": 100}, shape=(3,)) == 307


def test_classes_are_stored_with_the_job(make_trainer):
    x = models.table(6)["x"]
    names = ["owl", "cat", "dog", "owl", "cat", "dog"]

    def rows(labels, **options):
        return raydist.Input(
            {"x": x[: len(labels)], "y": labels}, label="y", batch_size=3, **options
        )

    make_trainer(models.classifier).train(rows(names), epochs=1)
    trainer = make_trainer(models.classifier)
    # By themselves these two would be numbered 1 and 0.
    assert trainer.evaluate(rows(["owl", "dog"])) == trainer.evaluate(rows([2, 1]))
    with pytest.raises(raydist.InputError, match="row 1: the label 'ape' is not one of"):
        trainer.evaluate(rows(["owl", "ape"]))
    with pytest.raises(raydist.InputError, match="was trained with 'cat', 'dog', 'owl'"):
        trainer.evaluate(rows(names, classes=["owl", "cat", "dog"]))


def test_columns_side_by_side_keep_the_order_that_was_trained_on(make_trainer):
    columns = dict(zip("abcdefy", models.table(9)["tags"].T, strict=True))
    trainer = make_trainer(models.regressor)
    trainer.train(raydist.Input(columns, label="y", batch_size=3), epochs=1)
    scores = [
        trainer.evaluate(raydist.Input(each, label="y", batch_size=3))
        for each in (columns, dict(reversed(columns.items())))
    ]
    assert scores[0] == scores[1]
