"""Tells the kinds of source apart, and opens them."""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from raydist.data import roles
from raydist.data.csv import Csv
from raydist.data.options import InputOptions
from raydist.data.source import KnownSchema, Source
from raydist.data.sources.files import File, find_files
from raydist.data.tasks import Tasks
from raydist.errors import InputError

Stamp = tuple[tuple[str, int, int | None], ...]
_NEW_JOB = KnownSchema()


@dataclasses.dataclass(frozen=True)
class Survey:
    """A source whose names have been checked. If `is_slow`, `open` has all its rows to read.

    Attributes:
        stamp: What `stamp` gave as it was made.
    """

    open: Callable[[], Source]
    is_slow: bool = False
    stamp: Stamp = ()


def _is_a(value: object, module: str, name: str) -> bool:
    """Without importing the module: if it isn't loaded, the value can't be from it."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_in_memory(input: InputOptions) -> bool:
    source = input.source
    return isinstance(source, Mapping | pa.Table | pa.RecordBatch) or _is_a(
        source, "pandas", "DataFrame"
    )


def is_dataset(input: InputOptions) -> bool:
    return _is_a(input.source, "ray.data", "Dataset")


def is_lazy_dataset(input: InputOptions) -> bool:
    """Whether opening it runs Ray Data tasks, which need free CPUs."""
    return is_dataset(input) and not _is_a(input.source, "ray.data.dataset", "MaterializedDataset")


def survey(
    input: InputOptions,
    tasks: Callable[[], Tasks],
    keep: Sequence[str] = (),
    known: KnownSchema = _NEW_JOB,
) -> Survey:
    """The pieces can also be asked for the `keep` columns, whatever their types.

    Readers are imported as needed, since every task's process imports this package.
    """
    source = input.source
    if is_dataset(input):
        from raydist.data.sources import dataset

        return Survey(dataset.survey(input, tasks), is_lazy_dataset(input))
    if is_in_memory(input):
        from raydist.data.sources import memory

        return Survey(lambda: memory.open_memory(input, keep))
    if files := _files(input):
        return dataclasses.replace(
            _survey_files(input, files, tasks, keep, known), stamp=_stamp(files)
        )
    hint = (
        " Wrap a tf.data.Dataset in a function that builds it."
        if hasattr(source, "element_spec")
        else ""
    )
    raise InputError(
        "An Input's source must be a path, a glob, a URI or a list of them, a Csv, a "
        "ray.data.Dataset, an Arrow table, a DataFrame, a dict of arrays or an input_fn; got a "
        f"{type(source).__name__}.{hint}"
    )


def stamp(input: InputOptions) -> Stamp:
    """It changes when a file of the source is replaced, added or removed."""
    return _stamp(_files(input))


def _stamp(files: Sequence[File]) -> Stamp:
    return tuple((file.path, file.size, file.modified) for file in files)


def _files(input: InputOptions) -> list[File]:
    """Empty for a source of another kind."""
    source = input.source.path if isinstance(input.source, Csv) else input.source
    locations: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    are_paths = all(isinstance(each, str | os.PathLike) for each in locations)
    return find_files(locations) if are_paths else []


def _survey_files(
    input: InputOptions,
    files: list[File],
    tasks: Callable[[], Tasks],
    keep: Sequence[str],
    known: KnownSchema,
) -> Survey:
    from raydist.data.sources import (
        delimited,
        formats,
        images,
        json_lines,
        meanings,
        parquet,
        staged,
        tfrecord,
    )

    if isinstance(input.source, Csv):
        options, kind, files = input.source, formats.CSV, formats.without_documents(files)
    else:
        options, (kind, files) = Csv(input.source), formats.classify(files)
    if kind == formats.PARQUET:
        return Survey(lambda: parquet.open_parquet(input, files, keep, known))
    if kind == formats.IMAGES:
        return Survey(lambda: images.open_images(input, files))
    reader: staged.Reader
    if kind == formats.JSON_LINES:
        reader = json_lines.Reader()
    elif kind == formats.TFRECORD:
        reader = tfrecord.Reader(roles.has_chosen(input))
    else:
        # The reader goes to every task, and a list of paths may be long.
        options = dataclasses.replace(options, path=files[0].path)
        reader = delimited.Reader(
            options, meanings.expectations(input, options.types or {}, known, keep)
        )
    return Survey(staged.survey(input, files, reader, tasks, keep, known), is_slow=True)
