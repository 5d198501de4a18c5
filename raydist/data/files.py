"""Finds the files that a user's paths stand for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.fs

from raydist import paths
from raydist.errors import InputError


@dataclass(frozen=True)
class File:
    filesystem: pyarrow.fs.FileSystem
    path: str


def find_files(locations: Sequence[str | os.PathLike[str]]) -> list[File]:
    """Locations in the order given, and the files of a folder by name."""
    return [file for location in locations for file in _find(location)]


def _find(location: str | os.PathLike[str]) -> list[File]:
    try:
        filesystem, path = paths.resolve(location)
        kind = filesystem.get_file_info(path).type
        if kind == pyarrow.fs.FileType.NotFound:
            raise InputError(f"There is no file or folder at {path}.")
        if kind == pyarrow.fs.FileType.File:
            return [File(filesystem, path)]
        entries = filesystem.get_file_info(pyarrow.fs.FileSelector(path, recursive=True))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Can't list {os.fspath(location)}: {error}") from None
    found = sorted(
        entry.path for entry in entries if entry.is_file and not _is_hidden(entry.path[len(path) :])
    )
    if not found:
        raise InputError(f"The folder {path} holds no data files.")
    return [File(filesystem, each) for each in found]


def _is_hidden(relative: str) -> bool:
    """Writers leave markers and checksums, such as `_SUCCESS`, beside the data."""
    return any(part.startswith((".", "_")) for part in relative.split("/"))
