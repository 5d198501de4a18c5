"""Tells the kinds of source apart, and opens them."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from raydist.data.input import Input
from raydist.data.source import Source
from raydist.data.tasks import Tasks
from raydist.errors import InputError


@dataclass(frozen=True)
class Survey:
    """A source whose names have been checked. If `is_slow`, `open` has all its rows to read."""

    open: Callable[[], Source]
    is_slow: bool = False


def _is_a(value: object, module: str, name: str) -> bool:
    """Without importing the module: if it isn't loaded, the value can't be from it."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_dataset(input: Input) -> bool:
    return _is_a(input.source, "ray.data", "Dataset")


def is_lazy_dataset(input: Input) -> bool:
    """Whether opening it runs Ray Data tasks, which need free CPUs."""
    return is_dataset(input) and not _is_a(input.source, "ray.data.dataset", "MaterializedDataset")


def survey(input: Input, tasks: Callable[[], Tasks], keep: Sequence[str] = ()) -> Survey:
    """The pieces can also be asked for the `keep` columns, whatever their types.

    Readers are imported as needed, since every task's process imports this package.
    """
    source = input.source
    if is_dataset(input):
        from raydist.data.sources import dataset

        return Survey(dataset.survey(input, tasks), is_lazy_dataset(input))
    if isinstance(source, Mapping | pa.Table | pa.RecordBatch) or _is_a(
        source, "pandas", "DataFrame"
    ):
        from raydist.data.sources import memory

        return Survey(lambda: memory.open_memory(input, keep))
    locations = source if isinstance(source, list | tuple) else [source]
    if locations and all(isinstance(each, str | os.PathLike) for each in locations):
        return _survey_files(input, list(locations), tasks, keep)
    hint = (
        " Wrap a tf.data.Dataset in a function that builds it."
        if hasattr(source, "element_spec")
        else ""
    )
    raise InputError(
        "An Input's source must be a path, a glob, a URI or a list of them, a ray.data.Dataset, an "
        f"Arrow table, a DataFrame, a dict of arrays or an input_fn; got a {type(source).__name__}.{hint}"
    )


def _survey_files(
    input: Input, locations: list[str], tasks: Callable[[], Tasks], keep: Sequence[str]
) -> Survey:
    from raydist.data.sources import (
        delimited,
        formats,
        images,
        json_lines,
        parquet,
        staged,
        tfrecord,
    )
    from raydist.data.sources.files import find_files

    kind, files = formats.classify(find_files(locations))
    if kind == formats.PARQUET:
        return Survey(lambda: parquet.open_parquet(input, files, keep))
    if kind == formats.IMAGES:
        return Survey(lambda: images.open_images(input, files))
    readers: dict[str, staged.Reader] = {
        formats.CSV: delimited.Reader(),
        formats.JSON_LINES: json_lines.Reader(),
        formats.TFRECORD: tfrecord.Reader(),
    }
    return Survey(staged.survey(input, files, readers[kind], tasks, keep), is_slow=True)
