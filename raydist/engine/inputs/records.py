"""Parses TFRecord files with TensorFlow's own kernels."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import tensorflow as tf

from raydist.engine.types import Tensor
from raydist.errors import InputError

if TYPE_CHECKING:
    from raydist.data.sources.examples import Feature

_BATCH_BYTES = 4 << 20


@contextlib.contextmanager
def opened(path: str, shown: str, record_bytes: int) -> Iterator[Iterator[Tensor]]:
    """Opens a file as batches of serialized records.

    An error in reading or parsing them becomes an `InputError` that names the file as `shown`.
    """
    done = 0

    def batches() -> Iterator[Tensor]:
        nonlocal done
        # There is nothing to tune, and trying to takes a quarter of the time.
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        records = tf.data.TFRecordDataset(path).with_options(options)
        # TensorFlow reads the next batches while Python takes this one.
        for batch in records.batch(max(_BATCH_BYTES // max(record_bytes, 64), 1)).prefetch(2):
            yield batch
            done += len(batch)

    try:
        with tf.device("CPU:0"):
            yield batches()
    except tf.errors.OpError as error:
        cause = re.sub(r"\{\{.*?\}\}|\[Op:.*", "", error.message, flags=re.S).strip()
        raise InputError(
            f"Can't read {shown} as TFRecord, at or after row {done}: {cause}\nCheck that the "
            "file is whole, and that each feature has one type."
        ) from None


def joined(batch: Tensor) -> bytes:
    """Returns a batch of strings, concatenated."""
    return bytes(tf.strings.reduce_join(batch).numpy())


def parse(batch: Tensor, features: Mapping[str, "Feature"]) -> dict[str, pa.Array]:
    """Parses a batch of records into a column for each feature, with a list of values per row.

    For a `SequenceExample`'s feature list, each row has such a list for each of its steps.
    """
    context = {}
    lists = {}
    for name, spec in features.items():
        feature = tf.io.RaggedFeature(tf.as_dtype(spec.dtype), spec.name, row_splits_dtype=tf.int64)
        if spec.is_list:
            lists[name] = feature
        else:
            context[name] = feature
    found = tf.io.parse_example(batch, context) if context else {}
    if lists:
        found |= tf.io.parse_sequence_example(batch, sequence_features=lists)[1]
    return {name: _values(tensor) for name, tensor in found.items()}


def _values(tensor: Tensor) -> pa.Array:
    if isinstance(tensor, tf.RaggedTensor):
        return pa.LargeListArray.from_arrays(tensor.row_splits.numpy(), _values(tensor.values))
    if tensor.dtype != tf.string:
        return pa.array(tensor.numpy())
    # Concatenated, so that Python makes no object for each.
    offsets = np.concatenate([[0], np.cumsum(tf.strings.length(tensor).numpy(), dtype=np.int64)])
    buffers = map(pa.py_buffer, (offsets, joined(tensor)))
    return pa.Array.from_buffers(pa.large_binary(), len(tensor), [None, *buffers])
