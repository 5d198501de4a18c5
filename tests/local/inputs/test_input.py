"""How columns reach a model, and bad input."""

import functools

import keras
import numpy as np
import pytest
from keras import layers
from tables import CASE, COLUMNS, arrow, parquet

import raydist
from raydist.driver import executor


def summing(*inputs, body=lambda x: x):
    """Predicts the sum of its inputs, weighted 1, 2, 3 and so on."""
    inputs = [make() for make in inputs]
    flat = layers.Concatenate()([layers.Flatten()(body(each)) for each in inputs])
    dense = layers.Dense(1, use_bias=False)
    model = keras.Model(inputs if len(inputs) > 1 else inputs[0], dense(flat))
    dense.set_weights([np.arange(1.0, flat.shape[1] + 1)[:, None]])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    return model


def takes(shape, **options):
    return functools.partial(keras.Input, shape, **options)


def lookup(x):
    return layers.StringLookup(vocabulary=["é", "b"])(x)


@pytest.mark.parametrize(
    ("inputs", "columns", "features", "total"),
    [
        ([takes((2,))], {"a": [1], "b": [10.0]}, None, 21),
        ([takes((2,))], {"a": [True], "b": [10]}, ["b", "a"], 12),
        ([takes((1,), name="b")], {"a": [1], "b": [10]}, None, 10),
        (
            [takes((1,), name="b"), takes((2,), name="a")],
            {"a": [[1, 2]], "b": [10], "c": ["x"]},
            None,
            18,
        ),
        ([takes((2, 2))], {"a": [[1, 0, 0, 1]]}, None, 5),
        ([takes((1, 2, 1))], {"a": [[[1, 2]]]}, None, 5),
        ([takes((2,), dtype="string")], {"a": ["é"], "b": ["b"]}, None, 5),
    ],
)
def test_columns_reach_inputs(make_trainer, inputs, columns, features, total):
    body = lookup if inputs[0].keywords.get("dtype") else lambda x: x
    data = raydist.Input({**columns, "y": [0]}, label="y", features=features, batch_size=1)
    trainer = make_trainer(functools.partial(summing, *inputs, body=body))
    assert trainer.train(data, steps=1).metrics["loss"] == total


@pytest.mark.parametrize(
    ("inputs", "columns", "options", "message"),
    [
        (
            [takes((3,))],
            {"a": [1], "b": [2]},
            {},
            r"'a, b': its rows have shape \(2,\).*takes \(3,\)",
        ),
        ([takes((3, 2))], {"a": np.ones((1, 2, 3))}, {}, r"shape \(2, 3\).*takes \(3, 2\)"),
        ([takes((1,))], {"a": ["x"]}, {}, "'a': it is string.*takes float32"),
        ([takes((3,))], {"a": [[1, 2]], "b": [3]}, {}, "go side by side"),
        (
            [takes((1,), name="age"), takes((1,), name="b")],
            {"agee": [1], "b": [2]},
            {},
            "Did you mean 'agee'",
        ),
        ([takes((1,))], {"a": [1]}, {"label": {"out": "y"}}, "label names the output 'out'"),
        ([takes((1,))], {"a": [1]}, {"label": None, "features": "a"}, "has no label"),
    ],
)
def test_columns_that_do_not_fit_the_model(make_trainer, inputs, columns, options, message):
    data = raydist.Input({**columns, "y": [0]}, **{"label": "y", "batch_size": 1, **options})
    with pytest.raises(raydist.InputError, match=message):
        make_trainer(functools.partial(summing, *inputs)).train(data, steps=1)


def truncated(folder):
    path = parquet(folder, arrow(COLUMNS)) / "part-1.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    return folder


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (lambda folder: folder, {}, "no file or folder at .*data"),
        (lambda folder: folder.mkdir() or folder, {}, "holds no data files"),
        (lambda folder: parquet(folder, arrow(COLUMNS).slice(0, 0)), {}, "has no rows"),
        (truncated, {}, r"Can't read .*part-1.parquet as Parquet"),
        (
            lambda folder: parquet(folder, arrow(COLUMNS)),
            {"label": "valeu"},
            "part-0.*Did you mean 'value'",
        ),
        (lambda _: {"x": [1, 2], "value": [1]}, {}, "'value': it has 1 rows, but 'x' has 2"),
        (lambda _: {"x": [1, np.nan], "value": [1, 2]}, {}, "column 'x', row 1: a value is NaN"),
        (lambda _: {"x": [1, None], "value": [1, 2]}, {}, "column 'x', row 1: a value is null"),
        (lambda _: {"x": [1, "a"], "value": [1, 2]}, {}, "not all numbers or all text"),
        (lambda _: {"value": [1]}, {}, "No column .* is left as a feature"),
        (lambda _: COLUMNS, {"batch_size": 61, "drop_remainder": True}, "leaves nothing"),
        (lambda _: np.ones(3), {}, "source must be"),
    ],
)
def test_bad_input_is_reported_before_any_worker_starts(
    make_trainer, tmp_path, monkeypatch, source, options, message
):
    monkeypatch.setattr(executor, "start_pool", lambda *_: pytest.fail("workers were started"))
    data = raydist.Input(
        source(tmp_path / "data"), **{"label": "value", "batch_size": 12, **options}
    )
    with pytest.raises(raydist.InputError, match=message):
        make_trainer(CASE.model_fn, 2).train(data, steps=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"label": np.ones(3)}, "label must be a column's name"),
        ({"features": []}, "features must be"),
        ({"class_weight": {0: 2.0}}, "needs a label"),
        ({"label": "y", "class_weight": [1, 2]}, "class_weight must map"),
        ({"label": "y", "weight": {"out": "w"}}, "weight has an entry for the output 'out'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(raydist.ConfigError, match=message):
        raydist.Input({}, **options)
