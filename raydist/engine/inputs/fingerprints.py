"""Computes fingerprints of arrays and of `tf.data` pipelines, without reading a batch.

A pipeline is identified by its stages and by the rows or files that it starts from, so shuffling
and random augmentation make no difference.
"""

import collections
import dataclasses
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import pyarrow.fs
import tensorflow as tf
from google.protobuf.message import DecodeError

from raydist.data.sources.files import File
from raydist.engine.compat import tf_compat, tf_data_compat
from raydist.engine.describer import PipelineDescriber
from raydist.engine.types import Array, Dataset, Nest
from raydist.messages import InputFn
from raydist.recipe import code, rows
from raydist.recipe.phases import KERAS_VERSION, Fingerprint, Settings
from raydist.recipe.rows import Checksum

# One process reads the files of a pipeline to compare them, which should take a few seconds at most.
MOST_FILES = 100_000
MOST_FILE_BYTES = 1 << 30
MOST_RECORD_BYTES = 128 << 20

_FOR_SPEED = ("Prefetch", "Cache", "Snapshot", "Options", "AssertCardinality")
_SOURCES = ("TensorSlice", "Tensor", "SparseTensorSlice")
_COMPUTED = ("Range", "Random")
_BY_ROW = ("Map", "Zip", "Filter", "Repeat")
_READERS = ("TFRecord", "TextLine", "FixedLengthRecord")
_NO_SETTINGS = re.compile("seed|parallel|prefetch|buffer_output")
_READS_FILES = re.compile("|".join([*_READERS, "ReadFile", "MatchingFiles", "CSVDataset"]))


def of_arrays(arrays: Nest, *, is_shuffled: bool) -> Fingerprint:
    """Returns the fingerprint of nested arrays of any kind that Keras takes."""
    leaves = (leaf for leaf in keras.tree.flatten(arrays) if leaf is not None)
    return _of_columns([part for leaf in leaves for part in _parts(leaf)], is_shuffled)


def of_input_fn(source: InputFn, build: Callable[[], Dataset]) -> Fingerprint:
    """Returns the fingerprint of an `input_fn`, whose dataset `build` returns.

    If its rows can't be compared, a digest of the function's code becomes the fingerprint's stamp.
    """
    if source.takes_context:
        found = Fingerprint(unknown="its input_fn makes a pipeline for each worker")
    else:
        dataset = build()
        found = dataclasses.replace(of_pipeline(dataset), settings=pipeline_settings(dataset))
    if not found.unknown:
        return found
    described = PipelineDescriber().describe({"input_fn": source.fn, "params": source.params})
    return dataclasses.replace(found, stamp=code.digest(described))


def pipeline_settings(dataset: Dataset) -> Settings:
    """Describes the stages, with their arguments and the user's functions in them."""
    roots = dict[str, object]()
    counts = collections.Counter[str]()
    for kind, stage in _stages(dataset):
        counts[kind] += 1
        name = f"the pipeline's {kind}" + (f" {counts[kind]}" if counts[kind] > 1 else "")
        # Python code runs with the pipeline, so the values that it names may be state, not settings.
        runs_python = any("PyFunc" in op for op in tf_data_compat.stage_ops(stage))
        functions = [] if runs_python else tf_data_compat.stage_functions(stage)
        roots[name] = functions[0] if len(functions) == 1 else functions or "there"
        for argument, tensors in tf_data_compat.stage_tensors(stage).items():
            if kind not in _SOURCES and not _NO_SETTINGS.search(argument):
                roots[f"{argument} of {name}"] = tensors if tensors[1:] else tensors[0]
    shapes = [getattr(spec, "shape", None) for spec in tf.nest.flatten(dataset.element_spec)]
    return PipelineDescriber().describe(roots) | {
        "the order of the pipeline's stages": code.digest(list(counts)),
        "the shape of a batch": code.shown(", ".join(map(str, shapes))),
        KERAS_VERSION: keras.version(),
    }


def of_pipeline(dataset: Dataset) -> Fingerprint:
    """Returns the fingerprint, without settings, of the rows and files a pipeline starts from."""
    stages = _stages(dataset)
    columns = []
    unknown = None
    kinds = {kind for kind, _ in stages}
    kinds = kinds.union(*(tf_data_compat.stage_ops(stage) for _, stage in stages))
    reads_files = any(map(_READS_FILES.search, kinds))
    has_files = False
    for kind, stage in stages:
        if kind not in (*_SOURCES, *_COMPUTED, *_READERS) and tf_data_compat.is_source(stage):
            unknown = f"it comes from a {kind}Dataset"
        given = tf_data_compat.stage_tensors(stage).values() if kind in _SOURCES else ()
        for tensor in (tensor for tensors in given for tensor in tensors):
            column = _on_host(tensor)
            if tensor.dtype == tf.string and _are_files(column.ravel()):
                has_files = True
                are_records = any("TFRecord" in each for each in kinds)
                column, is_whole = _file_hashes(list(map(os.fsdecode, column.ravel())), are_records)
                unknown = unknown if is_whole else "its files are remote, too large or too many"
            elif kind == "Tensor" and "Shuffle" in kinds and _are_positions(column):
                # Keras shuffles the starts of a time series' windows itself.
                column = np.sort(column)
            columns.append(column)
    if any("PyFunc" in kind or "Generator" in kind for kind in kinds):
        unknown = "it runs a generator or other Python code"
    elif reads_files and not has_files:
        unknown = "it makes up the names of its files as it goes"
    # Before the shuffle, a stage such as `take` or `window` makes the order of the rows count.
    mixing = next((kind for kind, _ in stages if kind not in (*_SOURCES, *_BY_ROW)), None)
    found = _of_columns(columns, is_shuffled=mixing == "Shuffle")
    # Keras lists the files of a folder in a new order each time.
    return dataclasses.replace(found, unknown=unknown, is_shuffled=found.is_shuffled or has_files)


def _stages(dataset: Dataset) -> list[tuple[str, Dataset]]:
    """Returns the kind and dataset of each stage that affects the batches, sources first."""
    stages = reversed(tf_data_compat.all_stages(dataset))
    named = ((tf_data_compat.stage_kind(stage), stage) for stage in stages)
    return [(kind, stage) for kind, stage in named if kind not in _FOR_SPEED]


def _of_columns(columns: Sequence[Array], is_shuffled: bool) -> Fingerprint:
    """Returns a fingerprint that treats arrays of equal length as the columns of one table."""
    tables = collections.defaultdict(list)
    for at, column in enumerate(map(np.atleast_1d, columns)):
        tables[len(column)].append((str(at), column))
    total = Checksum()
    first = 0
    for length, table in tables.items():
        total += rows.checksum(table, first)
        first += length
    # The parts of sparse or ragged rows get separate checksums, so only their order ties them together.
    is_shuffled &= len(tables) == 1
    return Fingerprint(rows=max(tables, default=0), checksum=total, is_shuffled=is_shuffled)


def _parts(leaf: Any) -> list[Array]:
    """Returns the dense arrays that make up any kind of array that Keras takes."""
    if hasattr(leaf, "tocsr"):
        matrix = leaf.tocsr()
        return [matrix.indptr, matrix.indices, matrix.data]
    parts = tf.nest.flatten(leaf, expand_composites=True)
    return [_on_host(part) if isinstance(part, tf.Tensor) else np.asarray(part) for part in parts]


def _on_host(tensor: tf.Tensor) -> Array:
    """Returns a tensor as an array. A variant, which has ragged or sparse rows, is serialized."""
    return tf_compat.view(tf.io.serialize_tensor(tensor) if tensor.dtype == tf.variant else tensor)


def _are_positions(values: Array) -> bool:
    """Returns whether the values are distinct integers, as indices of rows would be."""
    return values.ndim == 1 and values.dtype.kind == "i" and len(np.unique(values)) == len(values)


def _are_files(names: Array) -> bool:
    return bool(len(names)) and all(
        re.match(rb"(gs|s3|hdfs|file)://", name) or (b"\0" not in name and os.path.isfile(name))
        for name in names[:16]
    )


def _file_hashes(paths: Sequence[str], are_records: bool) -> tuple[Array, bool]:
    """Returns a number for each file, and whether those are checksums of the files' contents."""
    if len(paths) > MOST_FILES or not all(map(os.path.isfile, paths)):
        return np.zeros(len(paths), np.int64), False
    sizes = list(map(os.path.getsize, paths))
    if sum(sizes) > (MOST_RECORD_BYTES if are_records else MOST_FILE_BYTES):
        return np.array(sizes), False
    hashes = np.zeros(len(paths), np.int64)
    disk = pyarrow.fs.LocalFileSystem()
    for at, (path, size) in enumerate(zip(paths, sizes, strict=True)):
        with File(disk, os.path.abspath(path), size).open(buffer_size=1 << 20) as stream:
            parts = _records(stream) if are_records else iter(lambda: stream.read(1 << 20), b"")
            for part in parts:
                hashes[at] = zlib.crc32(part, int(hashes[at]))
    return hashes, True


def _records(stream: Any) -> Iterator[bytes]:
    """Yields a TFRecord file's records, with the features of each `Example` sorted.

    Each process writes those features in an order of its own.
    """
    while header := stream.read(12):
        record = stream.read(min(int.from_bytes(header[:8], "little"), MOST_RECORD_BYTES) + 4)[:-4]
        try:
            yield tf.train.SequenceExample.FromString(record).SerializeToString(deterministic=True)
        except DecodeError:
            yield record
