"""Rows and layers for the tests of `adapt`, and ways to compare the result with Keras's."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from models import keras

import raydist
from raydist.data.statistics import survey

layers = keras.layers
Space = keras.utils.FeatureSpace
SPACE = None


def rows(count=600, seed=0):
    """Many towns, ids and words are equally frequent, so their order depends on Keras's rule."""
    rng = np.random.default_rng(seed)
    words = ["The", "cat,", "sat!", "on", "a", "Mat.", "Été", "[UNK]", "x\ty"]
    return {
        "age": rng.normal(1000, 3, count).astype("float32"),
        "income": np.sort(rng.lognormal(size=count)).astype("float32"),
        "town": np.array([f"town {each}" for each in rng.integers(0, 90, count)]),
        "id": rng.integers(-2, 80, count),
        "text": np.array([" ".join(rng.choice(words, rng.integers(0, 6))) for _ in range(count)]),
        "y": rng.normal(size=count).astype("float32"),
    }


def written(folder, data):
    folder.mkdir(exist_ok=True)
    pq.write_table(pa.table(data), folder / "rows.parquet", row_group_size=250)
    return folder / "rows.parquet"


def in_small_tasks(monkeypatch, rows=70):
    monkeypatch.setattr(survey, "TASK_ROWS", rows)
    monkeypatch.setattr(survey, "COSTLY_TASK_ROWS", rows)


def space(*, with_text=True):
    features = {
        "age": "float_normalized",
        "income": Space.float_discretized(4),
        "town": Space.string_categorical(max_tokens=20),
        "id": "integer_categorical",
    }
    if with_text:
        text = layers.TextVectorization(30, split=None, output_mode="tf_idf")
        features["text"] = Space.feature("string", text, "float")
    return Space(features, crosses=[("town", "id")], crossing_dim=8)


def state(layer):
    """All that a layer has learnt, exactly, with tokens as they are stored."""
    if isinstance(layer, Space):
        return {name: state(each) for name, each in layer.preprocessors.items()}
    if isinstance(layer, layers.Normalization):
        return np.asarray(layer.mean).tolist(), np.asarray(layer.variance).tolist()
    if isinstance(layer, layers.Discretization):
        return layer.bin_boundaries
    lookup = getattr(layer, "_lookup_layer", layer)
    keys, values = (each.numpy().tolist() for each in lookup.lookup_table.export())
    weights = np.asarray(getattr(lookup, "idf_weights_const", [])).tolist()
    return dict(zip(keys, values, strict=True)), weights


def assert_as_keras(ours, theirs, data=None):
    """Quantiles must agree in rank within epsilon, among the values in `data`."""
    if isinstance(ours, Space):
        for name, each in ours.preprocessors.items():
            assert_as_keras(each, theirs.preprocessors[name], data[name])
    elif isinstance(ours, layers.Normalization):
        np.testing.assert_allclose(state(ours), state(theirs), rtol=1e-4, atol=1e-6, strict=True)
    elif isinstance(ours, layers.Discretization):
        ordered = np.sort(data, axis=None)
        ranks = [np.searchsorted(ordered, state(each)) / ordered.size for each in (ours, theirs)]
        np.testing.assert_allclose(*ranks, atol=ours.epsilon, strict=True)
    else:
        assert state(ours) == state(theirs)


def space_by_keras(data, **options):
    """It takes all rows as one batch, for which Keras's own quantiles are at their best."""
    import tensorflow as tf

    made = space(**options)
    made.adapt(tf.data.Dataset.from_tensors({name: data[name] for name in made.features}))
    return made


def adapted(layer, source, scaling=None, **options):
    raydist.adapt(layer, raydist.Input(source, **options), scaling=scaling)
    return layer


def on_space(params):
    """It also makes layers with the names that Keras has given to layers of the space."""
    inputs, features = params.get_inputs(), params.get_encoded_features()
    odd = layers.CategoryEncoding(2, "multi_hot")(layers.Hashing(2)(inputs["id"]))
    joined = layers.Concatenate()([features, odd])
    model = keras.Model(inputs, layers.Dense(1, kernel_initializer="zeros")(joined))
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model


def on_global_space():
    return on_space(SPACE)


def trained_by_keras(model, data, epochs):
    x = {
        name: data[name].astype(object if name in ("town", "text") else None)
        for name in model.input
    }
    x = {
        name: keras.ops.convert_to_tensor(each, model.input[name].dtype) for name, each in x.items()
    }
    model.fit(x, data["y"], batch_size=200, epochs=epochs, shuffle=False, verbose=0)
    return model
