"""Parses TFRecord files of `tf.train.Example` with TensorFlow's own kernels."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from raydist.errors import InputError

_BATCH_BYTES = 4 << 20


def parse(
    path: str, shown: str, types: Mapping[str, str], record_bytes: int
) -> Iterator[dict[str, tuple[Any, Any]]]:
    """Batches that give each feature's values, and the offsets of the rows in those."""
    spec = {
        name: tf.io.RaggedFeature(tf.as_dtype(kind), row_splits_dtype=tf.int64)
        for name, kind in types.items()
    }
    done = 0
    try:
        with tf.device("CPU:0"):
            records = tf.data.TFRecordDataset(path)
            # TensorFlow reads the next batches while Python takes this one.
            for batch in records.batch(max(_BATCH_BYTES // max(record_bytes, 64), 1)).prefetch(2):
                yield {
                    name: (each.values.numpy(), each.row_splits.numpy())
                    for name, each in tf.io.parse_example(batch, spec).items()
                }
                done += len(batch)
    except tf.errors.OpError as error:
        cause = re.sub(r"\{\{.*?\}\}|\[Op:.*", "", error.message, flags=re.S).strip()
        raise InputError(
            f"Can't read {shown} as TFRecord, at or after row {done}: {cause}\nCheck that the "
            "file is whole, and that each feature has one type."
        ) from None
