"""Finds the files that a user's paths, globs and URIs stand for."""

import contextlib
import fnmatch
import functools
import itertools
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType

from raydist.errors import InputError, RaydistError
from raydist.util import checks, paths
from raydist.util.log import logger

_WILDCARD = re.compile(r"[*?[]")
_CODECS = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}


@dataclass(frozen=True)
class File:
    """Describes one file of a source.

    Attributes:
        folder: The folder in which the file was found, or `None` if it was named by itself.
        modified: The time of its last modification in nanoseconds, if that is known.
    """

    filesystem: FileSystem
    path: str
    size: int
    folder: str | None = None
    modified: int | None = None

    @property
    def below(self) -> list[str]:
        """Returns the names of the folders between `folder` and the file."""
        return self.path[len(self.folder) :].strip("/").split("/")[:-1] if self.folder else []

    @contextlib.contextmanager
    def reading(self, kind: str, also: type[Exception] = OSError) -> Iterator[None]:
        """Turns errors of reading, and errors of type `also`, into an `InputError` on this file."""
        try:
            yield
        except RaydistError:
            raise
        except (OSError, pa.ArrowException, UnicodeError, also) as error:
            raise InputError(
                f"Can't read {self.path} as {kind}: {error}\nCheck that the file is whole, and that "
                "every node of the cluster can reach it."
            ) from None

    def codec(self) -> str | None:
        """Returns the file's compression, as its first bytes show it, or `None` if it has none."""
        with self.filesystem.open_input_stream(self.path, compression=None) as stream:
            head = stream.read(1024)
        if _is_zlib_records(head):
            return "gzip"  # Arrow's codec of that name reads both headers.
        return next((codec for magic, codec in _CODECS.items() if head.startswith(magic)), None)

    def open(self, buffer_size: int | None = None) -> pa.NativeFile:
        """Opens a stream of the file's decompressed bytes, whatever its extension is."""
        return self.filesystem.open_input_stream(self.path, self.codec(), buffer_size)


def _is_zlib_records(head: bytes) -> bool:
    """Returns whether a file's first bytes are TFRecord that is compressed with ZLIB.

    Text may begin with "x^" as ZLIB does, so the inflated bytes must begin with a record's length.
    """
    try:
        return zlib.decompressobj().decompress(head, 8)[4:] == bytes(4)
    except zlib.error:
        return False


def find_files(locations: Sequence[str | os.PathLike[str]]) -> list[File]:
    """Returns the files of all locations in the given order, those of a folder or glob by path."""
    found: dict[str, File] = {}
    for location in (os.fspath(given) for given in locations):
        try:
            files = _find(location)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"Can't list {paths.shown(location)}: {error}") from None
        for file in files:
            if found.setdefault(file.path, file) is not file:
                raise InputError(f"{file.path} is in the source twice, so its rows would be too.")
    return list(found.values())


def log_skipped(passed: Iterable[str], why: str) -> None:
    """Logs the files that are skipped, and why.

    Each call of a Trainer lists its source anew, so a message that was logged before is dropped.
    """
    # A checksum or a lock is of less interest than a file that may hold rows.
    if ordered := sorted(set(passed), key=lambda path: ("/." in path, path)):
        _log_once(f"passed over, as {why}: {checks.listed(ordered)}")


@functools.lru_cache(256)
def _log_once(message: str) -> None:
    logger.info("%s", message)


def _find(location: str) -> list[File]:
    """Returns the files of one location, which is a file, a folder or a glob."""
    filesystem, path = paths.resolve(location)
    info = _info(filesystem, path)
    if info.is_file:
        return [File(filesystem, path, info.size, None, info.mtime_ns)]
    pattern: list[str] = []
    if info.type == FileType.NotFound:
        if not _WILDCARD.search(path):
            raise InputError(f"There is no file or folder at {path}.")
        # The folders that exist are taken as they are spelled, even with a bracket in a name.
        while path.strip("/") and _info(filesystem, path).type == FileType.NotFound:
            path, _, name = path.rpartition("/")
            pattern.insert(0, name)
    hidden: list[str] = []
    found = sorted(_walk(filesystem, path, pattern, hidden), key=lambda entry: entry.path)
    log_skipped(hidden, "hidden files and markers")
    if not found and pattern:
        raise InputError(f"No file matches {paths.shown(location)}.")
    if not found:
        raise InputError(f"The folder {path} holds no data files.")
    return [File(filesystem, entry.path, entry.size, path, entry.mtime_ns) for entry in found]


def _info(filesystem: FileSystem, path: str) -> FileInfo:
    """Returns what is at a path.

    A GCS bucket is assumed to exist, since Google's roles for objects don't allow a look at the
    bucket itself.
    """
    is_bucket = filesystem.type_name == "gcs" and "/" not in path and not _WILDCARD.search(path)
    return FileInfo(path, FileType.Directory) if is_bucket else filesystem.get_file_info(path)


def _walk(
    filesystem: FileSystem, folder: str, pattern: Sequence[str], hidden: list[str]
) -> Iterator[FileInfo]:
    """Yields the files that match `pattern` below `folder`, or that are in a folder which does.

    The hidden files and folders that match are added to `hidden` instead.
    """
    # One level of Google's listing leaves out the folders that no object marks.
    is_deep = not pattern or pattern[0] == "**" or filesystem.type_name == "gcs"
    for entry in filesystem.get_file_info(FileSelector(folder or "/", recursive=is_deep)):
        parts = entry.path[len(folder) :].strip("/").split("/")
        is_subfolder = not is_deep and not entry.is_file
        if is_subfolder and not fnmatch.fnmatchcase(entry.base_name, pattern[0]):
            continue
        if not is_subfolder and not (entry.is_file and _matches(parts, pattern)):
            continue
        visible = list(itertools.takewhile(lambda name: not _is_hidden(name), parts))
        if len(visible) < len(parts):
            hidden.append("/".join([folder.rstrip("/"), *parts[: len(visible) + 1]]))
        elif is_subfolder:
            yield from _walk(filesystem, entry.path, pattern[1:], hidden)
        else:
            yield entry


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Returns whether a path's parts match a glob's, or lie in a folder that matches."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _is_hidden(name: str) -> bool:
    """Returns whether a name is that of a marker, checksum or lock, which tools leave among data."""
    is_marker = name.startswith((".", "_", "~$")) and "=" not in name
    is_desktop = name.lower() in ("thumbs.db", "desktop.ini")
    return is_marker or is_desktop or name.endswith(("~", "_$folder$"))
