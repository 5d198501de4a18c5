"""Parses TFRecord files of `tf.train.Example` with TensorFlow's own kernels."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from raydist.errors import InputError

_BATCH_BYTES = 4 << 20


def parse(
    path: str, shown: str, types: Mapping[str, str], record_bytes: int
) -> Iterator[dict[str, tuple[Any, pa.Array]]]:
    """Batches that give the offsets of each feature's rows, and its values."""
    spec = {
        name: tf.io.RaggedFeature(tf.as_dtype(kind), row_splits_dtype=tf.int64)
        for name, kind in types.items()
    }
    done = 0
    try:
        with tf.device("CPU:0"):
            # There is nothing to tune, and trying to takes a quarter of the time.
            options = tf.data.Options()
            options.autotune.enabled = False
            options.experimental_optimization.apply_default_optimizations = False
            records = tf.data.TFRecordDataset(path).with_options(options)
            # TensorFlow reads the next batches while Python takes this one.
            for batch in records.batch(max(_BATCH_BYTES // max(record_bytes, 64), 1)).prefetch(2):
                yield {
                    name: (each.row_splits.numpy(), _values(each.values))
                    for name, each in tf.io.parse_example(batch, spec).items()
                }
                done += len(batch)
    except tf.errors.OpError as error:
        cause = re.sub(r"\{\{.*?\}\}|\[Op:.*", "", error.message, flags=re.S).strip()
        raise InputError(
            f"Can't read {shown} as TFRecord, at or after row {done}: {cause}\nCheck that the "
            "file is whole, and that each feature has one type."
        ) from None


def _values(tensor: Any) -> pa.Array:
    if tensor.dtype != tf.string:
        return pa.array(tensor.numpy())
    # Joined, so that Python makes no object for each.
    offsets = np.concatenate([[0], np.cumsum(tf.strings.length(tensor).numpy(), dtype=np.int64)])
    buffers = map(pa.py_buffer, (offsets, tf.strings.reduce_join(tensor).numpy()))
    return pa.Array.from_buffers(pa.large_binary(), len(tensor), [None, *buffers])
