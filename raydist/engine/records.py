"""Parses TFRecord files of `tf.train.Example` with TensorFlow's own kernels."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from raydist.errors import InputError

_TYPES = {"int64_list": tf.int64, "float_list": tf.float32, "bytes_list": tf.string}
_LOOKED_AT = 256
_BATCH_BYTES = 4 << 20


class Records:
    """One file.

    Attributes:
        features: The type of each feature that the first records have, by name.
    """

    def __init__(self, path: str, shown: str) -> None:
        self._shown, self._longest = shown, 64
        found: dict[str, Any] = {}
        with _reading(shown, [0]):
            self._records = tf.data.TFRecordDataset(path, buffer_size=1 << 20)
            for records in self._records.take(_LOOKED_AT).batch(16):
                for data in records.numpy():
                    self._longest = max(self._longest, len(data))
                    found = {**self._features_of(data), **found}
        self.features = dict(sorted(found.items()))

    def parse(self, names: Iterable[str]) -> Iterator[dict[str, tuple[Any, Any]]]:
        """Batches that give each feature's values, and the offsets of the rows in those."""
        spec = {
            name: tf.io.RaggedFeature(self.features[name], row_splits_dtype=tf.int64)
            for name in names
        }
        done = [0]
        with _reading(self._shown, done):
            for records in self._records.batch(max(_BATCH_BYTES // self._longest, 1)):
                parsed = tf.io.parse_example(records, spec)
                yield {
                    name: (each.values.numpy(), each.row_splits.numpy())
                    for name, each in parsed.items()
                }
                done[0] += len(records)

    def _features_of(self, data: bytes) -> dict[str, Any]:
        try:
            features = tf.train.Example.FromString(data).features.feature
        except Exception:
            raise InputError(f"{self._shown} has records that are not tf.train.Example.") from None
        return {
            name: _TYPES[kind]
            for name, each in features.items()
            if (kind := each.WhichOneof("kind"))
        }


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
