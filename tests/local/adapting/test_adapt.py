"""`adapt` gives each layer the state that Keras's own gives it, in this process."""

import functools

import adapt_cases as cases
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from adapt_cases import Space, adapted, assert_as_keras, layers, state

import raydist
from raydist.data.sources import parquet

DATA = cases.rows()
RNG = np.random.default_rng(1)
IMAGES = RNG.integers(0, 256, (150, 4, 5, 3), dtype="uint8")
LISTS = [RNG.integers(0, 9, RNG.integers(0, 5)).tolist() for _ in range(200)]
WORDS = [[f"w{each}" for each in row] for row in LISTS]
BYTES = [b"\xff\xfe", b"a\x00", b"a", b"", b"line\nbreak", b"caf\xe9 \xff"] * 30


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    cases.in_small_tasks(monkeypatch)


def shouted(texts):
    return tf.strings.upper(texts)


def by_comma(texts):
    return tf.strings.split(texts, ",")


CASES = {
    "one number": (layers.Normalization, {"axis": None}, DATA["age"]),
    "channels": (layers.Normalization, {}, IMAGES),
    "two axes": (layers.Normalization, {"axis": (1, 3)}, IMAGES),
    "bins": (layers.Discretization, {"num_bins": 7}, DATA["income"]),
    "ties": (layers.StringLookup, {}, DATA["town"]),
    "most tokens": (layers.StringLookup, {"max_tokens": 9, "mask_token": "town 3"}, DATA["town"]),
    "inverted": (layers.StringLookup, {"invert": True}, DATA["town"]),
    "bytes": (layers.StringLookup, {}, BYTES),
    "lists of words": (layers.StringLookup, {"output_mode": "tf_idf"}, WORDS),
    "ids": (layers.IntegerLookup, {"max_tokens": 30, "num_oov_indices": 2}, DATA["id"]),
    "large ids": (layers.IntegerLookup, {"output_mode": "tf_idf"}, DATA["id"] + 2**60),
    "lists of ids": (layers.IntegerLookup, {}, LISTS),
    "text": (layers.TextVectorization, {"max_tokens": 6}, DATA["text"]),
    "n-grams": (layers.TextVectorization, {"ngrams": 3, "output_mode": "tf_idf"}, DATA["text"]),
    "characters": (layers.TextVectorization, {"split": "character"}, DATA["text"]),
    "own": (layers.TextVectorization, {"standardize": shouted, "split": by_comma}, DATA["text"]),
    "text in bytes": (layers.TextVectorization, {}, BYTES),
    "unsplit": (layers.TextVectorization, {"split": None, "output_mode": "tf_idf"}, DATA["town"]),
    "tokens": (layers.TextVectorization, {"split": None, "ngrams": 2}, WORDS),
}


@pytest.mark.core
@pytest.mark.parametrize(("kind", "options", "values"), CASES.values(), ids=CASES)
def test_a_layer_gets_the_state_that_keras_gives_it(kind, options, values):
    theirs = kind(**options)
    is_ragged = isinstance(values[0], list)
    theirs.adapt(tf.ragged.constant(values) if is_ragged else values)
    assert_as_keras(adapted(kind(**options), {"x": values}), theirs, values)


def test_columns_go_side_by_side_without_the_label():
    data = {name: DATA[name] for name in ("age", "id", "y")}
    both = np.stack([DATA["age"], DATA["id"]], 1)
    for kind in layers.Normalization, functools.partial(layers.Discretization, num_bins=5):
        theirs = kind()
        theirs.adapt(both)
        assert_as_keras(adapted(kind(), data, label="y"), theirs, both)
    theirs = layers.StringLookup(output_mode="tf_idf")
    theirs.adapt(np.stack([DATA["town"], DATA["text"]], 1))
    ours = adapted(layers.StringLookup(output_mode="tf_idf"), DATA, features=["town", "text"])
    assert_as_keras(ours, theirs)
    ids = {"a": np.array([2**60 + 1], "uint64"), "b": [2**60 + 3]}
    assert adapted(layers.IntegerLookup(), ids).get_vocabulary() == [-1, 2**60 + 3, 2**60 + 1]


def test_a_normalization_takes_rows_as_a_model_would():
    flat = np.concatenate(LISTS)
    padded = adapted(layers.Normalization(axis=None), {"x": LISTS}, pad=7)
    np.testing.assert_allclose(np.ravel(state(padded)), [flat.mean(), flat.var()], rtol=1e-6)
    single = adapted(layers.Normalization(), DATA, features="id")
    np.testing.assert_allclose(state(single), [[[DATA["id"].mean()]], [[DATA["id"].var()]]], 1e-6)
    built, theirs = layers.Normalization(), layers.Normalization()
    built.build((None, 4, 5, 3))
    theirs.adapt(IMAGES)
    assert_as_keras(adapted(built, {"x": IMAGES.reshape(150, -1).tolist()}), theirs)


@pytest.mark.parametrize("values", [np.arange(40_000.0) ** 3, RNG.standard_cauchy(40_000)])
def test_quantiles_of_many_values_stay_within_epsilon(monkeypatch, values):
    cases.in_small_tasks(monkeypatch, 3000)
    ours = adapted(layers.Discretization(num_bins=10, epsilon=0.05), {"x": values})
    ranks = np.searchsorted(np.sort(values), ours.bin_boundaries) / len(values)
    np.testing.assert_allclose(ranks, np.arange(1, 10) / 10, atol=ours.epsilon / 10)


def batches():
    return tf.data.Dataset.from_tensor_slices((DATA, DATA["y"])).batch(32)


SOURCES = {
    "parquet": lambda folder: cases.written(folder, DATA),
    "csv": lambda folder: pd.DataFrame(DATA).to_csv(folder / "a.csv", index=False) or folder,
    "table": lambda _: pa.table(DATA),
    "input_fn": lambda _: batches,
}


@pytest.mark.parametrize(
    "source", [pytest.param("parquet", marks=pytest.mark.core), "csv", "table", "input_fn"]
)
def test_a_feature_space_gets_the_state_that_keras_gives_it(tmp_path, monkeypatch, source):
    monkeypatch.setattr(raydist.data.local, "SMALL_BYTES", 8000)
    with_text = source in ("parquet", "input_fn")
    ours = adapted(cases.space(with_text=with_text), SOURCES[source](tmp_path))
    theirs = cases.space_by_keras(DATA, with_text=with_text)
    assert_as_keras(ours, theirs, DATA)
    some = {name: tf.constant(DATA[name][:20]) for name in ours.features}
    np.testing.assert_allclose(ours(some), theirs(some), atol=1e-3)


def test_each_row_is_read_once_and_only_in_the_columns_needed(tmp_path, monkeypatch):
    reads, read = [], parquet._read

    def noting(groups, similar, wanted, limit):
        reads.extend((group.index, *wanted) for group in groups if limit is None)
        return read(groups, similar, wanted, limit)

    monkeypatch.setattr(parquet, "_read", noting)
    monkeypatch.setattr(parquet, "PIECE_BYTES", 1)
    space = Space({"age": "float_normalized", "id": "integer_categorical", "y": "float"})
    adapted(space, cases.written(tmp_path, DATA), label="y", batch_size=7, drop_remainder=True)
    assert reads == [(group, "age", "id") for group in range(3)]


def test_defaults_and_a_transform_come_first(tmp_path):
    def noisy(batch, rng):
        return {"z": batch["x"] + rng.normal(size=len(batch["x"]))}

    data = raydist.Input({"x": [1.0, None, 4.0] * 99}, defaults={"x": 9}, batch_size=8)
    raydist.adapt(ours := layers.IntegerLookup(), data)
    assert ours.get_vocabulary() == [-1, 9, 4, 1]
    data = raydist.Input({"x": DATA["y"]}, transform=noisy, batch_size=8)
    ours, theirs = layers.Normalization(axis=None), layers.Normalization(axis=None)
    raydist.adapt(ours, data)
    theirs.adapt(np.concatenate(list(data.to_tf())))
    assert_as_keras(ours, theirs)


@pytest.mark.parametrize("options", [{}, {"features": "zip"}])
def test_a_lookup_of_strings_keeps_codes_that_look_like_numbers(tmp_path, options):
    (tmp_path / "a.csv").write_text("zip\n01234\n99\n01234\n")
    ours = adapted(layers.StringLookup(), tmp_path, **options)
    assert ours.get_vocabulary() == ["[UNK]", "01234", "99"]


def test_an_input_fn_may_give_ragged_or_sparse_batches():
    lists = tf.ragged.constant(LISTS, tf.int64)
    theirs = layers.IntegerLookup(output_mode="tf_idf")
    theirs.adapt(lists)
    for values in lists, lists.to_sparse():
        dataset = tf.data.Dataset.from_tensor_slices(values).batch(16)
        ours = adapted(
            layers.IntegerLookup(output_mode="tf_idf"), functools.partial(lambda x: x, dataset)
        )
        assert_as_keras(ours, theirs)


def test_adapting_again_starts_afresh_and_a_failure_changes_nothing(tmp_path):
    layer = adapted(layers.StringLookup(), {"x": ["old"]})
    late_null = cases.written(tmp_path, {"x": ["new"] * 400 + [None]})
    with pytest.raises(raydist.InputError, match=r"rows.parquet, column 'x', row 400"):
        adapted(layer, late_null)
    assert layer.get_vocabulary() == ["[UNK]", "old"]
    assert adapted(layer, late_null, defaults={"x": "new"}).get_vocabulary() == ["[UNK]", "new"]


class OwnLookup(layers.StringLookup):
    def update_state(self, data):
        super().update_state(tf.strings.lower(data))


@pytest.mark.parametrize(
    ("layer", "source", "problem"),
    [
        (lambda: layers.Dense(1), DATA, "must be one of Keras 3's"),
        (OwnLookup, DATA, "its own update_state"),
        (lambda: layers.StringLookup(vocabulary=["a"]), DATA, "made with its vocabulary"),
        (lambda: layers.Normalization(mean=0, variance=1), DATA, "made with its mean"),
        (lambda: layers.Discretization([0.0]), DATA, "made with its bin_boundaries"),
        (layers.Normalization, DATA, "'town': it is string, but a Normalization takes numbers"),
        (layers.Normalization, {"x": LISTS}, "Give it axis=None"),
        (layers.Normalization, {"x": [[1, 2]] * 99 + [[3]]}, "row 99: the list has 1 values"),
        (lambda: layers.Normalization(axis=0), {"x": IMAGES}, "Choose axes after the first"),
        (lambda: layers.TextVectorization(output_mode="tf_idf"), {"x": [""]}, "every row is empty"),
        (layers.TextVectorization, {"x": WORDS}, "split=None"),
        (lambda: Space({"twon": "string_categorical"}), DATA, "Did you mean 'town'"),
        (layers.IntegerLookup, lambda: tf.data.Dataset.range(3), "End the pipeline with batch"),
        (layers.IntegerLookup, lambda: tf.data.Dataset.range(3).batch(2).repeat(), "has no end"),
    ],
)
def test_mistakes_are_explained(layer, source, problem):
    with pytest.raises(raydist.RaydistError, match=problem):
        adapted(layer(), source)


def test_scaling_is_checked_and_a_small_input_starts_no_ray():
    from ray.train import ScalingConfig

    with pytest.raises(raydist.ConfigError, match="can't honour accelerators"):
        adapted(layers.StringLookup(), {"x": ["a"]}, ScalingConfig(num_workers=2, use_gpu=True))
    layer = adapted(layers.StringLookup(), {"x": ["a"]}, ScalingConfig(num_workers=2))
    assert layer.get_vocabulary() == ["[UNK]", "a"]
