"""Class weights for each position, and lists of labels for several outputs."""

import keras
import numpy as np
import oracle
import pyarrow as pa
import pytest
from keras import layers

import raydist

RNG = np.random.default_rng(0)
WEIGHTS, BY_CLASS = {0: 0.25, 2: 3.0}, np.array([0.25, 1.0, 3.0], "float32")
IMAGES, MASKS = RNG.normal(size=(7, 3, 3, 2)).astype("float32"), RNG.integers(3, size=(7, 3, 3))
SPARSE = "sparse_categorical_crossentropy"
TABLE = {
    "x": RNG.normal(size=(7, 2)).astype("float32"),
    "kind": RNG.integers(3, size=7),
    "size": RNG.normal(size=7).astype("float32"),
    "w": RNG.uniform(size=7).astype("float32"),
}


def assert_as_keras(make_trainer, model_fn, columns, y, weights, **options):
    reference, trainer = oracle.build(model_fn), make_trainer(model_fn)
    x = np.asarray(options.pop("x", columns["x"]))
    reference.fit(x, y, sample_weight=weights, batch_size=4, shuffle=False, verbose=0)
    trainer.train(raydist.Input(columns, features="x", batch_size=4, **options), epochs=1)
    oracle.assert_weights(trainer.variables(), reference.get_weights())


def tagger(shape, units, loss):
    def model_fn():
        activation = "softmax" if units > 1 else "sigmoid"
        model = keras.Sequential([keras.Input(shape), layers.Dense(units, activation)])
        model.compile("sgd", loss)
        return model

    return model_fn


@pytest.mark.parametrize(
    ("classes", "encode", "units", "loss"),
    [
        (MASKS, lambda ids: np.eye(3, dtype="uint8")[ids], 3, "categorical_crossentropy"),
        (MASKS, lambda ids: ids[..., None], 3, SPARSE),
        (MASKS, lambda ids: ids, 3, SPARSE),
        (MASKS % 2, lambda ids: ids, 1, "binary_crossentropy"),
    ],
    ids=["one_hot", "last_axis", "indices", "binary"],
)
def test_each_pixel_has_the_weight_of_its_class(make_trainer, classes, encode, units, loss):
    columns = {"x": IMAGES, "y": encode(classes), "w": TABLE["w"]}
    weights = BY_CLASS[classes] * TABLE["w"][:, None, None]
    model_fn, options = tagger((3, 3, 2), units, loss), {"weight": "w", "class_weight": WEIGHTS}
    y = columns["y"] if units > 1 else classes[..., None]
    assert_as_keras(make_trainer, model_fn, columns, y, weights, label="y", **options)


def test_each_position_of_a_sequence_has_it_and_padding_has_none(make_trainer):
    is_real = np.arange(3) < np.array([3, 1, 2, 3, 2, 3, 1])[:, None]
    x, y = IMAGES[:, 0] * is_real[..., None], MASKS[:, 0] * is_real
    lists = {
        name: [row[real].tolist() for row, real in zip(values, is_real, strict=True)]
        for name, values in {"x": x, "y": y}.items()
    }
    model_fn, options = tagger((None, 2), 3, SPARSE), {"x": x, "class_weight": WEIGHTS}
    weights = BY_CLASS[y] * is_real
    assert_as_keras(make_trainer, model_fn, pa.table(lists), y, weights, label="y", **options)


class Heads(keras.Model):
    def __init__(self):
        super().__init__()
        self.heads = [layers.Dense(3, "softmax"), layers.Dense(1)]

    def call(self, x):
        return tuple(head(x) for head in self.heads)


class Stacked(keras.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return keras.ops.mean((y_pred[0][:, :2] + y_pred[1] - y) ** 2)


def two_heads(loss, names=("second", "first"), kind=keras.Model, pack=list, units=3):
    def model_fn():
        x = keras.Input((2,))
        outputs = (
            layers.Dense(units, "softmax", name=names[0])(x),
            layers.Dense(1, name=names[1])(x),
        )
        model = kind(x, pack(outputs))
        model.compile("sgd", loss)
        return model

    return model_fn


def subclassed():
    model = Heads()
    model.compile("sgd", [SPARSE, "mae"])
    return model


@pytest.mark.parametrize(
    "model_fn", [two_heads({"first": "mae", "second": SPARSE}), subclassed], ids=["named", "own"]
)
def test_a_list_of_labels_goes_to_the_outputs_in_order(make_trainer, model_fn):
    y, weights = (TABLE["kind"], TABLE["size"]), (TABLE["w"],) * 2
    assert_as_keras(make_trainer, model_fn, TABLE, y, weights, label=["kind", "size"], weight="w")


@pytest.mark.parametrize(
    "model_fn",
    [two_heads("mse", kind=Stacked), two_heads(["mse", None], units=2)],
    ids=["compute_loss", "one_loss"],
)
def test_a_model_that_takes_one_label_gets_the_columns_side_by_side(make_trainer, model_fn):
    y = np.stack([TABLE["w"], TABLE["size"]], 1)
    assert_as_keras(make_trainer, model_fn, TABLE, y, None, label=["w", "size"])


@pytest.mark.parametrize(
    ("model_fn", "options", "message"),
    [
        (two_heads("mse"), {"label": ["kind", "size", "w"]}, "3 columns for 2 outputs"),
        (
            two_heads("mse", ("size", "kind")),
            {},
            "another position.*'size': 'size', 'kind': 'kind'",
        ),
        (two_heads("mse", pack=lambda two: dict(zip("ba", two, strict=True))), {}, "no positions"),
        (two_heads("mse"), {"class_weight": WEIGHTS}, "which output"),
    ],
)
def test_an_ambiguous_list_is_refused(make_trainer, model_fn, options, message):
    data = raydist.Input(TABLE, features="x", batch_size=4, **{"label": ["kind", "size"]} | options)
    with pytest.raises(raydist.InputError, match=message) as raised:
        make_trainer(model_fn).train(data, steps=1)
    assert "label={'" in str(raised.value)
