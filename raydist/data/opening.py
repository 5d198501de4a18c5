"""Tells the kinds of source apart, and opens them."""

import os
import sys
from collections.abc import Callable, Mapping

from raydist.data.arrays import open_arrays
from raydist.data.files import find_files
from raydist.data.input import Input
from raydist.data.parquet import open_parquet
from raydist.data.source import Source
from raydist.data.tasks import Tasks
from raydist.errors import InputError


def is_dataset(input: Input) -> bool:
    ray_data = sys.modules.get("ray.data")
    return ray_data is not None and isinstance(input.source, ray_data.Dataset)


def is_lazy_dataset(input: Input) -> bool:
    """Whether opening it runs Ray Data tasks, which need free CPUs."""
    return is_dataset(input) and not isinstance(
        input.source, sys.modules["ray.data.dataset"].MaterializedDataset
    )


def open_source(input: Input, tasks: Callable[[], Tasks]) -> Source:
    """Checks all that a source's schema can show. Only a Dataset needs Ray for that."""
    source = input.source
    if is_dataset(input):
        from raydist.data.dataset import open_dataset

        return open_dataset(input, source, tasks())
    if isinstance(source, Mapping):
        return open_arrays(input, source)
    locations = source if isinstance(source, list | tuple) else [source]
    if locations and all(isinstance(each, str | os.PathLike) for each in locations):
        return open_parquet(input, find_files(locations))
    raise InputError(
        "An Input's source must be the path of a Parquet file or folder, a list of such paths, a "
        f"ray.data.Dataset or a dict of arrays; got a {type(source).__name__}."
    )
