"""Puts files in place whole. What they replace stays until all of them are written."""

import contextlib
import ctypes
import errno
import os
import pathlib
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence

import pyarrow.fs
from pyarrow.fs import FileSystem, LocalFileSystem

from raydist.util import paths

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def write(location: str, data: bytes) -> None:
    filesystem, path = paths.resolve(location)
    write_to(filesystem, path, data)


def write_to(filesystem: FileSystem, path: str, data: bytes) -> None:
    paths.make_folder(filesystem, path.rpartition("/")[0])
    is_local = isinstance(filesystem, LocalFileSystem)
    # An object store takes one write whole by itself.
    with (
        _replacing(filesystem, path) if is_local else contextlib.nullcontext(path) as target,
        filesystem.open_output_stream(target, compression=None) as stream,
    ):
        stream.write(data)


def upload_file(local: str, location: str) -> None:
    filesystem, path = paths.resolve(location)
    with _replacing(filesystem, path) as part:
        _copy(local, filesystem, part)


def upload_folder(local: str, location: str, *, mark: str) -> None:
    """Other files that are there stay. The one named `mark` is there only while the folder is whole."""
    filesystem, path = paths.resolve(location)
    names = sorted(_files_in(local), key=lambda name: name == mark)
    is_local = isinstance(filesystem, LocalFileSystem)
    path = os.path.realpath(path) if is_local else path
    parent, _, own = path.rpartition("/")
    as_one = is_local and _can_be_replaced(path, names)
    staged = f"{parent}/.{own}.part" if as_one else f"{path}/.part"
    try:
        _delete(filesystem, staged)
        for name in names:
            _copy(os.path.join(local, name), filesystem, f"{staged}/{name}")
        if as_one and os.path.exists(path):
            shutil.copymode(path, staged)
        if as_one and not os.path.exists(path):
            os.rename(staged, path)
        elif not (as_one and _exchange(staged, path)):
            _move_files(filesystem, staged, path, names)
        sync(filesystem, parent or "/")
    finally:
        _delete(filesystem, staged)


def delete_folder(location: str, *, mark: str) -> None:
    filesystem, path = paths.resolve(location)
    with contextlib.suppress(FileNotFoundError):
        filesystem.delete_file(f"{path}/{mark}")
    with contextlib.suppress(FileNotFoundError):
        filesystem.delete_dir(path)


def sync(filesystem: FileSystem, *paths: str) -> None:
    """So that a power cut can't leave a name with no data behind it."""
    for path in paths if isinstance(filesystem, LocalFileSystem) else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network and FUSE file systems can't sync a folder.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _replacing(filesystem: FileSystem, path: str) -> Iterator[str]:
    part = f"{path}.part"
    try:
        yield part
        if isinstance(filesystem, LocalFileSystem):
            with contextlib.suppress(OSError):
                shutil.copymode(path, part)
        filesystem.move(part, path)
    except BaseException:
        with contextlib.suppress(OSError):
            filesystem.delete_file(part)
        raise


def _copy(local: str, filesystem: FileSystem, path: str) -> None:
    paths.make_folder(filesystem, path.rpartition("/")[0])
    with open(local, "rb") as source, filesystem.open_output_stream(path, compression=None) as sink:
        shutil.copyfileobj(source, sink, 8 << 20)
    sync(filesystem, path)


def _files_in(folder: str) -> Iterator[str]:
    root = pathlib.Path(folder)
    return (each.relative_to(root).as_posix() for each in root.rglob("*") if not each.is_dir())


def _can_be_replaced(folder: str, names: Iterable[str]) -> bool:
    """Whether another folder may take its place, with nothing lost."""
    if not os.path.exists(folder):
        return True
    own = set(names)
    is_fixed = os.path.ismount(folder) or f"{os.getcwd()}/".startswith(f"{folder}/")
    is_free = os.path.isdir(folder) and os.access(os.path.dirname(folder), os.W_OK) and not is_fixed
    return is_free and all(name in own for name in _files_in(folder))


def _exchange(one: str, other: str) -> bool:
    """Swaps two folders in one step, which only Linux can, and not on every file system."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE
    return rename is not None and rename(*arguments) == 0


def _move_files(filesystem: FileSystem, staged: str, folder: str, names: Sequence[str]) -> None:
    """The old files are set aside, last name first, and come back if the new can't all move in."""
    aside = f"{folder}/.old-{secrets.token_hex(4)}"
    old = [name for name in names if filesystem.get_file_info(f"{folder}/{name}").is_file]
    moves = [(f"{folder}/{name}", f"{aside}/{name}") for name in reversed(old)]
    moves += [(f"{staged}/{name}", f"{folder}/{name}") for name in names]
    done = []
    try:
        for source, target in moves:
            paths.make_folder(filesystem, target.rpartition("/")[0])
            filesystem.move(source, target)
            done.append((source, target))
    except BaseException as error:
        try:
            for source, target in reversed(done):
                filesystem.move(target, source)
        except OSError:
            raise OSError(f"{error}. The files that were there are now in {aside}") from None
        _delete(filesystem, aside)
        raise
    _delete(filesystem, aside)


def _delete(filesystem: FileSystem, folder: str) -> None:
    with contextlib.suppress(OSError):
        if filesystem.get_file_info(folder).type == pyarrow.fs.FileType.Directory:
            filesystem.delete_dir(folder)
