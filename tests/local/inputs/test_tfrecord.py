"""TFRecord files, which TensorFlow parses. Rows are read in this process, with no model."""

import pytest
import tensorflow as tf
from reading import read, records, saved
from test_column_names import assert_a_late_column_is_read_if_named_and_else_reported

import raydist


@pytest.mark.parametrize("apart", [False, True], ids=["one_file", "two_files"])
def test_a_late_feature(tmp_path, warnings_logged, apart):
    assert_a_late_column_is_read_if_named_and_else_reported(
        tmp_path, warnings_logged, "tfrecord", lambda rows: records(tmp_path, rows), apart
    )


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_tfrecord(tmp_path, compression):
    rows = [{"id": 2**53 + 1, "x": [0.5, 1.5], "text": "é"}, {"id": None, "x": [2.5], "text": "b"}]
    folder = saved(tmp_path, {"train-00000-of-00001": records(tmp_path, rows, compression)})
    assert read(folder, defaults={"id": -1}) == {
        "id": [2**53 + 1, -1],
        "text": ["é".encode(), b"b"],
        "x": [[0.5, 1.5], [2.5]],
    }


@pytest.mark.parametrize("first", [0, 300])
@pytest.mark.parametrize("kind", [None, "float_list"])
def test_a_feature_that_is_always_empty_takes_its_default(tmp_path, kind, first):
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        for row in range(302):
            features = {"x": {"int64_list": {"value": [row]}}}
            if row >= first:
                features["empty"] = {kind: {}} if kind else {}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    wanted = {"x": list(range(302)), "empty": [7] * 302}
    assert read(tmp_path, defaults={"empty": 7.0}) == wanted
    assert read(tmp_path, features=["x", "empty"], defaults={"empty": 7.0}) == wanted
    with pytest.raises(raydist.InputError, match=r"column 'empty', row 0 .*null.*defaults"):
        read(tmp_path, features=["empty"])
    if not kind:
        assert list(read(tmp_path)) == ["x"]


def test_examples_written_end_to_end_are_one_row(tmp_path):
    def example(name, value):
        feature = tf.train.Feature(int64_list=tf.train.Int64List(value=[value]))
        features = tf.train.Features(feature={name: feature})
        return tf.train.Example(features=features).SerializeToString()

    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        for row in range(2):
            writer.write(example("x", row) + example("y", row + 10))
    assert read(tmp_path) == {"x": [0, 1], "y": [10, 11]}


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_a_truncated_tfrecord_is_named(tmp_path, compression):
    data = records(tmp_path, [{"x": 1}] * 9, compression)
    with pytest.raises(raydist.InputError, match=r"Can't read .*a.tfrecord as TFRecord"):
        read(saved(tmp_path, {"a.tfrecord": data[:-10]}))


def test_a_tfrecord_of_zeros_is_not_passed_over(tmp_path):
    files = {"a.tfrecord": records(tmp_path, [{"x": 1}], ""), "b.tfrecord": bytes(4096)}
    with pytest.raises(raydist.InputError, match=r"Can't read .*b.tfrecord as TFRecord"):
        read(saved(tmp_path, files))


def test_a_sequence_examples_lists_are_read(tmp_path):
    rows = {
        "id": [1, 2, 3],
        "tokens": [[4, 5], [], [6, 7]],
        "frames": [[[0.5, 1.0], [1.5, 2.0]], [[2.5, 3.0], [0, 0]], [[1.0, 1.0], [2.0, 2.0]]],
        "id[]": [["a"], ["b"], ["c"]],
    }
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        for number, tokens, frames, words in zip(*rows.values(), strict=True):
            record = tf.train.SequenceExample()
            record.context.feature["id"].int64_list.value.append(number)
            lists = record.feature_lists.feature_list
            for each in tokens:
                lists["tokens"].feature.add().int64_list.value.append(each)
            for each in frames:
                lists["frames"].feature.add().float_list.value.extend(each)
            lists["id"].feature.add().bytes_list.value.append(words[0].encode())
            writer.write(record.SerializeToString())
    assert read(tmp_path, pad={"tokens": 0}) == {**rows, "id[]": [[b"a"], [b"b"], [b"c"]]}
