"""Parses TFRecord files of `tf.train.Example` with TensorFlow's own kernels."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from raydist.errors import InputError

_TYPES = {"int64_list": tf.int64, "float_list": tf.float32, "bytes_list": tf.string}
_LOOKED_AT = 256
_BATCH_BYTES = 4 << 20


def features(path: str, shown: str) -> dict[str, Any]:
    """The type of each feature that the first records have, by name."""
    found: dict[str, Any] = {}
    with _reading(shown, [0]):
        for record in _records(path).take(_LOOKED_AT).batch(16):
            for data in record.numpy():
                try:
                    example = tf.train.Example.FromString(data)
                except Exception:
                    raise InputError(
                        f"{shown} has records that are not tf.train.Example."
                    ) from None
                for name, feature in example.features.feature.items():
                    if kind := feature.WhichOneof("kind"):
                        found.setdefault(name, _TYPES[kind])
    return dict(sorted(found.items()))


def parse(path: str, shown: str, types: Mapping[str, Any]) -> Iterator[dict[str, tuple[Any, Any]]]:
    """Batches that give each feature's values, and the offsets of the rows in those."""
    spec = {
        name: tf.io.RaggedFeature(kind, row_splits_dtype=tf.int64) for name, kind in types.items()
    }
    done = [0]
    with _reading(shown, done):
        first = [len(record.numpy()) for record in _records(path).take(8)]
        for records in _records(path).batch(max(_BATCH_BYTES // max(*first, 64, 64), 1)):
            parsed = tf.io.parse_example(records, spec)
            yield {
                name: (each.values.numpy(), each.row_splits.numpy())
                for name, each in parsed.items()
            }
            done[0] += len(records)


def _records(path: str) -> Any:
    return tf.data.TFRecordDataset(path, buffer_size=1 << 20)


@contextlib.contextmanager
def _reading(shown: str, done: list[int]) -> Iterator[None]:
    try:
        with tf.device("CPU:0"):
            yield
    except tf.errors.OpError as error:
        cause = re.sub(r"\{\{.*?\}\}|\[Op:.*", "", error.message, flags=re.S).strip()
        raise InputError(
            f"Can't read {shown} as TFRecord, at or after row {done[0]}: {cause}\nCheck that the "
            "file is whole, and that each feature has one type."
        ) from None
