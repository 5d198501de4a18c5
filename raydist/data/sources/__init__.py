"""Tells the kinds of source apart, and opens them."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyarrow.fs import LocalFileSystem

from raydist.data.csv import Csv
from raydist.data.options import InputOptions, is_a
from raydist.data.source import KnownSchema, Source
from raydist.data.sources import memory
from raydist.data.sources.files import File, find_files
from raydist.data.sources.reader import ReadRequest
from raydist.data.tasks import Tasks
from raydist.errors import InputError

Stamp = tuple[tuple[str, int, int | None], ...]
_NEW_JOB = KnownSchema()


@dataclasses.dataclass(frozen=True)
class PreparedSource:
    """A source whose names have been checked, and the `stamp` of its files at that time.

    If it `is_slow`, `open` has all its rows to read.
    """

    open: Callable[[], Source]
    is_slow: bool = False
    stamp: Stamp = ()


def is_in_memory(input: InputOptions) -> bool:
    is_frame = is_a(input.source, "pandas", "DataFrame")
    return is_frame or isinstance(input.source, Mapping | pa.Table | pa.RecordBatch)


def is_dataset(input: InputOptions) -> bool:
    return is_a(input.source, "ray.data", "Dataset")


def needs_free_cpus(input: InputOptions) -> bool:
    """Whether it is a Dataset with a sort, a shuffle or a join, whose tasks reserve CPUs."""
    if not is_dataset(input):
        return False
    from raydist.runtime import ray_data_compat

    return any(needs_cpu for _, needs_cpu in ray_data_compat.exchanges(input.source))


def prepare(
    input: InputOptions,
    tasks: Callable[[], Tasks],
    keep: Sequence[str] = (),
    known: KnownSchema = _NEW_JOB,
) -> PreparedSource:
    """The pieces can also be asked for the `keep` columns, whatever their types.

    Readers are imported as needed, since every task's process imports this package.
    """
    if is_dataset(input):
        from raydist.data.sources import dataset

        is_held = is_a(input.source, "ray.data.dataset", "MaterializedDataset")
        return PreparedSource(dataset.prepare(input, tasks), not is_held)
    if is_in_memory(input):
        return PreparedSource(lambda: memory.open_memory(input, keep))
    if files := _files(input):
        from raydist.data.sources import formats, sequential

        stated = formats.CSV if isinstance(input.source, Csv) else None
        format, data_files = formats.classify(files, stated)
        request = ReadRequest(input, format.name, data_files, keep, known)
        reader = format.reader
        if isinstance(reader, type):
            return PreparedSource(
                sequential.prepare(request, reader(request), tasks), True, _stamp(files)
            )
        return PreparedSource(lambda: reader(request), False, _stamp(files))
    is_tf = hasattr(input.source, "element_spec")
    hint = " Wrap a tf.data.Dataset in a function that builds it." if is_tf else ""
    raise InputError(
        "An Input's source must be a path, a glob, a URI or a list of them, a Csv, a "
        "ray.data.Dataset, an Arrow table, a DataFrame, a dict of arrays or an input_fn; got a "
        f"{type(input.source).__name__}.{hint}"
    )


def stamp(input: InputOptions) -> Stamp:
    """It changes when a file of the source is replaced, added or removed."""
    return _stamp(_files(input))


def _stamp(files: Sequence[File]) -> Stamp:
    return tuple((file.path, file.size, _changed_at(file)) for file in files)


def _changed_at(file: File) -> int | None:
    """On a disk, a copy or an archive may keep a file's time of modification, but not this one."""
    is_local = isinstance(file.filesystem, LocalFileSystem)
    return os.stat(file.path).st_ctime_ns if is_local else file.modified


def _files(input: InputOptions) -> list[File]:
    """Empty for a source of another kind."""
    source = input.source.path if isinstance(input.source, Csv) else input.source
    locations: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    are_paths = all(isinstance(location, str | os.PathLike) for location in locations)
    return find_files(locations) if are_paths else []
