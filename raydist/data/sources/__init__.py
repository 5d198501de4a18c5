"""Recognizes the kind of an `Input`'s source (files, memory or a Ray Dataset), and opens it."""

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
_NO_KNOWN_SCHEMA = KnownSchema()


@dataclasses.dataclass(frozen=True)
class PreparedSource:
    """A prepared source is one that has passed the quick checks, and is ready to be opened.

    Attributes:
        open: Opens the source.
        is_slow: Whether `open` has to read all the rows.
        stamp: The path, size and time of last change of each file, when the source was prepared.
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
    """Returns whether the source is a Dataset whose sort, shuffle or join reserves CPUs."""
    if not is_dataset(input):
        return False
    from raydist.runtime import ray_data_compat

    return any(needs_cpu for _, needs_cpu in ray_data_compat.exchanges(input.source))


def prepare(
    input: InputOptions,
    tasks: Callable[[], Tasks],
    keep: Sequence[str] = (),
    known: KnownSchema = _NO_KNOWN_SCHEMA,
) -> PreparedSource:
    """Makes the quick checks of a source, and returns the means to open it.

    Args:
        input: The options that name the source.
        tasks: Returns the runner of tasks. It is called only if the source needs tasks to open.
        keep: More columns that the source's pieces must be able to read, whatever their types.
        known: The job's columns and classes, which guide a format that has to guess types.
    """
    # Readers are imported as needed, since every task's process imports this package.
    if is_dataset(input):
        from raydist.data.sources import dataset

        is_materialized = is_a(input.source, "ray.data.dataset", "MaterializedDataset")
        return PreparedSource(dataset.prepare(input, tasks), is_slow=not is_materialized)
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
    """Returns a value that changes when a file of the source is replaced, added or removed."""
    return _stamp(_files(input))


def _stamp(files: Sequence[File]) -> Stamp:
    return tuple((file.path, file.size, _changed_at(file)) for file in files)


def _changed_at(file: File) -> int | None:
    """Returns when a file last changed, in nanoseconds.

    A local file gives its ctime, since a copy or an archive can preserve the mtime.
    """
    is_local = isinstance(file.filesystem, LocalFileSystem)
    return os.stat(file.path).st_ctime_ns if is_local else file.modified


def _files(input: InputOptions) -> list[File]:
    """Returns the source's files, or an empty list if the source is not made of paths."""
    source = input.source.path if isinstance(input.source, Csv) else input.source
    locations: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    are_paths = all(isinstance(location, str | os.PathLike) for location in locations)
    return find_files(locations) if are_paths else []
